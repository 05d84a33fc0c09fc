"""Change a hot table on the servers that store it, mark the change as ours, and see it through."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from hybridproxy.clickhouse.mutation_queue import Mutation, wait_until_done, yet_to_arrive
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.progress import Progress
from hybridproxy.sql.quote import literal
from hybridproxy.statements.marks import ACCOUNTED, OWN_STATEMENT

# The settings of every ALTER that a mover sends to a hot table.
OWN_SETTINGS = {
    "log_comment": OWN_STATEMENT,
    "mutations_sync": "0",
    "allow_nondeterministic_mutations": "1",
    "max_query_size": str(2**24),
    # These limits guard against a slip of the hand. A mover drops only what it has verified.
    "max_partition_size_to_drop": "0",
    "max_table_size_to_drop": "0",
}
PATIENCE_SECONDS = 3600
# ClickHouse sets each command against each part, so more partitions than these share one.
MAX_COMMANDS = 32
_TRIM_MARK = "hybridproxy-trim-"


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


async def delete_where(
    source: HotTable, servers: Sequence[Server], predicate: str, progress: Progress
) -> None:
    """Delete rows by a mutation, and return when every replica has done it."""
    mutation = OwnMutation(source, servers, progress)
    await mutation.run_everywhere(f"DELETE WHERE {mutation.where(predicate)}")


async def apply_to_parts(
    source: HotTable, servers: Sequence[Server], what: str, progress: Progress
) -> None:
    """Run `APPLY DELETED MASK` or the like, which changes no answer, and wait for it."""
    command = f"APPLY {what}"
    await OwnMutation(source, servers, progress, mark=command).run_everywhere(command)


def _new_mark() -> str:
    return f"hybridproxy-{secrets.token_hex(8)}"


def trim_mutation(source: HotTable, servers: Sequence[Server], progress: Progress) -> OwnMutation:
    return OwnMutation(source, servers, progress, mark=f"{_TRIM_MARK}{secrets.token_hex(8)}")


async def lists_trim_mutation(source: HotTable, server: Server, since: float) -> bool:
    """Whether the server has had the mutation of a trim since that time."""
    select = (
        f"SELECT mutation_id FROM system.mutations WHERE {source.local.condition('table')} "
        f"AND position(command, {literal(_TRIM_MARK)}) AND create_time >= toDateTime({int(since)})"
    )
    return bool(await server.rows(select))


async def last_other_mutations(source: HotTable, servers: Sequence[Server]) -> dict[int, int]:
    """By shard, the block number of the last mutation that was no trim's, or 0."""
    select = (
        "SELECT toString(max(arrayMax(block_numbers.number))) FROM system.mutations "
        f"WHERE {source.local.condition('table')} AND position(command, {literal(_TRIM_MARK)}) = 0"
    )
    return {
        server.shard: int((await server.rows(select))[0][0]) for server in one_per_shard(servers)
    }


@dataclass
class OwnMutation:
    """One mutation of ours. It is done only when every replica lists it so.

    An empty system.mutations tells nothing: a replica lists a mutation a moment after the ALTER
    has returned, and one that is killed leaves the list.
    """

    source: HotTable
    servers: Sequence[Server]
    progress: Progress
    mark: str = field(default_factory=_new_mark)  # its command has this text in it
    _earlier: set[tuple[str, str]] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)
    _done: set[str] = field(default_factory=set)

    def where(self, predicate: str) -> str:
        """The predicate, with the marks by which we and the witnesses know the mutation."""
        return f"({predicate}) AND notEmpty({literal(self.mark)}) AND {ACCOUNTED}"

    async def run_everywhere(self, command: str) -> None:
        statement = f"ALTER TABLE {self.source.local.sql} {command}"
        receivers = leaders(self.source, self.servers)
        for server in self.servers:
            self._earlier |= {(server.name, each.id) for each in await self._listed(server)}
        await on_each(receivers, lambda server: server.execute(statement, OWN_SETTINGS))
        await self.wait(receivers)

    async def wait(self, receivers: Sequence[Server]) -> None:
        """Wait on the servers that were sent the mutation, and on their replicas."""
        await self._wait_for(receivers, lambda _: True)

    async def wait_until_listed(self, receivers: Sequence[Server]) -> None:
        """Wait only until they have heard of it."""
        await self._wait_for(receivers, lambda mutation: not mutation.is_listed)

    async def _wait_for(
        self, receivers: Sequence[Server], is_awaited: Callable[[Mutation], bool]
    ) -> None:
        shards = {server.shard for server in receivers}
        replicas = [server for server in self.servers if server.shard in shards]
        awaited = replicas if self.source.replicated else receivers

        async def unfinished() -> list[Mutation]:
            pending = await self._unfinished({server.name: server for server in awaited})
            return [mutation for mutation in pending if is_awaited(mutation)]

        await wait_until_done(
            self.source.local,
            unfinished,
            self.progress.step,
            PATIENCE_SECONDS,
            "It stays in ClickHouse's queue.",
        )

    async def _unfinished(self, servers: Mapping[str, Server]) -> list[Mutation]:
        pending = []
        for name in sorted(servers.keys() - self._done):
            listed = await self._listed(servers[name])
            ours = [each for each in listed if (name, each.id) not in self._earlier]
            if ours:
                self._seen.add(name)
                if all(each.is_done for each in ours):
                    self._done.add(name)
                pending += [each for each in ours if not each.is_done]
            elif self.source.replicated and name not in self._seen:
                pending.append(Mutation(name, self.mark, is_listed=False))
            else:
                raise HybridError(
                    f"A mutation of {self.source.local} has left system.mutations on {name} "
                    "before it was seen to be done, as one does that is killed. "
                    "Run the command again."
                )
        return pending

    async def _listed(self, server: Server) -> list[Mutation]:
        marked = f"position(command, {literal(self.mark)}) > 0"
        rows = await server.rows(Mutation.select(self.source.local, marked))
        return [Mutation.of([server.name, *row[1:]]) for row in rows]


async def on_their_way(source: HotTable, servers: Sequence[Server]) -> list[Mutation]:
    """The latest mutation of each shard, for each of its replicas that does not list it yet."""
    if not source.replicated:
        return []
    select = (
        f"SELECT max(mutation_id) FROM system.mutations WHERE {source.local.condition('table')}"
    )
    return yet_to_arrive(
        [(each.name, each.shard, last) for each in servers for [last] in await each.rows(select)]
    )


async def unfinished_mutations(source: HotTable, servers: Sequence[Server]) -> list[Mutation]:
    select = Mutation.select(source.local, "NOT is_done")
    pending = await on_their_way(source, servers)  # first, or one could arrive in between
    return pending + [Mutation.of(row) for s in servers for row in await s.rows(select)]


async def wait_for_mutations(
    source: HotTable, servers: Sequence[Server], progress: Progress | None = None
) -> None:
    """Wait until no server lists an unfinished mutation of the table, whoever sent it."""
    unfinished, say = partial(unfinished_mutations, source, servers), (progress or Progress()).step
    await wait_until_done(source.local, unfinished, say, PATIENCE_SECONDS, "Nothing is lost.")
