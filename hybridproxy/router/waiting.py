"""A query waits for what the proxy must know before it can be planned. It is slow, never wrong."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable

from cachetools import LRUCache

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.errors import command_line
from hybridproxy.model import TableName
from hybridproxy.planner.plan import Plan, QueryError
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.statements import without_data
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.runtime.registry import Registry

_LOOK_SECONDS = 120  # for a server that is busy, and not down
_DEFINITION_SECONDS = 15
_RENAME_SECONDS = 90
_ACCOUNTING_SECONDS = 60
_STATEMENT_SECONDS = 60
# For so long, queries wait for a mutation whose caller did not. Then they see it half done.
_ASYNC_SECONDS = 10
_PAUSE_SECONDS = 0.2


async def until_looked(registry: Registry) -> None:
    """Until a look that began after this call has ended, or ClickHouse has refused one."""
    deadline = time.monotonic() + _LOOK_SECONDS
    await registry.look()
    while registry.is_kept_waiting and time.monotonic() < deadline:
        await registry.look()


async def until_defined(registry: Registry, request: QueryRequest) -> QueryError | None:
    """Until it is known which of the tables that the request names are tiered, and how."""
    may_be_back = _named_in(request, registry.vacant)  # by an UNDROP that went elsewhere
    if may_be_back or not registry.is_confirmed or not registry.serves(request.replica):
        await until_looked(registry)
    if not registry.has_learnt:
        raise UnreachableError(f"It is not known yet which tables are tiered. {registry.failure}")
    began = time.monotonic()
    while name := _named_in(request, registry.undefined):
        patience = _RENAME_SECONDS if name in registry.arriving else _DEFINITION_SECONDS
        if time.monotonic() - began > patience:
            message = f"{name} is tiered, but {registry.undefined[name]}. See: hybridproxy status"
            return QueryError("UNKNOWN_TABLE", f"{message}\nNo answer is given")
        await asyncio.sleep(_PAUSE_SECONDS)
    return None


def _named_in(request: QueryRequest, names: Collection[TableName]) -> TableName | None:
    if not names:
        return None
    text = without_data(request.text, request.parameters)
    for name in names:
        in_parameter = any(name.name in value for value in request.parameters.values())
        if in_parameter or mentions(text, name, request.database or name.database):
            return name
    return None


async def until_accounted(
    registry: Registry, metadata: ReplicaMetadata, name: TableName
) -> QueryError | None:
    """Until every change to the table is known to be harmless, or is published as a conflict."""
    advice = "Put its entry back into this proxy's file"
    if name in registry.config.hybrid_tables:
        advice = f"Try again, or see: {command_line('resolve', name)}"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ACCOUNTING_SECONDS):
            for _ in range(3):  # another change may arrive meanwhile
                await asyncio.shield(registry.follow(name))
                witnessed = registry.witnessed(name)
                if not witnessed or await metadata.hears_nothing_new(name, witnessed):
                    metadata.witnesses.suspects.discard(name)
                    return None
    message = (
        f"{name} may have been changed without the proxy, and it could not be told whether that "
        f"concerns its rows in the lake. {advice}\nNo answer is given"
    )
    return QueryError("UNKNOWN_TABLE", message)


class StatementWaits:
    """Waits for movers that are carrying statements out on the lake."""

    def __init__(self, registry: Registry, has_a_mover: Callable[[TableName], bool]) -> None:
        self._registry, self._has_a_mover = registry, has_a_mover
        self._first_seen: LRUCache[str, float] = LRUCache(1024)

    async def before(self, plan: Plan, in_lakes: Iterable[TableName]) -> bool:
        """Tells whether it has waited, so that the plan must be made again."""
        waited = [await self._while(name, self._is_at_work) for name in _resting_on_all(plan)]
        if not plan.guarded:
            would_fail = bool(plan.error) or plan.kind == "view"
            is_awaited = functools.partial(self._holds_queries_up, would_fail=would_fail)
            waited += [await self._while(name, is_awaited) for name in in_lakes]
        return any(waited)

    def obstacle_to(self, plan: Plan) -> QueryError | None:
        for name in _resting_on_all(plan):
            if (definition := self._registry.kept_up.get(name)) and _is_behind(definition):
                message = (
                    f"An earlier statement has yet to reach all cold rows of {name}. Try again, or "
                    f"see: {command_line('statements', name)}\nNothing was done"
                )
                return QueryError("NOT_IMPLEMENTED", message)
        return None

    def _is_at_work(self, definition: Definition) -> bool:
        has_failed = any(statement.error for statement in definition.pending)
        return self._has_a_mover(definition.name) or (_is_behind(definition) and not has_failed)

    def _holds_queries_up(self, definition: Definition, would_fail: bool) -> bool:
        """ClickHouse lists a mutation as done when the hot table has had it, so whoever polls
        system.mutations goes on then. And what would fail for a moment had better be slow."""
        moving = [each for each in definition.statements if each.is_half_done and not each.error]
        if any(statement.is_async and self._is_new(statement.id) for statement in moving):
            return True
        if definition.is_half_done:
            return would_fail and any(each.closed or each.events for each in moving)
        return would_fail and definition.is_catching_up

    def _is_new(self, statement_id: str) -> bool:
        now = time.monotonic()
        return now - self._first_seen.setdefault(statement_id, now) < _ASYNC_SECONDS

    async def _while(self, name: TableName, is_awaited: Callable[[Definition], bool]) -> bool:
        deadline, has_waited = time.monotonic() + _STATEMENT_SECONDS, False
        while (definition := self._registry.kept_up.get(name)) and is_awaited(definition):
            if time.monotonic() > deadline:
                break
            has_waited = True
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._registry.look()
        return has_waited


def _resting_on_all(plan: Plan) -> tuple[TableName, ...]:
    """The tables whose cold rows must have had every earlier statement before this is judged."""
    return plan.guarded if plan.restatement else plan.new_columns


def _is_behind(definition: Definition) -> bool:
    return definition.is_half_done or definition.is_catching_up
