"""Verify the ranges of one hot table against the lake, and free them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.servers import Server
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.ledger.events import MirrorFoundLacking
from hybridproxy.ledger.lake_events import DiskFreed, TrimmingStarted
from hybridproxy.ledger.ranges import HotRange, RangeConflict
from hybridproxy.ledger.state import PartRows
from hybridproxy.ledger.trims import as_recorded, has_grown
from hybridproxy.mover.conflicts import describe_conflicts
from hybridproxy.mover.move.late_rows import merge_trimmed
from hybridproxy.mover.mutation import apply_to_parts
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.preflight.readers import losing_history
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim.outcome import TrimOutcome
from hybridproxy.mover.trim.parts import Part, PartRemover
from hybridproxy.mover.trim.read_back import ReadBack, passes
from hybridproxy.mover.trim.readers import wait_for_queries
from hybridproxy.mover.trim.straddling import part_rows
from hybridproxy.sql.quote import among, literal

_RANGES_AT_ONCE = 32
_ATTEMPTS = 4
# Trimming a partition that also holds hot rows rewrites those, so `serve` waits until it pays.
_WORTH_REWRITING = 0.25


@dataclass
class Freeing:
    run: MoverRun
    pair: TierPair
    servers: Sequence[Server]
    outcome: TrimOutcome
    scheduled: bool
    force: bool

    def __post_init__(self) -> None:
        assert self.pair.lake
        self.lake: IcebergTable = self.pair.lake
        self.parts = PartRemover(self.run, self.pair, self.lake, self.servers)

    async def perform(self) -> None:
        run, pair, outcome = self.run, self.pair, self.outcome
        if pair.source.has_patches and not run.dry_run:
            await self._apply_patches()
        found = await review(pair)
        emptied = [each for each in found.conflicts if each.kind == "emptied"]
        only_late = {need.range.id for need in found.needs} - pair.ledger.ranges.keys()
        if not run.definition.late_rows:  # then they are hidden, which must not pass in silence
            only_late = set()
        outcome.kept |= {each.range: each.text for each in await describe_conflicts(pair, emptied)}
        ranges = await (await pair.comparison()).ranges()
        census, wanted = await self._census(ranges), []
        for one in ranges:
            rows, cold, shared = census[one.id]
            record = pair.ledger.ranges.get(one.id)
            if shared:
                outcome.shared.append(one.id)
            elif one.id in only_late:
                outcome.late_rows += one.rows
            elif not self.scheduled or cold >= rows * _WORTH_REWRITING or (record and record.files):
                wanted.append(one)
        if wanted and not (self.force or self.lake.ledger.has_trimmed):
            partitions = [partition for one in wanted for partition in one.partitions]
            outcome.readers = await losing_history(pair, partitions, run.progress)
            if outcome.readers and not run.dry_run:
                return
        if wanted and not run.dry_run:
            settled = pair.definition.changed_at + pair.deployment.config.trim_grace
            await wait_for_queries(pair, settled, run.progress)
        run.progress.step(f"Trimming {pair.source.table}", sum(one.rows for one in wanted))
        for together in passes(wanted, _RANGES_AT_ONCE):
            read_back = ReadBack(pair, together)
            for start in range(0, len(together), _RANGES_AT_ONCE):
                await self._free_group(together[start : start + _RANGES_AT_ONCE], read_back)
        if not run.dry_run:
            await merge_trimmed(run, pair)

    async def _free_group(self, group: Sequence[HotRange], read_back: ReadBack) -> None:
        pending = {one.id for one in group}
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt)
            if not self.run.dry_run:  # a queued mutation would go with the parts, unseen
                await self.pair.row_changes(group).wait(self.run.progress.note)
            if self.pair.source.has_offsets:
                pending -= await self._free_by_offset(pending, read_back, is_retry=attempt > 0)
            if pending:
                pending = await self._free(pending, read_back)
            if not pending:
                break
        self.outcome.kept |= dict.fromkeys(pending, "inserts or merges keep changing its parts.")
        self.run.progress.advance(sum(one.rows for one in group))

    async def _apply_patches(self) -> None:
        """A part cannot be detached while a lightweight update waits to be applied to it."""
        source = self.pair.source
        ranges = await (await self.pair.comparison()).ranges()
        cold = {partition for one in ranges for partition in one.partitions}
        select = (
            "SELECT DISTINCT replaceRegexpOne(partition_id, '^patch-[0-9a-f]+-', '') FROM "
            f"system.parts WHERE {source.local.condition('table')} AND active "
            "AND startsWith(partition_id, 'patch-')"
        )
        patched = {name for server in self.servers for [name] in await server.rows(select)}
        for partition in sorted(patched & cold):
            patches = f"PATCHES IN PARTITION ID {literal(partition)}"
            await apply_to_parts(source, self.servers, patches, self.run.progress)

    async def _free_by_offset(
        self, wanted: set[str], read_back: ReadBack, is_retry: bool
    ) -> set[str]:
        """Free the ranges whose parts hold later rows too. Returns those that it is done with.

        Dropping whole parts costs less, so that comes first where nothing has been inserted.
        """
        pair, outcome, records = self.pair, self.outcome, self.pair.ledger.ranges
        ranges = {
            one.id: one
            for one in await (await pair.comparison()).ranges()
            if one.id in wanted and one.id in records and records[one.id].offsets
            if is_retry or has_grown(one, records[one.id])
        }
        if not ranges:
            return set()
        found = await review(pair, ranges)
        disputed = {conflict.range.id for conflict in found.conflicts}
        undisputed = [one for one in ranges.values() if one.id not in disputed]
        recorded = await decide(pair, as_recorded(pair.ledger, pair.circumstances, undisputed))
        verdict = await read_back.judge(recorded)
        outcome.kept |= await self._note_mismatches(ranges, verdict.lacking)
        verified = [one for one in recorded if one.id not in {*verdict.lacking, *verdict.changed}]
        freed = {one.id for one in verified}
        if verified and not self.run.dry_run:
            async with self._confirming() as confirm:
                freed = await self.parts.delete_up_to_offsets(verified, confirm)
        rows = sum(one.rows for one in verified if one.id in freed)
        self._count(freed, rows, rows * pair.source.stored_row_bytes)
        outcome.late_rows += sum(need.rows for need in found.needs if need.range.id in freed)
        return freed | verdict.lacking.keys()

    @contextlib.asynccontextmanager
    async def _confirming(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """No watermark changes within it. It gives a last check that the rows are still cold."""
        pair = self.pair
        async with pair.deployment.lock(pair.definition.name, "watermarks", wait=600) as lock:

            async def confirm() -> None:
                await self._check_still_cold()
                lock.check()

            await confirm()
            self.run.note_watermarks()
            self.lake.ledger.apply(TrimmingStarted())
            yield confirm

    def _count(self, freed: Collection[str], rows: int, size: int) -> None:
        self.outcome.partitions += sorted(freed)
        self.outcome.rows += rows
        self.outcome.size += size
        self.lake.ledger.apply(DiskFreed(size))

    async def _free(self, wanted: set[str], read_back: ReadBack) -> set[str]:
        """Returns the ranges whose parts changed meanwhile."""
        pair, outcome, where = self.pair, self.outcome, self.pair.cold_predicate
        # No part's name is ever used again, so equal lists mean that these parts were compared.
        before = await self.parts.active()
        ranges = {r.id: r for r in await (await pair.comparison()).ranges() if r.id in wanted}
        census = await self._census(list(ranges.values()))
        mixed = {name for name, (rows, cold, _) in census.items() if cold < rows}
        holding = await part_rows(pair, self.servers, where, mixed, hashed=True)
        reasons = await self._objections(ranges, before, holding, mixed)
        verdict = await read_back.judge([r for r in ranges.values() if r.id not in reasons])
        reasons |= await self._note_mismatches(ranges, verdict.lacking)
        after = await self.parts.active()
        still = await part_rows(pair, self.servers, where, mixed, hashed=False)
        changed = {p.range for p in _names(holding) ^ _names(still)} | {
            name
            for name, one in ranges.items()
            if name not in mixed and _only(before, one.partitions) != _only(after, one.partitions)
        }
        changed |= verdict.changed
        outcome.kept |= {each: why for each, why in reasons.items() if each not in changed}
        freed = verified = ranges.keys() - changed - reasons.keys()
        whole = {name: _only(before, ranges[name].partitions) for name in verified - mixed}
        mutated = [part for part in holding if part.range in verified]
        if verified and not self.run.dry_run:
            async with self._confirming() as confirm:
                freed = await self.parts.detach(whole, confirm) if whole else set()
                freed |= await self.parts.mutate(mutated, confirm) if mutated else set()
        stored = {(server, p.name): p for server, parts in before.items() for p in parts}
        size = sum(p.size for name in freed - mixed for each in whole[name].values() for p in each)
        for part in (part for part in mutated if part.range in freed):
            with contextlib.suppress(KeyError):
                size += stored[part[:2]].size * part.rows // stored[part[:2]].rows
        self._count(freed, sum(ranges[name].rows for name in freed), size)
        return changed | (verified - freed)

    async def _objections(
        self,
        ranges: Mapping[str, HotRange],
        parts: Mapping[str, list[Part]],
        holding: Sequence[PartRows],
        mixed: Collection[str],
    ) -> dict[str, str]:
        pair, source, reasons = self.pair, self.pair.source, {}
        # What is compared with Iceberg comes from one replica of each shard.
        select = (
            f"SELECT toString({source.hot_range_id}) AS _hp_range, "
            f"toString((count(), sum({source.hash}))) "
            + source.merging.stored_rows(
                source.local.sql,
                f"({pair.cold_predicate}) AND {among(source.hot_range_id, ranges)}",
            )
            + " GROUP BY _hp_range"
        )
        for shard in {server.shard for server in self.servers}:
            replicas = [server for server in self.servers if server.shard == shard]
            if len(replicas) < 2:
                continue
            contents: list[Mapping[str, str]] = []
            for server in replicas:
                if not source.replicated:
                    contents.append({row[0]: row[1] for row in await server.rows(select)})
                    continue
                names = {  # equal names mean equal parts
                    name: [p.name for p in holding if (p.server, p.range) == (server.name, name)]
                    if name in mixed
                    else [p.name for p in _only(parts, one.partitions)[server.name]]
                    for name, one in ranges.items()
                }
                contents.append({name: str(listed) for name, listed in names.items()})
            for name in ranges:
                if len({content.get(name) for content in contents}) > 1:
                    reasons[name] = f"the replicas of shard {shard} differ in it."
        found = await review(pair, ranges)
        for conflict in await describe_conflicts(pair, found.conflicts):
            reasons.setdefault(conflict.range, conflict.text)
        for need in found.needs:
            late = f"{need.rows:,} late rows are not in Iceberg; the next move carries them over."
            reasons.setdefault(need.range.id, late)
        return reasons

    async def _note_mismatches(
        self, ranges: Mapping[str, HotRange], causes: Mapping[str, str]
    ) -> dict[str, str]:
        """From now on these ranges are conflicts, which an operator settles."""
        conflicts = []
        for name, cause in causes.items():
            self.pair.ledger.apply(MirrorFoundLacking(name, cause))
            conflicts.append(RangeConflict("changed", ranges[name], cause))
        return {each.range: each.text for each in await describe_conflicts(self.pair, conflicts)}

    async def _census(self, ranges: Sequence[HotRange]) -> dict[str, tuple[int, int, int]]:
        """For each range: the rows that its partitions store, those of them that are cold, and
        those of these that another hybrid table serves."""
        pair, source = self.pair, self.pair.source
        cold, serving = f"ifNull(({pair.cold_predicate}), 0)", ["0"]
        for other in await pair.deployment.read_all():
            for segment in other.segments:
                if segment.table in (source.table, source.local):
                    serving.append(f"ifNull(({other.predicates()[segment.name]}), 0)")
        partitions = among("_partition_id", (p for one in ranges for p in one.partitions))
        found = await pair.clickhouse.rows(
            f"SELECT _partition_id, count(), countIf({cold}), "
            f"countIf({cold} AND ({' OR '.join(serving)})) "
            f"FROM {source.table.sql} WHERE {partitions} GROUP BY _partition_id",
            {**EXACT, "apply_deleted_mask": "0"},
        )
        counts = {partition: counted for partition, *counted in found}
        totals = (
            zip(*(counts.get(p, (0, 0, 0)) for p in one.partitions), strict=True) for one in ranges
        )
        return {
            one.id: (sum(rows), sum(old), sum(shared))
            for one, (rows, old, shared) in zip(ranges, totals, strict=True)
        }

    async def _check_still_cold(self) -> None:
        deployment, definition = self.pair.deployment, self.pair.definition
        # Whoever committed the verified rows may have died before the readers were told.
        await self.run.follow()
        if self.run.definition.changed_at != definition.changed_at:
            raise HybridError(f"{definition.name} was changed during the trim. Trim again.")
        if lagging := await deployment.lagging(definition.name):
            raise HybridError(
                f"{lagging[0]} is down or serves an older definition of {definition.name}, so it "
                "may still read the hot rows. Trim again when it has caught up."
            )


def _names(parts: Sequence[PartRows]) -> set[PartRows]:
    return {part._replace(checksum=0) for part in parts}


def _only(parts: Mapping[str, list[Part]], partitions: Collection[str]) -> dict[str, list[Part]]:
    return {
        server: [p for p in each if p.partition in partitions] for server, each in parts.items()
    }
