"""A query waits for what the proxy must know before it can be planned. It is slow, never wrong."""

from __future__ import annotations

import asyncio
import contextlib
import time

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.errors import command_line
from hybridproxy.model import TableName
from hybridproxy.planner.plan import QueryError
from hybridproxy.router.replica_metadata import ReplicaMetadata
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.statements import without_data
from hybridproxy.tables.runtime.registry import Registry

_LOOK_SECONDS = 120  # for a server that is busy, and not down
_DEFINITION_SECONDS = 15
_ACCOUNTING_SECONDS = 60
_PAUSE_SECONDS = 0.2


async def until_looked(registry: Registry) -> None:
    """Until a look that began after this call has ended, or ClickHouse has refused one."""
    deadline = time.monotonic() + _LOOK_SECONDS
    await registry.look()
    while registry.is_kept_waiting and time.monotonic() < deadline:
        await registry.look()


async def until_defined(registry: Registry, request: QueryRequest) -> QueryError | None:
    """Until it is known which of the tables that the request names are tiered, and how."""
    if not registry.is_confirmed or not registry.serves(request.replica):
        await until_looked(registry)
    if not registry.has_learnt:
        raise UnreachableError(f"It is not known yet which tables are tiered. {registry.failure}")
    deadline = time.monotonic() + _DEFINITION_SECONDS
    while name := _undefined_in(registry, request):
        if time.monotonic() > deadline:
            message = f"{name} is tiered, but {registry.undefined[name]}. See: hybridproxy status"
            return QueryError("UNKNOWN_TABLE", f"{message}\nNo answer is given")
        await asyncio.sleep(_PAUSE_SECONDS)
    return None


def _undefined_in(registry: Registry, request: QueryRequest) -> TableName | None:
    if not (undefined := registry.undefined):
        return None
    text = without_data(request.text, request.parameters)
    for name in undefined:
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
