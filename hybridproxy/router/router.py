"""Decides what ClickHouse runs for a query: an ordered list of attempts, and their premises."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Collection, Hashable, Sequence

from cachetools import LRUCache

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.statements.launcher import Launcher
from hybridproxy.planner.caching.reuse import Reuse
from hybridproxy.planner.fall_back import unplanned
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError
from hybridproxy.router.cache.partials import Partials, cache_keys
from hybridproxy.router.callers import may_read
from hybridproxy.router.changes import restated, work_for_movers
from hybridproxy.router.checks import checked, is_plain_insert, syntax_error
from hybridproxy.router.explanation import explanation
from hybridproxy.router.original import with_original
from hybridproxy.router.planning import Planned, Planning, compute
from hybridproxy.router.policies import is_ahead_of_views
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.rights import is_guarded
from hybridproxy.router.route import PASSTHROUGH, Attempt, Premises, Route, Work
from hybridproxy.router.side_queries import OwnSideQueries
from hybridproxy.router.waiting import StatementWaits, until_accounted, until_defined, until_looked
from hybridproxy.sql.statements import StatementKind, classify, read_statement
from hybridproxy.sql.text import encoded
from hybridproxy.tables.access import policies_on
from hybridproxy.tables.forms import KeyedForm
from hybridproxy.tables.runtime.registry import Registry

_REFRESH_SECONDS = 5
_POLICY_SECONDS = 30  # for the views to follow a change of row policies, on a busy server
_REMEMBERED_RIGHTS = 4096
_MAX_COUNTED_ROWS = 10_000  # ClickHouse holds such a result back until it is whole


class Router:
    def __init__(self, registry: Registry, workers: int = 1) -> None:
        self._registry, self._workers = registry, workers
        self._planning = Planning(registry)
        self.launcher = Launcher(lambda: registry.config)
        self._waits = StatementWaits(registry, self.launcher.is_busy)
        self._partials = Partials(0, registry.snapshot)
        self._erasures = 0
        self._upstream: Upstream | None = None
        self._retired: list[ReplicaMetadata] = []
        self._metadata: dict[str, ReplicaMetadata] = {}
        self._allowed: LRUCache[Hashable, bool] = LRUCache(_REMEMBERED_RIGHTS)

    @property
    def cache_bytes(self) -> int:
        return self._partials.store.size if self._has_cache() else 0

    @property
    def cache_entries(self) -> int:
        return len(self._partials.store)

    @property
    def has_tables_in_place(self) -> bool:
        """ClickHouse would answer for those by itself, from their hot rows."""
        return self._registry.names.has_tables_in_place

    def concerns(self, text: bytes, kind: StatementKind, in_session: bool = False) -> bool:
        """False spares a front end the routing. `text` is the statement and its parameters."""
        registry = self._registry
        unsettled = (*registry.undefined, *registry.vacant)
        if not registry.has_learnt or any(encoded(name.name) in text for name in unsettled):
            return True
        hidden = in_session and b"Identifier" in text  # the session may hold the name
        return kind == "alter" or hidden or registry.names.occur_in(text)

    async def route(self, request: QueryRequest) -> Route:
        """Raises ClickHouseError for credentials that it refuses: a second try would count too."""
        started = time.perf_counter()
        if self._registry.has_learnt and is_plain_insert(request, self._registry.tables):
            return PASSTHROUGH
        if error := await until_defined(self._registry, request):
            return _refusal(error)
        if not self.concerns(_searchable(request), classify(request.text), request.in_session):
            return PASSTHROUGH
        runner, metadata = ProbeRunner(request), self._metadata_of(request.replica)
        caching = self._has_cache() and not request.no_cache
        planned = await self._planning.plan(request, runner, metadata, caching)
        if planned.plan.guarded and not planned.plan.only_rows:  # rows may be cold by now
            await self.catch_up()
            planned = await self._planning.plan(request, runner, metadata, caching)
        if suspects := metadata.witnesses.suspects.intersection(_in_lakes(request, planned)):
            for name in suspects:
                if error := await until_accounted(self._registry, metadata, name):
                    return _refusal(error)
            planned = await self._planning.plan(request, runner, metadata, caching)
        if await self._waits.before(planned.plan, _in_lakes(request, planned)):
            if error := await until_defined(self._registry, request):
                return _refusal(error)
            planned = await self._planning.plan(request, runner, metadata, caching)
        if error := self._waits.obstacle_to(planned.plan):
            return _refusal(error)
        if planned.plan.restatement:
            return await self._route_restated(request, planned.plan, runner)
        cold = _cold_tables(planned) if planned.plan.kind != "view" else set()
        if renewed := await metadata.forms.renew(planned.published[name] for name in cold):
            planned = await self._planning.plan(request, runner, metadata, caching)
        if _lagging_views(planned):
            planned = await self._once_policies_are_carried(request, runner, metadata, caching)
        plan, seconds = planned.plan, time.perf_counter() - started
        plan = await checked(plan, request.text, runner)
        if plan.as_it_came and self._registry.is_confirmed:
            return Route(_attempts(plan), planning_seconds=seconds)
        attempts, premises = _attempts(plan), _premises(request, planned, self._registry, renewed)
        if plan.kind == "passthrough" or not plan.reads or plan.error:
            route = _route_as_a_whole(request, plan, premises, seconds)
            return await _with_work(route, plan, runner)
        if not runner.metered and (shortcut := await _with_shortcut(request, planned, runner)):
            attempts = shortcut
        elif plan.reuse and (
            cached := await self._cached(plan.reuse, planned, attempts[0], runner)
        ):
            attempts = (cached, *attempts)
            if not runner.in_turn:
                caller = planned.caller and planned.caller.key
                premises = premises._replace(readable=_behind(plan.reuse), caller=caller)
        # A statement that is given up lingers a moment, and would take the next one's turn.
        if runner.in_turn and (premises.forms or premises.serials or premises.witnessed):
            premises = premises._replace(before_sending=True)
        attempts = with_original(attempts, request.text, planned.context.settings)
        return Route(attempts, premises, planning_seconds=seconds)

    async def _route_restated(
        self, request: QueryRequest, plan: Plan, runner: ProbeRunner
    ) -> Route:
        text = await restated(plan.restatement, runner)
        if isinstance(text, QueryError):
            return _refusal(text)
        route = await self.route(dataclasses.replace(request, text=text))
        attempts = (each._replace(statement=each.statement or text) for each in route.attempts)
        return route._replace(attempts=tuple(attempts))

    async def _once_policies_are_carried(
        self, request: QueryRequest, runner: ProbeRunner, metadata: ReplicaMetadata, caching: bool
    ) -> Planned:
        deadline = time.monotonic() + _POLICY_SECONDS
        while True:
            await self.catch_up()
            await metadata.policies.read()
            planned = await self._planning.plan(request, runner, metadata, caching)
            if not (name := _lagging_views(planned)):
                return planned
            if time.monotonic() > deadline:
                message = f"A row policy of {name} does not cover its cold rows yet. Try again"
                error = QueryError("ACCESS_DENIED", message)
                return dataclasses.replace(planned, plan=Plan("view", error=error))
            await asyncio.sleep(0.2)

    async def unplanned(self, request: QueryRequest, why: NotApplicable) -> Route:
        """For a request that can only be sent as it came."""
        if error := await until_defined(self._registry, request):
            return _refusal(error)
        text, context = request.text, self._planning.context_of(request, request.parameters)
        return Route(_attempts(await compute(text, lambda: unplanned(text, context, why))))

    async def confirm(self, request: QueryRequest, route: Route) -> bool:
        """False: show the client nothing of this route, and ask for another."""
        assert route.premises
        registry, premises = self._registry, route.premises
        witnessed = {n: each for n in premises.witnessed if (each := registry.witnessed(n))}
        metadata = self._metadata_of(request.replica)
        found = await metadata.check(premises, witnessed)
        if await metadata.rights.have_changed(registry, premises.under_rights, found.rights):
            self._planning.callers.forget()
            return False
        if found.policies != premises.policies or found.has_damage:
            self._partials.store.clear()
            return False
        if not await self._is_allowed(request, premises, found.rights):
            self.abandon(route.attempts[0])
            self._planning.callers.forget()
            return False
        if found.has_moved:  # a mover has published since the last look
            await until_looked(registry)
        if found.has_moved or found.has_late_rows or found.has_news:
            return False
        # A trim waits for statements that have started, but not for one that comes late.
        is_late = premises.revisions and not registry.is_confirmed
        if is_late or route.attempts[0].error:  # or its cause has just been resolved
            await until_looked(registry)
        return self._is_current(route) and all(
            registry.witnessed(name) == witnessed.get(name) for name in premises.witnessed
        )

    async def _is_allowed(
        self, request: QueryRequest, premises: Premises, rights: str | None
    ) -> bool:
        """ClickHouse is asked again only when some grant has changed."""
        key = premises.caller, premises.readable, request.replica, rights
        if not premises.readable or (rights is not None and key in self._allowed):
            return True
        if allowed := await may_read(premises.readable, ProbeRunner(request)):
            self._allowed[key] = True
        return allowed

    def still_valid(self, route: Route, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Of the later attempts, only the view outlasts a change to the definition."""
        is_current = self._registry.is_confirmed and self._is_current(route)
        return [each for each in attempts if each.kind == "view" or is_current]

    def abandon(self, attempt: Attempt) -> None:
        """It has failed, so do without its partial results for a while."""
        self._partials.give_up(attempt.cache_keys)

    async def catch_up(self) -> None:
        self._planning.callers.forget()
        with contextlib.suppress(HybridError, TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._registry.refresh()), _REFRESH_SECONDS)

    async def explain(self, sql: str, database: str = "") -> str:
        """What `hybridproxy explain` prints. It plans as the proxy's own account, read-only."""
        upstream = self._registry.config.upstream
        url = next(filter(self._registry.serves, upstream.urls), upstream.urls[0])
        metadata = self._metadata_of(url)
        settings = {"readonly": "2", "max_execution_time": "10"}
        settings |= {"database": database} if database else {}
        own = OwnSideQueries(metadata.server, settings)
        request = QueryRequest(sql, own, database=database, identity="explain", replica=url)
        caching = self._has_cache()
        if typo := await syntax_error(sql, ProbeRunner(request)):
            raise HybridError(f"{typo.message.rstrip('. ')}. ({typo.name})")
        await metadata.policies.read()
        planned = await self._planning.plan(request, ProbeRunner(request), metadata, caching)
        if not planned.plan.error:  # ClickHouse says what is wrong with it, without running it
            is_query = read_statement(sql, {}).verb == "SELECT" and bool(planned.plan.verdicts)
            await own.run(f"EXPLAIN {'QUERY TREE' if is_query else 'AST'} {sql}", 0)
        return explanation(planned.plan, sql, caching)

    async def close(self) -> None:
        await self.launcher.close()
        for metadata in (*self._metadata.values(), *self._retired):
            await metadata.server.close()

    async def _cached(
        self,
        reuse: Reuse,
        planned: Planned,
        plain: Attempt,
        runner: ProbeRunner,
    ) -> Attempt | None:
        keys = cache_keys(reuse, planned)
        if not self._partials.is_worth_trying(keys):
            return None
        # Where one query runs at a time, its rights cannot be checked beside the statement.
        if runner.in_turn and not await may_read(_behind(reuse), runner):
            return None
        if not (made := await self._partials.assemble(reuse, planned, runner)):
            return None
        return plain._replace(
            statement=made.statement,
            external_tables=made.tables,
            cache=made.outcome,
            cache_keys=keys,
        )

    def _is_current(self, route: Route) -> bool:
        registry = self._registry
        return not route.premises or all(
            registry.is_fresh(name) and registry.tables[name].revision == revision
            for name, revision in route.premises.revisions.items()
        )

    def _has_cache(self) -> bool:
        capacity = self._registry.config.cache.max_size // self._workers
        erasures = self._registry.names.erasures
        if (capacity, erasures) != (self._partials.store.capacity, self._erasures):
            self._partials, self._erasures = Partials(capacity, self._registry.snapshot), erasures
        return capacity > 0

    def _metadata_of(self, url: str) -> ReplicaMetadata:
        upstream = self._registry.config.upstream
        if upstream is not self._upstream:
            if upstream != self._upstream:
                self._retired += self._metadata.values()  # running queries still use them
                self._metadata = {}
            self._upstream = upstream
        if url not in self._metadata:
            self._metadata[url] = ReplicaMetadata(connect(upstream, url))
        return self._metadata[url]


def _refusal(error: QueryError) -> Route:
    return Route((Attempt("view", error=error),))


def _route_as_a_whole(
    request: QueryRequest, plan: Plan, premises: Premises, seconds: float
) -> Route:
    """For a statement that cannot be taken back once it is sent, or is not sent at all."""
    alters = not (plan.error or plan.only_rows) and classify(request.text) == "alter"
    is_needed = plan.verdicts or plan.guarded or premises.witnessed
    first = premises._replace(before_sending=True) if is_needed else None
    return Route(_attempts(plan), first, alters, seconds)


async def _with_work(route: Route, plan: Plan, runner: ProbeRunner) -> Route:
    changes = await work_for_movers(plan.changes, runner)
    if isinstance(changes, QueryError):
        return _refusal(changes)
    if not changes and not plan.new_columns:
        return route
    work = Work(changes, plan.is_async, plan.new_columns, plan.converts)
    return route._replace(work=work)


def _searchable(request: QueryRequest) -> bytes:
    return encoded("\n".join([request.text, *request.parameters.values()]))


def _premises(
    request: QueryRequest, planned: Planned, registry: Registry, renewed: Collection[TableName]
) -> Premises:
    """The late keys of the `renewed` tables were found after the query had come."""
    context = planned.context
    tables = {n: t for n, t in planned.published.items() if n not in context.doubts}
    cold = _cold_tables(planned) if planned.plan.kind != "view" else set()
    forms = []
    for name in sorted(cold & tables.keys() & planned.forms.keys()):
        form = planned.forms[name]
        if isinstance(form, KeyedForm):
            needs_check = name not in renewed or form.found_in is None
        else:
            needs_check = bool(form.unless)
        if needs_check:
            forms.append(form)
    resting_on = [table for name, table in tables.items() if name in cold]
    resting_on += [planned.published[name] for name in planned.plan.guarded]
    return Premises(
        planned.policies,
        {name: table.revision for name, table in tables.items()},
        serials=tuple((table.view, table.serial) for table in resting_on if table.has_movers),
        derived=_derived_tables(planned),
        forms=tuple(forms),
        witnessed=tuple(_in_lakes(request, planned)),
        under_rights=_under_rights(planned, registry),
    )


def _derived_tables(planned: Planned) -> tuple[TableName, ...]:
    """Those of the segments for which the plan reads any."""
    using = {(table, name) for table, name, source in planned.plan.sources if source != "lake"}
    return tuple(
        each.table
        for name, table in planned.context.tables.items()
        for segment in table.segments
        if (name, segment.name) in using and name in planned.context.summarized
        for each in segment.derived_tables
    )


def _under_rights(planned: Planned, registry: Registry) -> tuple[TableName, ...]:
    """The tables whose lake is guarded, or whose plan rests on the caller's roles."""
    guarded = {name for name in _cold_tables(planned) if is_guarded(registry, name)}
    tables, policies = planned.context.tables, planned.policies or ()
    return tuple(name for name in tables if name in guarded or policies_on(policies, [name]))


def _in_lakes(request: QueryRequest, planned: Planned) -> list[TableName]:
    """The tables whose cold rows the statement reads, by either name."""
    cold, plan = _cold_tables(planned), planned.plan
    if plan.checks or plan.changes or plan.new_columns:
        cold.update(plan.guarded)
    return [
        name
        for name, table in planned.context.tables.items()
        if name in cold or (table.in_place and table.view.name in request.text)
    ]


def _cold_tables(planned: Planned) -> set[TableName]:
    """Those of which the plan reads more than the first segment, or counts on its statistics."""
    tables = planned.context.tables
    kept = (verdict for verdict in planned.plan.verdicts if verdict.kept)
    read = {v.table for v in kept if v.segment != tables[v.table].segments[0].name}
    return read | {name for name, _ in planned.plan.summarized}


def _lagging_views(planned: Planned) -> TableName | None:
    if (policies := planned.policies) is None:
        return None
    tables = (planned.context.tables[name] for name in _cold_tables(planned))
    return next((table.name for table in tables if is_ahead_of_views(policies, table)), None)


def _attempts(plan: Plan) -> tuple[Attempt, ...]:
    """The plan and its fallbacks."""
    why = plan.not_applicable
    attempt = Attempt(
        plan.kind,
        plan.statement,
        read=tuple((v.table, v.segment) for v in plan.verdicts if v.kept),
        pruned=tuple((v.table, v.segment) for v in plan.verdicts if not v.kept),
        reason=why.reason if why else "",
        detail=why.detail if why else "",
        error=plan.error,
        sources=plan.sources,
    )
    return (attempt, *_attempts(plan.fallback)) if plan.fallback else (attempt,)


async def _with_shortcut(
    request: QueryRequest, planned: Planned, runner: ProbeRunner
) -> tuple[Attempt, ...]:
    """Try the first segment alone, if its rows can be counted or a side query vouches for it."""
    if not (shortcut := planned.plan.shortcut):
        return ()
    cheaper, settings = _attempts(shortcut.plan), planned.context.settings
    streams = any(settings.get(name, "0") != "0" for name in request.streaming_settings)
    if 0 < shortcut.rows <= _MAX_COUNTED_ROWS and request.repeatable and not streams:
        counted = cheaper[0]._replace(min_rows=shortcut.rows)
        return (counted, *_attempts(planned.plan))
    with contextlib.suppress(ClickHouseError):
        if await runner.rows(shortcut.question) == [[1]]:
            return cheaper
    return ()


def _behind(reuse: Reuse) -> tuple[TableName, ...]:
    """The tables that a statement no longer names, once partial results stand in for them."""
    groups = ((b.table.name, b.segment.relation, *b.segment.underlying) for b in reuse.branches)
    return tuple(name for group in groups for name in group)
