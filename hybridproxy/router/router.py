"""Decides what ClickHouse runs for a query: an ordered list of attempts, and their premises."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.planner.caching.reuse import Reuse
from hybridproxy.planner.fall_back import unread_plan
from hybridproxy.planner.plan import NotApplicable, Plan
from hybridproxy.router.cache.partials import Partials, cache_keys
from hybridproxy.router.callers import may_read
from hybridproxy.router.explanation import explanation
from hybridproxy.router.planning import Planned, Planning, compute
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.route import Attempt, Premises, Route
from hybridproxy.sql.statements import StatementKind, classify
from hybridproxy.tables.runtime.registry import Registry

_REFRESH_SECONDS = 5
_MAX_COUNTED_ROWS = 10_000  # ClickHouse holds such a result back until it is whole


class Router:
    def __init__(self, registry: Registry, workers: int = 1) -> None:
        self._registry, self._workers = registry, workers
        self._planning = Planning(registry)
        self._partials = Partials(0, registry.snapshot)
        self._upstream: Upstream | None = None
        self._retired: list[ReplicaMetadata] = []
        self._metadata: dict[str, ReplicaMetadata] = {}

    @property
    def cache_bytes(self) -> int:
        return self._partials.store.size

    @property
    def cache_entries(self) -> int:
        return len(self._partials.store)

    def concerns(self, text: bytes, kind: StatementKind) -> bool:
        """False spares a front end the routing. `text` is the statement and its parameters."""
        return kind == "alter" or any(name.name.encode() in text for name in self._registry.tables)

    async def route(self, request: QueryRequest) -> Route:
        started = time.perf_counter()
        runner, metadata = ProbeRunner(request), self._metadata_of(request.replica)
        caching = self._has_cache() and not request.no_cache
        planned = await self._planning.plan(request, runner, metadata, caching)
        plan, context, seconds = planned.plan, planned.context, time.perf_counter() - started
        revisions = {n: t.revision for n, t in context.tables.items() if n not in context.doubts}
        attempts, premises = _attempts(plan), Premises(planned.policies, revisions)
        if plan.kind == "passthrough" or not plan.reads or plan.error:
            alters = not plan.error and classify(request.text) == "alter"
            first = premises._replace(before_sending=True) if plan.verdicts else None
            return Route(attempts, first, alters, seconds)
        if shortcut := await _with_shortcut(request, planned, runner):
            attempts = shortcut
        elif plan.reuse and (
            cached := await self._cached(plan.reuse, planned, attempts[0], runner)
        ):
            attempts = (cached, *attempts)
            if not request.in_session:
                premises = premises._replace(readable=_behind(plan.reuse))
        return Route(attempts, premises, planning_seconds=seconds)

    async def unplanned(self, request: QueryRequest, why: NotApplicable) -> Route:
        """For a request that can only be sent as it came."""
        text, tables = request.text, list(self._registry.tables.values())
        plan = await compute(text, lambda: unread_plan(text, tables, why, request.parameters))
        return Route(_attempts(plan))

    async def confirm(self, request: QueryRequest, route: Route) -> bool:
        """False: show the client nothing of this route, and ask for another."""
        assert route.premises
        reading, allowed = self._metadata_of(request.replica).policies.read(), True
        if readable := route.premises.readable:
            rights = may_read(readable, ProbeRunner(request))
            policies, allowed = await asyncio.gather(reading, rights)
        else:
            policies = await reading
        if not allowed:
            self.abandon(route.attempts[0])
            self._planning.callers.forget()
        if policies != route.premises.policies:
            self._partials.store.clear()
            return False
        return allowed and self._is_current(route)

    def still_valid(self, route: Route, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Of the later attempts, only the view outlasts a change to the definition."""
        return [each for each in attempts if each.kind == "view" or self._is_current(route)]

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

        async def side_query(statement: str, _limit: int) -> bytes:
            return await metadata.server.execute(statement, settings)

        request = QueryRequest(sql, side_query, database=database, identity="explain", replica=url)
        caching = self._has_cache()
        await metadata.policies.read()
        planned = await self._planning.plan(request, ProbeRunner(request), metadata, caching)
        return explanation(planned.plan, sql, caching)

    async def close(self) -> None:
        for metadata in (*self._metadata.values(), *self._retired):
            await metadata.server.close()

    async def _cached(
        self, reuse: Reuse, planned: Planned, plain: Attempt, runner: ProbeRunner
    ) -> Attempt | None:
        keys = cache_keys(reuse, planned)
        if not self._partials.is_worth_trying(keys):
            return None
        # A session runs one query at a time, so its rights cannot be checked beside the statement.
        if runner.in_session and not await may_read(_behind(reuse), runner):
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
        """Side queries can be slow, and a trim counts on no old segment predicate coming late."""
        registry = self._registry
        return not route.premises or all(
            registry.is_fresh(name) and registry.tables[name].revision == revision
            for name, revision in route.premises.revisions.items()
        )

    def _has_cache(self) -> bool:
        capacity = self._registry.config.cache.max_size // self._workers
        if capacity != self._partials.store.capacity:
            self._partials = Partials(capacity, self._registry.snapshot)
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
        counted = cheaper[0]._replace(statement=shortcut.statement, min_rows=shortcut.rows)
        return (counted, *_attempts(planned.plan))
    with contextlib.suppress(ClickHouseError):
        if await runner.rows(shortcut.question) == [[1]]:
            return cheaper
    return ()


def _behind(reuse: Reuse) -> tuple[TableName, ...]:
    """The tables that a statement no longer names, once partial results stand in for them."""
    groups = ((b.table.name, b.segment.relation, *b.segment.underlying) for b in reuse.branches)
    return tuple(name for group in groups for name in group)
