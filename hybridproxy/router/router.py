"""Decides what ClickHouse runs for a call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Callable
from dataclasses import replace

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.planner.caching.reuse import Reuse
from hybridproxy.planner.context import Context
from hybridproxy.planner.fall_back import unread_plan
from hybridproxy.planner.plan import NotApplicable, Plan
from hybridproxy.router.cache.partials import Partials
from hybridproxy.router.callers import may_read
from hybridproxy.router.explanation import explanation
from hybridproxy.router.planning import Planned, Planning
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest, Route
from hybridproxy.tables.runtime.registry import Registry

# After these, what is remembered of callers or of schemas may be out of date.
_ALTERS = re.compile(r"\s*(ALTER|GRANT|REVOKE|SET\s+DEFAULT|SYSTEM\s+RELOAD)\b", re.IGNORECASE)
_ALTERS_BYTES = re.compile(_ALTERS.pattern.encode(), re.IGNORECASE)
# Limits, cancellation, authentication, the network and storage: another wording would not help.
_FINAL_ERRORS = frozenset(
    {158, 159, 160, 201, 202, 216, 241, 307, 373, 394, 395, 396, 735}
    | {192, 193, 194, 195, 516}
    | {209, 210, 279, 499}
)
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

    def concerns(self, text: bytes) -> bool:
        """False means that the statement, with its param_* values, names no hybrid table."""
        named = any(name.name.encode() in text for name in self._registry.tables)
        return named or bool(_ALTERS_BYTES.match(text))

    async def route(self, call: QueryRequest) -> Route:
        started = time.perf_counter()
        runner, metadata = ProbeRunner(call), self._metadata_of(call.replica)
        caching = self._has_cache() and not call.no_cache
        planned = await self._planning.plan(call, runner, metadata, caching)
        plan, seconds = planned.plan, time.perf_counter() - started
        is_current = functools.partial(self._is_current, planned.context)

        async def still_holds() -> bool:
            if await metadata.policies.read() != planned.policies:
                self._partials.store.clear()
                return False
            return is_current()

        route = _route(plan, seconds, is_current)
        if plan.kind == "passthrough" or not plan.reads or plan.error:
            if plan.verdicts and not await still_holds():
                return await self.route(call)
            alters = _ALTERS.match(call.text) and not plan.error
            return replace(route, finished=self._catch_up if alters else None)
        route = replace(route, confirm=still_holds)
        if shortcut := plan.shortcut:
            cheaper = replace(_route(shortcut.plan, seconds, is_current), confirm=still_holds)
            # Once a progress header has gone out, there is no going back on a result.
            silent = planned.context.settings.get("send_progress_in_http_headers", "0") == "0"
            if 0 < shortcut.rows <= _MAX_COUNTED_ROWS and call.repeatable and silent:
                retry = functools.partial(_instead, route, is_current)
                statement = shortcut.statement
                return replace(cheaper, statement=statement, min_rows=shortcut.rows, retry=retry)
            with contextlib.suppress(ClickHouseError):
                if await runner.rows(shortcut.question) == [[1]]:
                    return cheaper
        if plan.reuse and self._partials.is_worth_trying(plan.reuse, planned):
            return await self._from_cache(plan.reuse, planned, route, runner)
        return route

    def unplanned(self, text: str, declined: NotApplicable) -> Route:
        """For a request that can only be sent as it came."""
        tables = self._registry.tables.values()
        return _route(unread_plan(text, tables, declined), 0, lambda: True)

    async def explain(self, sql: str, database: str = "") -> str:
        """What `hybridproxy explain` prints. It plans as the proxy's own account, read-only."""
        upstream = self._registry.config.upstream
        url = next(filter(self._registry.serves, upstream.urls), upstream.urls[0])
        metadata = self._metadata_of(url)
        params = {"database": database} if database else {}

        async def ask(statement: str, _limit: int) -> bytes:
            limits = {"readonly": "2", "max_execution_time": "10"}
            return await metadata.server.execute(statement, params | limits)

        call = QueryRequest(sql, ask, params=params, identity="explain", replica=url)
        caching = self._has_cache()
        await metadata.policies.read()
        planned = await self._planning.plan(call, ProbeRunner(call), metadata, caching)
        return explanation(planned.plan, sql, caching)

    async def close(self) -> None:
        for metadata in (*self._metadata.values(), *self._retired):
            await metadata.server.close()

    async def _from_cache(
        self, reuse: Reuse, planned: Planned, plain: Route, runner: ProbeRunner
    ) -> Route:
        names = [
            name
            for branch in reuse.branches
            for name in (branch.table.name, branch.segment.relation, *branch.segment.underlying)
        ]
        if runner.in_session and not await may_read(names, runner):
            return plain
        if not (assembled := await self._partials.assemble(reuse, planned, runner)):
            return plain

        async def confirm() -> bool:
            """The statement no longer names the segment, so its rights are checked beside it."""
            assert plain.confirm
            unchanged, allowed = await asyncio.gather(plain.confirm(), may_read(names, runner))
            if not allowed:
                self._partials.give_up(reuse, planned)
                self._planning.callers.forget()
            return unchanged and allowed

        def retry(code: int) -> Route | None:
            if code not in _FINAL_ERRORS:
                self._partials.give_up(reuse, planned)
            return _instead(plain, functools.partial(self._is_current, planned.context), code)

        return replace(
            plain,
            statement=assembled.statement,
            external_tables=assembled.tables,
            cache=assembled.outcome,
            retry=retry,
            confirm=plain.confirm if runner.in_session else confirm,
        )

    def _is_current(self, context: Context) -> bool:
        """Side queries can be slow, and a trim counts on no old guard coming after its grace."""
        registry = self._registry
        return all(
            registry.is_fresh(name) and registry.tables[name].revision == table.revision
            for name, table in context.tables.items()
            if name not in context.doubts
        )

    async def _catch_up(self) -> None:
        self._planning.callers.forget()
        with contextlib.suppress(HybridError, TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._registry.refresh()), _REFRESH_SECONDS)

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


def _instead(route: Route, is_current: Callable[[], bool], code: int) -> Route | None:
    """The ordinary route, after a cheaper one has failed."""
    if code in _FINAL_ERRORS:
        return None
    return route if is_current() else route.retry and route.retry(code)


def _route(plan: Plan, seconds: float, is_current: Callable[[], bool]) -> Route:
    def retry(code: int) -> Route | None:
        fallback = plan.fallback if code not in _FINAL_ERRORS else None
        while fallback and fallback.kind != "view" and not is_current():
            fallback = fallback.fallback
        return _route(fallback, seconds, is_current) if fallback else None

    return Route(
        plan.kind,
        plan.statement,
        read=tuple((v.table, v.segment) for v in plan.verdicts if v.kept),
        pruned=tuple((v.table, v.segment) for v in plan.verdicts if not v.kept),
        reason=plan.not_applicable.reason if plan.not_applicable else "",
        detail=plan.not_applicable.detail if plan.not_applicable else "",
        planning_seconds=seconds,
        refusal=plan.error,
        retry=retry if plan.fallback else None,
    )
