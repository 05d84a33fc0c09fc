"""The mutations and lightweight updates that bear on some partitions, on every server.

ClickHouse acknowledges a mutation before it has changed a row. A copy that is made meanwhile would
keep rows that are deleted, so whoever copies rows waits first, and asks afterwards whether another
change has crossed the copy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.mutation_queue import Mutation, wait_until_done, yet_to_arrive
from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import Topology
from hybridproxy.config.server import Upstream
from hybridproxy.sql.quote import among

PATIENCE_SECONDS = 120.0
_CONSEQUENCE = "Its rows are neither exported nor freed until it is done."


@dataclass(frozen=True)
class Baseline:
    """The partitions at a moment after which no earlier mutation had work left in them."""

    mutations: frozenset[tuple[str, str]]  # server and id
    patches: dict[tuple[str, str], int]  # the latest version, by server and partition
    parts: frozenset[tuple[str, ...]]  # a mutation that changes no row of a part leaves its entry


@dataclass(frozen=True)
class RowChanges:
    clickhouse: ClickHouse
    topology: Topology
    partitions: Collection[str]
    replicated: bool
    upstream: Upstream | None = None  # names the replicas of a table that has no cluster

    async def unfinished(self) -> list[Mutation]:
        """What a server has still to do in the partitions."""
        table = self.topology.local
        here = f"arrayExists(part -> {self._holds('part')}, parts_to_do_names)"
        found = await self._ask(Mutation.select(table, f"NOT is_done AND {here}"))
        pending = [Mutation.of(row) for row in found]
        if self.replicated:
            pending += await self._on_their_way()
        return sorted(pending, key=lambda each: (each.id, each.server))

    async def wait(self, say: Callable[[str], None]) -> None:
        table = self.topology.local
        await wait_until_done(table, self.unfinished, say, PATIENCE_SECONDS, _CONSEQUENCE)

    async def settled(self, say: Callable[[str], None]) -> Baseline:
        """Wait for the changes that are queued. `crossed` tells of any later one."""
        mutations = await self._mutations()
        await self.wait(say)
        return Baseline(mutations, await self._patches(), await self._parts())

    async def crossed(self, baseline: Baseline, say: Callable[[str], None]) -> bool:
        """Whether a change that came after the baseline may have reached rows that were there."""
        mutated = await self._mutations() - baseline.mutations
        await self.wait(say)
        if await self._is_patched(baseline):
            return True
        return bool(mutated) and not baseline.parts <= await self._parts()

    async def were_sent(self, baseline: Baseline, until: float) -> bool:
        """Whether any mutation came between the baseline and that time, or a patch since."""
        mutations = await self._mutations(f"toUnixTimestamp(create_time) <= {until}")
        return bool(mutations - baseline.mutations) or await self._is_patched(baseline)

    async def _is_patched(self, baseline: Baseline) -> bool:
        patches = await self._patches()
        return any(version > baseline.patches.get(place, -1) for place, version in patches.items())

    async def _on_their_way(self) -> list[Mutation]:
        """Mutations that only other replicas list so far, and patch parts yet to be fetched."""
        ours = self.topology.local.condition("table")
        latest = await self._ask(
            f"SELECT {SERVER_NAME} AS server, concat(zookeeper_name, zookeeper_path) AS shard, "
            f"(SELECT max(mutation_id) FROM system.mutations WHERE {ours}) AS mutation "
            f"FROM system.replicas WHERE {ours}"
        )
        pending = yet_to_arrive([(server, shard, last or "") for server, shard, last in latest])
        patches = await self._ask(
            f"SELECT {SERVER_NAME} AS server, new_part_name FROM system.replication_queue "
            f"WHERE {ours} AND type = 'GET_PART' AND startsWith(new_part_name, 'patch-') "
            f"AND {self._holds('new_part_name')}"
        )
        return pending + [Mutation(server, name, is_listed=False) for server, name in patches]

    async def _mutations(self, also: str = "1") -> frozenset[tuple[str, str]]:
        found = await self._ask(
            f"SELECT DISTINCT {SERVER_NAME} AS server, mutation_id FROM system.mutations "
            f"WHERE {self.topology.local.condition('table')} AND {also}"
        )
        return frozenset((server, name) for server, name in found)

    async def _patches(self) -> dict[tuple[str, str], int]:
        found = await self._ask(
            f"SELECT {SERVER_NAME} AS server, partition_id, toString(max(data_version)) AS version "
            f"{self._active_parts} AND startsWith(name, 'patch-') GROUP BY partition_id"
        )
        return {(server, partition): int(version) for server, partition, version in found}

    async def _parts(self) -> frozenset[tuple[str, ...]]:
        found = await self._ask(
            f"SELECT {SERVER_NAME} AS server, partition_id, toString(min_block_number) AS first, "
            f"toString(max_block_number) AS last, hash_of_all_files {self._active_parts} "
            "AND rows > 0 AND NOT startsWith(name, 'patch-')"
        )
        return frozenset(map(tuple, found))

    @property
    def _active_parts(self) -> str:
        ours = self.topology.local.condition("table")
        return f"FROM system.parts WHERE {ours} AND active AND {self._holds('name')}"

    def _holds(self, part: str) -> str:
        """True if the part of that name lies in one of the partitions, or patches one."""
        partition = f"splitByChar('_', replaceRegexpOne({part}, '^patch-[0-9a-f]+-', ''))[1]"
        return among(partition, self.partitions)

    async def _ask(self, select: str) -> list[list[str]]:
        if self.topology.cluster or not self.upstream or len(self.upstream.urls) == 1:
            return await self.clickhouse.rows(self.topology.on_every_server(select), EXACT)
        found = []
        for url in self.upstream.urls:
            async with connect(self.upstream, url) as replica:
                found += await replica.rows(select, EXACT)
        return found
