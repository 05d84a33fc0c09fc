"""Gather a query's context, and plan it, from the plan cache where possible."""

from __future__ import annotations

import asyncio
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from hybridproxy.clickhouse.errors import NOT_AUTHENTICATED, ClickHouseError, Code
from hybridproxy.model import Dependent, Form, HybridTable, TableName
from hybridproxy.planner.context import Context, SegmentKey
from hybridproxy.planner.fall_back import unplanned
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable, Plan
from hybridproxy.planner.planner import Planner
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.readings import Expiring, from_now
from hybridproxy.router.callers import Caller, Callers
from hybridproxy.router.policies import (
    is_carried,
    may_hide_rows,
    row_filter,
    touch_segments,
    without_open_views,
)
from hybridproxy.router.probe_cache import LIFETIME, ProbeCache
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.budget import OverBudgetError, budget
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.access import Policy, policies_on
from hybridproxy.tables.runtime.registry import Registry

T = TypeVar("T")

_OFF_THE_LOOP = 4096  # characters
# Steps of planning. Past the first it starts again in a thread, and past the second it gives up.
_ON_THE_LOOP, MAX_STEPS = 3_000, 300_000
_MAX_PLAN_CHARACTERS = 16 * 2**20
_PLACEHOLDER = re.compile(r"\{\s*([A-Za-z_]\w*)\s*:\s*[A-Za-z]")
_TOO_MUCH_WORK = NotApplicable("size", f"planning it takes over {MAX_STEPS:,} steps")


class _Remembered(NamedTuple):
    plan: Expiring[Plan]
    size: int


@dataclass(frozen=True)
class Planned:
    plan: Plan
    context: Context
    caller: Caller | None  # None if ClickHouse would not say
    policies: list[Policy] | None  # what the plan takes them to be
    published: Mapping[TableName, HybridTable]  # of which `context` may have a simpler form
    block_format: str  # of the partial results that the caller's front end can hand back
    forms: Mapping[TableName, Form]  # those simpler forms


class Planning:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.callers = Callers()
        self._probes = ProbeCache()
        self._plans: LRUCache[Hashable, _Remembered] = LRUCache(
            _MAX_PLAN_CHARACTERS, lambda remembered: remembered.size
        )

    def context_of(
        self, request: QueryRequest, params: Mapping[str, str], database: str = ""
    ) -> Context:
        """The part of a query's context that its text alone tells."""
        tables, dependents = self._registry.names.found_in(
            "\n".join([request.text, *params.values()]), database
        )
        return Context(
            tables,
            Functions([]),
            database=request.database,
            params=params,
            shadows=request.external_tables,
            dependents=dependents,
        )

    async def plan(
        self, request: QueryRequest, runner: ProbeRunner, metadata: ReplicaMetadata, caching: bool
    ) -> Planned:
        """Plan the query. Raises ClickHouseError if the caller's credentials are refused."""
        context = self.context_of(request, request.parameters)
        published = context.tables
        forms: dict[TableName, Form] = {}
        caller, policies = None, await metadata.policies.latest()
        try:
            caller = await self.callers.identify(request, runner, await metadata.quotas())
            params = request.parameters
            if request.in_session:
                params = await _params_with_sessions(request, runner)
            if request.in_session or len(published) > 1:
                context = self.context_of(request, params, caller.database)
                published = context.tables
            for name, table in published.items():
                if form := await metadata.forms.simplest(table):
                    forms[name] = form
            context = dataclasses.replace(
                context,
                tables={**published, **{name: form.table for name, form in forms.items()}},
                database=caller.database,
                settings=caller.settings,
                caching=caching and not caller.metered,
            )
            context = await self._complete_context(
                context, caller, request, runner, metadata, policies
            )
        except ClickHouseError as error:
            if not caller and (
                error.code in NOT_AUTHENTICATED or error.code == Code.QUOTA_EXCEEDED
            ):
                raise
            doubt = NotApplicable("error", f"a side query failed with code {error.code}")
            context = dataclasses.replace(context, doubts=dict.fromkeys(published, doubt))
            if not context.database:  # so a bare name may be any database's
                plan = await compute(request.text, lambda: unplanned(request.text, context, doubt))
                return Planned(
                    plan, context, caller, policies, published, runner.block_format, forms
                )
        plan = await self._cached_plan(request, context, caller, runner)
        in_place = any(table.in_place for table in published.values())
        if runner.in_session and plan.bare_names and not plan.as_it_came:
            if runner.metered and plan.reads and not in_place:
                doubt = NotApplicable(
                    "request", "a quota would count the look for temporary tables"
                )
                context = dataclasses.replace(context, doubts=dict.fromkeys(published, doubt))
                plan = await self._cached_plan(request, context, caller, runner)
            elif shadows := await _temporary_tables(plan.bare_names, runner):
                context = dataclasses.replace(context, shadows=context.shadows | shadows)
                plan = await self._cached_plan(request, context, caller, runner)
        if in_place and policies and caller:
            plan = without_open_views(plan, policies, context.tables.values(), caller)
        return Planned(plan, context, caller, policies, published, runner.block_format, forms)

    async def _complete_context(
        self,
        context: Context,
        caller: Caller,
        request: QueryRequest,
        runner: ProbeRunner,
        metadata: ReplicaMetadata,
        policies: list[Policy] | None,
    ) -> Context:
        """Add what the caller may see of each table, and what is known of its segments."""
        functions, caching = await metadata.functions(), context.caching
        hyperrectangles: dict[SegmentKey, Hyperrectangles] = {}
        summarized: set[TableName] = set()
        filters: dict[TableName, str] = {}
        doubts: dict[TableName, NotApplicable] = {}
        for name, table in context.tables.items():
            stale = self._staleness(table, request)
            found = stale or await _row_filter(policies, table, caller, functions, metadata)
            reads_all = bool(stale) or await self.callers.may_read_segments(caller, table, runner)
            if not reads_all and not await self.callers.may_read_named_columns(
                caller, table, request.text, runner
            ):
                found = NotApplicable(
                    "rights", f"the caller may not read all of {name} and its segments"
                )
            if request.keeps_its_shape and not stale:
                found = NotApplicable("request", request.keeps_its_shape)
            if isinstance(found, NotApplicable):
                doubts[name] = found
            elif found:
                filters[name] = found
            hyperrectangles |= await metadata.hyperrectangles(table)
            fenced = not reads_all or touch_segments(policies or [], table)
            if fenced:
                caching = False
            derived = [each.table for segment in table.segments for each in segment.derived_tables]
            is_damaged = any(each in metadata.damaged for each in derived)
            if not (found or fenced or is_damaged) and (
                not derived or await self.callers.may_read(caller, derived, runner)
            ):
                summarized.add(name)
        snapshots = {
            (name, segment.name): snapshot
            for name, table in context.tables.items()
            for segment in table.segments
            if segment.underlying  # else the caller reads it only through a fence
            if (snapshot := self._registry.snapshot(name, segment.name)) is not None
        }
        dependents = dict(context.dependents)
        for name, each in context.dependents.items():
            # Its query may stand in for it only where that gives the caller nothing more.
            fenced = policies is None or any(policy.covers(name) for policy in policies)
            if each.select and (fenced or not await self.callers.may_read(caller, [name], runner)):
                dependents[name] = Dependent(
                    each.table, "a view with rights or policies of its own"
                )
        reads_s3 = any(s.is_on_s3 for table in context.tables.values() for s in table.segments)
        return dataclasses.replace(
            context,
            filesystem_cache=await metadata.filesystem_cache() if reads_s3 else "",
            dependents=dependents,
            summarized=frozenset(summarized),
            functions=functions,
            hyperrectangles=hyperrectangles,
            snapshots=snapshots,
            caching=caching,
            server_timezone=caller.server_timezone,
            policies=filters,
            doubts=doubts,
        )

    def _staleness(self, table: HybridTable, request: QueryRequest) -> NotApplicable | None:
        if self._registry.is_fresh(table.name) and self._registry.serves(request.replica):
            return None
        return NotApplicable(
            "stale", f"the definition of {table.name} has not been confirmed lately"
        )

    async def _cached_plan(
        self, request: QueryRequest, context: Context, caller: Caller | None, runner: ProbeRunner
    ) -> Plan:
        scope = (caller and caller.key, *(table.revision for table in context.tables.values()))
        key = (request.text, request.complete, scope, _variable_part(context))
        known: _Remembered | None = self._plans.get(key)
        if known and known.plan.is_fresh:
            return known.plan.value

        try:
            try:
                made = await self._make_plan(request, context, runner, scope, on_loop=True)
            except OverBudgetError:
                made = await self._make_plan(request, context, runner, scope, on_loop=False)
        except (OverBudgetError, RecursionError):
            as_it_came = await asyncio.to_thread(unplanned, request.text, context, _TOO_MUCH_WORK)
            made = Expiring(as_it_came, from_now(LIFETIME))
        plan = made.value
        size = 2000 + 3 * (len(request.text) + len(plan.statement or ""))
        if plan.reads and size < _MAX_PLAN_CHARACTERS // 8:
            self._plans[key] = _Remembered(made, size)
        return plan

    async def _make_plan(
        self,
        request: QueryRequest,
        context: Context,
        runner: ProbeRunner,
        scope: Hashable,
        on_loop: bool,
    ) -> Expiring[Plan]:
        """Run the planner within its budget: on the event loop, or else in a thread."""
        on_loop = on_loop and len(request.text) <= _OFF_THE_LOOP

        def within_budget(work: Callable[[], T]) -> T:
            with budget(_ON_THE_LOOP if on_loop else MAX_STEPS):
                return work()

        async def run(work: Callable[[], T]) -> T:
            return within_budget(work) if on_loop else await asyncio.to_thread(within_budget, work)

        planner = await run(lambda: Planner(request.text, context, request.complete))
        return await self._probes.answer_until_done(
            lambda probes: run(lambda: planner.plan(probes)), runner.probe, scope, context.params
        )


async def _params_with_sessions(request: QueryRequest, runner: ProbeRunner) -> Mapping[str, str]:
    """The request's parameters, and those that SET param_x has left in the session."""
    params = dict(request.parameters)
    for name in sorted(set(_PLACEHOLDER.findall(request.text)) - params.keys()):
        try:
            rows = await runner.rows(f"SELECT toString({{{name}:Nullable(String)}})")
        except ClickHouseError as error:
            if error.code != Code.UNKNOWN_QUERY_PARAMETER:
                raise
        else:
            params[name] = "\\N" if rows[0][0] is None else rows[0][0].replace("\\", "\\\\")
    return params


async def compute(text: str, work: Callable[[], T]) -> T:
    """Do the work, in a thread if the text is so long that it would hold up other queries."""
    return await asyncio.to_thread(work) if len(text) > _OFF_THE_LOOP else work()


def _variable_part(context: Context) -> Hashable:
    """What of the context can change under one caller and definition, as a key."""
    snapshots = [(key, s.metadata_location, s.reading) for key, s in context.snapshots.items()]
    missing = [s.missing for table in context.tables.values() for s in table.segments]
    parts = (context.params, context.policies, context.doubts, context.dependents)
    mappings = (frozenset(part.items()) for part in parts)
    return (
        context.database,
        context.caching,
        context.filesystem_cache,
        context.summarized,
        context.shadows,
        *mappings,
        *snapshots,
        *missing,
    )


async def _row_filter(
    policies: list[Policy] | None,
    table: HybridTable,
    caller: Caller,
    functions: Functions,
    metadata: ReplicaMetadata,
) -> str | NotApplicable | None:
    """What each branch of a plan must test. None if no policy keeps a row from the caller."""
    if policies is None:
        return NotApplicable("row_policy", "the proxy's account may not read system.row_policies")
    shut_out = [
        name
        for name in dict.fromkeys([table.name, *table.hot_tables])
        if await _may_be_shut_out(policies, dataclasses.replace(table, name=name), caller, metadata)
    ]
    if not is_carried(table):
        if table.name in shut_out:
            return NotApplicable("row_policy", f"no row policy on {table.name} admits the caller")
        if found := row_filter(policies, table, caller, functions):
            return found
    # Nothing is left to test, but the planner must know that the caller sees only a part.
    return "1" if shut_out or may_hide_rows(policies, table, caller) else None


async def _may_be_shut_out(
    policies: list[Policy], table: HybridTable, caller: Caller, metadata: ReplicaMetadata
) -> bool:
    """Whether no permissive policy names the caller, on a server that then shows no rows."""
    covering = policies_on(policies, [table.name])
    if not covering or any(p.applies_to(caller.names) and not p.restrictive for p in covering):
        return False
    return not await metadata.lets_unlisted_read(table, policies)


async def _temporary_tables(names: frozenset[str], runner: ProbeRunner) -> frozenset[str]:
    """Of the names, those that are temporary tables in the caller's session."""
    found = set()
    for name in names:
        if await runner.rows(f"EXISTS TEMPORARY TABLE {identifier(name)}") != [[0]]:
            found.add(name)
    return frozenset(found)
