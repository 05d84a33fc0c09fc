"""The mutations that servers list for a table, and a wait for them that has an end."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.clickhouse.waiting import Pending, wait_while
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.sql.quote import literal

STANDSTILL_SECONDS = 45.0


@dataclass(frozen=True)
class Mutation:
    """As one server lists it."""

    server: str
    id: str
    is_done: bool = False
    parts_to_do: int = 0
    is_running: bool = False
    failure: str = ""
    is_listed: bool = True  # false while it has not reached this replica

    @staticmethod
    def select(table: TableName, where: str = "1") -> str:
        """Gives the rows that `of` reads. All of its columns are strings."""
        # Older servers lack the column, and then the pattern matches nothing.
        running = "notEmpty(arrayConcat([], COLUMNS('^parts_in_progress_names$')))"
        return (
            f"SELECT {SERVER_NAME} AS server, mutation_id, toString(min(is_done)) AS done, "
            f"toString(max(parts_to_do)) AS to_do, toString(max({running})) AS running, "
            "max(latest_fail_reason) AS failure FROM system.mutations "
            f"WHERE {table.condition('table')} AND {where} GROUP BY mutation_id"
        )

    @classmethod
    def of(cls, row: Sequence[str]) -> Mutation:
        server, name, done, to_do, running, failure = row
        return cls(server, name, done == "1", int(to_do), running == "1", failure)

    def describe(self, table: TableName) -> str:
        if not self.is_listed:
            return f"mutation {self.id} of {table} to reach {self.server}"
        return f"mutation {self.id} of {table} on {self.server} ({self.parts_to_do:,} parts to do)"


def yet_to_arrive(latest: Sequence[tuple[str, object, str]]) -> list[Mutation]:
    """Each shard's last mutation, for its replicas that do not list it.

    `latest` has each server's name, its shard and the last id that it lists.
    """
    newest: dict[object, str] = {}
    for _, shard, mutation in latest:
        newest[shard] = max(newest.get(shard, ""), mutation)
    return [
        Mutation(server, newest[shard], is_listed=False)
        for server, shard, mutation in latest
        if mutation < newest[shard]
    ]


async def wait_until_done(
    table: TableName,
    unfinished: Callable[[], Awaitable[Sequence[Mutation]]],
    say: Callable[[str], None],
    seconds: float,
    consequence: str,
) -> None:
    """Ask for the `unfinished` mutations until there are none.

    Raises if one fails, if all stand still for a while, or after `seconds`. The message then
    holds `consequence`, a sentence.
    """

    async def look() -> Pending | None:
        if not (pending := await unfinished()):
            return None
        for mutation in pending:
            if mutation.failure:
                raise _failed(table, mutation, consequence)
        is_running = any(mutation.is_running for mutation in pending)
        return Pending(pending[0].describe(table), pending, is_running)

    advice = (
        f"{consequence}\nRun the command again when system.mutations shows it as done. If it "
        "stands still, see whether merges are stopped, or the replica is behind."
    )
    await wait_while(look, say, standstill=STANDSTILL_SECONDS, seconds=seconds, advice=advice)


def _failed(table: TableName, mutation: Mutation, consequence: str) -> HybridError:
    return HybridError(
        f"Mutation {mutation.id} of {table} fails on {mutation.server}: {mutation.failure[:300]}\n"
        f"{consequence}\nMend the cause, or run on that server: KILL MUTATION WHERE "
        f"{table.condition('table')} AND mutation_id = {literal(mutation.id)}"
    )
