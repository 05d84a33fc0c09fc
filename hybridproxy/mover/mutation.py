"""Run a statement that changes a hot table on the servers that store it, and see it through."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.sql.quote import literal


def leaders(source: HotTable, servers: Sequence[Server]) -> list[Server]:
    """A Replicated table passes an ALTER on, so only one replica of each shard gets it."""
    return one_per_shard(servers) if source.replicated else list(servers)


def one_per_shard(servers: Sequence[Server]) -> list[Server]:
    return list({server.shard: server for server in reversed(servers)}.values())


async def on_each(servers: Sequence[Server], work: Callable[[Server], Awaitable[None]]) -> None:
    """Side by side. A failure is raised only when all have ended."""
    for result in await asyncio.gather(*map(work, servers), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def wait_for_mutations(source: HotTable, servers: Sequence[Server]) -> None:
    ours = source.local.condition("table")
    pending = f"SELECT mutation_id, latest_fail_reason FROM system.mutations WHERE {ours}"
    for server in servers:
        pause = 0.02
        while found := await server.rows(f"{pending} AND NOT is_done"):
            for name, failure in (each for each in found if each[1]):
                raise HybridError(
                    f"Mutation {name} of {source.local} fails on {server.name}: {failure[:300]}\n"
                    f"Mend the cause, or run: KILL MUTATION WHERE {ours} "
                    f"AND mutation_id = {literal(name)}"
                )
            await asyncio.sleep(pause := min(pause * 1.5, 2))
