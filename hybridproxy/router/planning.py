"""Gather a query's context, and plan it, from the plan cache where possible."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from hybridproxy.clickhouse.errors import NOT_AUTHENTICATED, ClickHouseError
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.context import Context, SegmentKey
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable, Plan
from hybridproxy.planner.planner import Planner
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.router.callers import Caller, Callers
from hybridproxy.router.policies import Policy, row_filter, touch_segments
from hybridproxy.router.probe_cache import ProbeCache
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.runtime.registry import Registry

T = TypeVar("T")

_OFF_THE_LOOP = 4096  # characters
_MAX_PLAN_CHARACTERS = 16 * 2**20


class _Remembered(NamedTuple):
    plan: Plan
    expires: float
    size: int


@dataclass(frozen=True)
class Planned:
    plan: Plan
    context: Context
    caller: Caller | None  # None if ClickHouse would not say
    policies: list[Policy] | None  # what the plan takes them to be


class Planning:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.callers = Callers()
        self._probes = ProbeCache()
        self._plans: LRUCache[Hashable, _Remembered] = LRUCache(
            _MAX_PLAN_CHARACTERS, lambda remembered: remembered.size
        )

    async def plan(
        self, request: QueryRequest, runner: ProbeRunner, metadata: ReplicaMetadata, caching: bool
    ) -> Planned:
        params = request.parameters
        tables = {
            name: table
            for name, table in self._registry.tables.items()
            if name.name in request.text or name.name in params.values()
        }
        context = Context(
            tables,
            Functions([]),
            database=request.database or "default",
            params=params,
            shadows=request.external_tables,
            caching=caching,
        )
        caller, policies = None, await metadata.policies.latest()
        try:
            caller = await self.callers.identify(request, runner)
            context = dataclasses.replace(
                context, database=caller.database, settings=caller.settings
            )
            context = await self._inform(context, caller, request, runner, metadata, policies)
        except ClickHouseError as error:
            if not caller and error.code in NOT_AUTHENTICATED:
                context = dataclasses.replace(context, tables={})
                return Planned(
                    Plan("view", not_applicable=_UNKNOWN_CALLER), context, None, policies
                )
            doubt = NotApplicable("error", f"a side query failed with code {error.code}")
            context = dataclasses.replace(context, doubts=dict.fromkeys(tables, doubt))
        plan = await self._plan(request, context, caller, runner)
        if runner.in_session and (shadows := await _temporary(plan.bare_names, runner)):
            context = dataclasses.replace(context, shadows=context.shadows | shadows)
            plan = await self._plan(request, context, caller, runner)
        return Planned(plan, context, caller, policies)

    async def _inform(
        self,
        context: Context,
        caller: Caller,
        request: QueryRequest,
        runner: ProbeRunner,
        metadata: ReplicaMetadata,
        policies: list[Policy] | None,
    ) -> Context:
        functions, caching = await metadata.functions(), context.caching
        hyperrectangles: dict[SegmentKey, Hyperrectangles] = {}
        filters: dict[TableName, str] = {}
        doubts: dict[TableName, NotApplicable] = {}
        for name, table in context.tables.items():
            found = self._staleness(table, request) or _policy(policies, table, caller, functions)
            others = not found and any(policy.covers(name) for policy in policies or ())
            if others and not await metadata.lets_unlisted_read(table):
                found = NotApplicable("row_policy", f"no row policy on {name} admits the caller")
            if not await self.callers.may_read_segments(caller, table, runner):
                found = NotApplicable(
                    "rights", f"the caller may not read all of {name} and its segments"
                )
            if isinstance(found, NotApplicable):
                doubts[name] = found
                continue
            if found:
                filters[name] = found
            hyperrectangles |= await metadata.hyperrectangles(table)
            caching &= not touch_segments(policies or [], table)
        snapshots = {
            key: snapshot
            for key in hyperrectangles
            if (snapshot := self._registry.snapshot(*key)) is not None
        }
        return dataclasses.replace(
            context,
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

    async def _plan(
        self, request: QueryRequest, context: Context, caller: Caller | None, runner: ProbeRunner
    ) -> Plan:
        scope = (caller and caller.key, *(table.revision for table in context.tables.values()))
        key = (request.text, request.complete, scope, _variable_part(context))
        known: _Remembered | None = self._plans.get(key)
        if known and known.expires > time.monotonic():
            return known.plan

        text = request.text
        planner = await compute(text, lambda: Planner(text, context, request.complete))

        async def work(probes: Probes) -> Plan:
            return await compute(text, lambda: planner.plan(probes))

        plan, expires = await self._probes.settle(work, runner.rows, scope, context.params)
        size = 2000 + 3 * (len(request.text) + len(plan.statement or ""))
        if planner.statement.reads and size < _MAX_PLAN_CHARACTERS // 8:
            self._plans[key] = _Remembered(plan, expires, size)
        return plan


_UNKNOWN_CALLER = NotApplicable("rights", "ClickHouse does not accept the caller's credentials")


async def compute(text: str, work: Callable[[], T]) -> T:
    """Work on a long statement would hold up every other query."""
    return await asyncio.to_thread(work) if len(text) > _OFF_THE_LOOP else work()


def _variable_part(context: Context) -> Hashable:
    snapshots = [(key, s.metadata_location, s.reading) for key, s in context.snapshots.items()]
    missing = [s.missing for table in context.tables.values() for s in table.segments]
    parts = (context.params, context.policies, context.doubts)
    mappings = (frozenset(part.items()) for part in parts)
    return context.database, context.caching, context.shadows, *mappings, *snapshots, *missing


def _policy(
    policies: list[Policy] | None, table: HybridTable, caller: Caller, functions: Functions
) -> str | NotApplicable | None:
    if policies is None:
        return NotApplicable("row_policy", "the proxy's account may not read system.row_policies")
    return row_filter(policies, table, caller, functions)


async def _temporary(names: frozenset[str], runner: ProbeRunner) -> frozenset[str]:
    return frozenset(
        [
            name
            for name in names
            if await runner.rows(f"EXISTS TEMPORARY TABLE {identifier(name)}") != [[0]]
        ]
    )
