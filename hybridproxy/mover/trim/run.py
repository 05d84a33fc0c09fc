"""Free the hot partitions whose every row is verified to be in Iceberg."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich.filesize import decimal

from hybridproxy.clickhouse.servers import Server, servers_of
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.model import TableName
from hybridproxy.mover.comparison import Comparison, Partition, among
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.move.assess import assess
from hybridproxy.mover.pair import TierPair, pairs_of
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.trim.parts import Part, PartRemover
from hybridproxy.mover.trim.readers import wait_for_queries
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher

_PARTITIONS_AT_ONCE = 32
_ATTEMPTS = 4


@dataclass
class TrimOutcome:
    partitions: list[str] = field(default_factory=list)
    rows: int = 0
    size: int = 0  # on all replicas
    straddling: list[str] = field(default_factory=list)  # they also hold rows that must stay
    kept: dict[str, str] = field(default_factory=dict)  # partition -> why

    def summary(self, name: TableName, verb: str = "freed") -> str:
        freed = f"{len(self.partitions):,} partitions: {self.rows:,} rows, {decimal(self.size)}"
        lines = [f"{name}: {verb} {freed if self.partitions else 'nothing'}."]
        if self.straddling:
            some = ", ".join(self.straddling[:5]) + ", ..." * (len(self.straddling) > 5)
            lines.append(f"Partitions that also hold hot rows stay whole: {some}.")
        lines += [f"Partition {partition} stays: {why}." for partition, why in self.kept.items()]
        return "\n".join(lines)


async def grace_left(deployment: Deployment, definition: Definition) -> float:
    now = await deployment.clickhouse.clock()
    return max(0.0, definition.changed_at + deployment.config.trim_grace - now)


async def trim(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    *,
    dry_run: bool = False,
    wait: bool = True,
) -> TrimOutcome:
    outcome = TrimOutcome()
    while True:
        async with mover_lock(deployment, name, progress, dry_run=dry_run, wait=wait):
            definition = await published(deployment, name)
            seconds = await grace_left(deployment, definition)
            if dry_run or not seconds:
                for pair in await pairs_of(deployment, definition):
                    if pair.lake:
                        upstream = deployment.config.upstream
                        async with servers_of(
                            pair.source.topology, pair.clickhouse, upstream
                        ) as servers:
                            await _Trim(pair, pair.lake, servers, progress, outcome, dry_run).run()
                return outcome
        progress.step(f"Waiting {seconds:.0f} s for every proxy to learn of the last change")
        await asyncio.sleep(seconds)


async def published(deployment: Deployment, name: TableName) -> Definition:
    definition = await deployment.read(name)
    if not definition:
        raise HybridError(
            f"{name} is not published, so nothing has moved. Run move or serve first."
        )
    if not any(segment.iceberg for segment in definition.segments):
        raise HybridError(
            f"{name} has no segment with `iceberg:`. Only rows that are verified in an Iceberg "
            "table of a catalog can be trimmed."
        )
    return definition


@dataclass
class _Trim:
    pair: TierPair
    lake: IcebergTable
    servers: Sequence[Server]
    progress: Progress
    outcome: TrimOutcome
    dry_run: bool

    def __post_init__(self) -> None:
        self.parts = PartRemover(self.pair, self.lake, self.servers)

    async def run(self) -> None:
        pair = self.pair
        if not self.dry_run:
            await self.parts.settle()
            await pair.note_vanished(self.lake)
        async with pair.comparison(pair.cold_predicate, served_cold=True) as comparison:
            partitions = await comparison.partitions()
        census = await self._census(partitions)
        self.outcome.straddling += [p.id for p in partitions if census.get(p.id, (0, 0))[1]]
        whole = [p for p in partitions if p.id not in self.outcome.straddling]
        if whole and not self.dry_run:
            settled = pair.definition.changed_at + pair.deployment.config.trim_grace
            await wait_for_queries(pair, settled, self.progress)
        self.progress.step(f"Trimming {pair.source.table}", sum(p.rows for p in whole))
        for start in range(0, len(whole), _PARTITIONS_AT_ONCE):
            group = whole[start : start + _PARTITIONS_AT_ONCE]
            pending = {partition.id for partition in group}
            for attempt in range(_ATTEMPTS):
                await asyncio.sleep(attempt)
                if not (pending := await self._free(pending)):
                    break
            self.outcome.kept |= dict.fromkeys(pending, "inserts or merges keep changing its parts")
            self.progress.advance(sum(partition.rows for partition in group))

    async def _free(self, wanted: set[str]) -> set[str]:
        """Returns the partitions whose parts changed meanwhile."""
        pair = self.pair
        # No part's name is ever used again, so equal lists mean that these parts were compared.
        before = await self.parts.active()
        async with pair.comparison(pair.cold_predicate, served_cold=True) as comparison:
            partitions = [each for each in await comparison.partitions() if each.id in wanted]
            reasons = await self._objections(comparison, partitions, before)
        after = await self.parts.active()
        changed = {each for each in wanted if _only(before, {each}) != _only(after, {each})}
        self.outcome.kept |= {each: why for each, why in reasons.items() if each not in changed}
        verified = {partition.id for partition in partitions} - changed - reasons.keys()
        freed = verified
        if verified and not self.dry_run:
            async with pair.deployment.lock(pair.definition.name, "watermarks", wait=600) as lock:

                async def confirm() -> None:
                    await self._check_still_cold()
                    lock.check()

                await confirm()
                freed = await self.parts.free(_only(before, verified), confirm)
        self.outcome.partitions += sorted(freed)
        self.outcome.rows += sum(each.rows for each in partitions if each.id in freed)
        self.outcome.size += sum(p.size for parts in _only(before, freed).values() for p in parts)
        return changed | (verified - freed)

    async def _objections(
        self,
        comparison: Comparison,
        partitions: Sequence[Partition],
        parts: Mapping[str, list[Part]],
    ) -> dict[str, str]:
        reasons = {}
        census = await self._census(partitions)
        for partition in partitions:
            seen, staying = census.get(partition.id, (0, 0))
            stored = [
                [sum(p.rows for p in parts[n.name] if p.partition == partition.id) for n in shard]
                for shard in self._shards()
            ]
            if staying:
                reasons[partition.id] = "it has just received rows that are still hot"
            elif seen < sum(map(min, stored)):
                reasons[partition.id] = "this account cannot see all its rows; check row policies"
        reasons |= await self._unequal_replicas(comparison, partitions, parts)
        for need in await assess(comparison, partitions, served_cold=True):
            late = f"{need.rows:,} late rows are not in Iceberg; the next move carries them over"
            reasons.setdefault(need.partition.id, need.reason or late)
        return reasons

    async def _unequal_replicas(
        self,
        comparison: Comparison,
        partitions: Sequence[Partition],
        parts: Mapping[str, list[Part]],
    ) -> dict[str, str]:
        """What was compared with Iceberg came from one replica of each shard."""
        source, reasons = comparison.source, {}
        final = " FINAL" if source.merges else ""
        select = (
            f"SELECT _partition_id, toString((count(), sum({comparison.hash}))) "
            f"FROM {source.local.sql}{final} "
            f"WHERE {among('_partition_id', (p.id for p in partitions))} GROUP BY _partition_id"
        )
        for shard in (shard for shard in self._shards() if len(shard) > 1):
            if source.replicated:  # where equal names mean equal parts
                contents = [
                    {
                        p.id: str([x.name for x in parts[n.name] if x.partition == p.id])
                        for p in partitions
                    }
                    for n in shard
                ]
            else:
                contents = [{row[0]: row[1] for row in await n.rows(select)} for n in shard]
            for partition in partitions:
                if len({content.get(partition.id) for content in contents}) > 1:
                    reasons[partition.id] = f"the replicas of shard {shard[0].shard} differ in it"
        return reasons

    async def _census(self, partitions: Sequence[Partition]) -> dict[str, tuple[int, int]]:
        """How many rows the parts of each partition store, and how many of them must stay."""
        pair = self.pair
        staying = [f"NOT ifNull(({pair.cold_predicate}), 0)"]
        for name in pair.deployment.config.hybrid_tables:
            other = await pair.deployment.read(name)
            for segment in other.segments if other else ():
                if other and segment.table in (pair.source.table, pair.source.local):
                    staying.append(f"ifNull(({other.predicates()[segment.name]}), 0)")
        found = await pair.clickhouse.rows(
            f"SELECT _partition_id, count(), countIf({' OR '.join(staying)}) "
            f"FROM {pair.source.table.sql} "
            f"WHERE {among('_partition_id', (p.id for p in partitions))} GROUP BY _partition_id",
            {**EXACT, "apply_deleted_mask": "0"},
        )
        return {partition: (rows, stay) for partition, rows, stay in found}

    async def _check_still_cold(self) -> None:
        deployment, definition = self.pair.deployment, self.pair.definition
        if (await published(deployment, definition.name)).changed_at != definition.changed_at:
            raise HybridError(f"{definition.name} was changed during the trim. Trim again.")
        # Whoever committed the verified rows may have died before the readers were told.
        publisher = Publisher(deployment)
        await publisher.follow(definition.name)
        if problems := publisher.problems[definition.name]:
            raise HybridError(f"{definition.name} cannot be trimmed at present: {problems[0]}")
        if lagging := await deployment.lagging(definition.name):
            raise HybridError(
                f"{lagging[0]} is down or serves an older definition of {definition.name}, so it "
                "may still read the hot rows. Trim again when it has caught up."
            )

    def _shards(self) -> list[list[Server]]:
        numbers = sorted({server.shard for server in self.servers})
        return [[server for server in self.servers if server.shard == number] for number in numbers]


def _only(parts: Mapping[str, list[Part]], partitions: set[str]) -> dict[str, list[Part]]:
    return {
        server: [p for p in each if p.partition in partitions] for server, each in parts.items()
    }
