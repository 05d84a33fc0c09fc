"""Export the rows that a watermark will pass, publish it, and carry late rows over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from rich.filesize import decimal

from hybridproxy.clickhouse.row_changes import Baseline, RowChanges
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.ledger.lake_events import MoveFinished
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import LastMove
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.conflicts import complaint, describe_conflicts
from hybridproxy.mover.damage import naming_damage
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.move.back import bring_back
from hybridproxy.mover.move.export import export_before_move
from hybridproxy.mover.move.late_rows import carry_late_rows
from hybridproxy.mover.numbering import lacks_numbers, number_blocks
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.preflight.readers import losing_history
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.preflight.ttl import check_ttls
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.records import catch_up, review
from hybridproxy.mover.recover import recover
from hybridproxy.mover.resolve import settle
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.fence.preflight import check_access
from hybridproxy.tables.offsets import SETTING
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.status.model import Conflict
from hybridproxy.tables.validate.coverage import can_match
from hybridproxy.tables.validate.verify import HeldError, MutationHeldError, handovers

_ROUNDS = 5
_SAMPLE_ROWS = 200_000


@dataclass
class MoveOutcome:
    former: str
    value: str
    rows: int = 0
    late_rows: int = 0
    restored_rows: int = 0
    partitions: set[str] = field(default_factory=set)  # that were exported from
    conflicts: list[Conflict] = field(default_factory=list)
    # Of a dry run.
    hot_bytes: int = 0
    lake_bytes: int = 0
    readers: list[str] = field(default_factory=list)
    unnumbered: list[TableName] = field(default_factory=list)  # would get our one setting

    def summary(self, name: TableName, watermark: str) -> str:
        moved = self.value != self.former
        where = f"moved from {self.former} to" if moved else "stays at"
        late = f", and {self.late_rows:,} late rows carried over" if self.late_rows else ""
        back = f" {self.restored_rows:,} rows brought back." if self.restored_rows else ""
        return f"{name}: {watermark} {where} {self.value}. {self.rows:,} rows exported{late}.{back}"

    def forecast(self, name: TableName, watermark: str) -> str:
        back = f", and bring {self.restored_rows:,} back" if self.restored_rows else ""
        lines = [
            f"{name}: moving {watermark} from {self.former} to {self.value} would export "
            f"{self.rows:,} rows and {self.late_rows:,} late rows from {len(self.partitions):,} "
            f"partitions{back}. Nothing was changed."
        ]
        if self.rows:
            lines.append(
                f"A trim would then free about {decimal(self.hot_bytes)} on each replica. "
                f"In the lake the rows would take about {decimal(self.lake_bytes)}."
            )
        for table in self.unnumbered:
            lines.append(
                f"It would set {SETTING} = 1 on {table}, to tell late rows from moved ones."
            )
        if self.readers:
            lines += [
                "After that trim, these would lose history:",
                *(f"  {r}" for r in self.readers),
            ]
        return "\n".join(lines)

    @property
    def complaint(self) -> str:
        return complaint(self.conflicts)


async def move(
    deployment: Deployment,
    name: TableName,
    watermark: str,
    choose: Callable[[Definition], str],
    progress: Progress,
    *,
    dry_run: bool = False,
    wait: bool = True,
) -> MoveOutcome:
    """`choose` gives the value, once it is this mover's turn."""
    options = {"dry_run": dry_run, "wait": wait, "publishes": True}
    async with mover_run(deployment, name, progress, **options) as run:
        old = run.definition
        new = old.moved(watermark, choose(old))
        if any(handover.gainer.iceberg for handover in handovers(old, new)):
            await check_access(deployment, new)
        for pair in run.pairs:
            await check_pair(pair, new.predicates()[pair.cold.name])
            await check_ttls(pair, new.predicates()[pair.cold.name])
        outcome = MoveOutcome(old.watermarks[watermark].value, new.watermarks[watermark].value)
        async with naming_damage(*run.pairs):
            await _MoveRun(run, watermark, outcome).perform(old, new)
        return outcome


async def force(
    deployment: Deployment, name: TableName, watermark: str, value: str, progress: Progress
) -> MoveOutcome:
    """Rows that a forced watermark passes are late rows, so the next move exports them."""
    async with mover_lock(deployment, name, progress, dry_run=False, wait=True):
        old = await Publisher(deployment).ensure(name)
        new = await Publisher(deployment).set_watermark(name, watermark, value, verify=False)
    return MoveOutcome(old.watermarks[watermark].value, new.watermarks[watermark].value)


@dataclass
class _MoveRun:
    run: MoverRun
    watermark: str
    outcome: MoveOutcome

    async def perform(self, old: Definition, new: Definition) -> None:
        run, outcome = self.run, self.outcome
        await recover(run)
        # An export verifies only the rows that it adds to these.
        had_records = {name for pair in run.pairs for name in pair.ledger.ranges}
        for pair in run.pairs:
            if not run.dry_run:
                await number_blocks(pair, run.progress)
            elif lacks_numbers(pair):
                outcome.unnumbered.append(pair.source.local)
        if new.predicates() != old.predicates():
            await self._advance(old, new)
        for pair in run.pairs:
            if pair.lake and pair.lake.ledger.fields and not run.dry_run:
                await run.transfer(pair)  # other engines see a change of columns now
            rows, found = await carry_late_rows(run, pair, outcome.partitions - had_records)
            outcome.late_rows += rows
            outcome.partitions |= {need.range.id for need in found.needs}
            outcome.conflicts += await describe_conflicts(pair, found.conflicts)
        rows = outcome.rows + outcome.late_rows
        if rows or outcome.value != outcome.former:
            for pair in run.with_lakes:
                assert pair.lake
                last = LastMove(
                    at=await pair.clickhouse.clock(),
                    watermark=self.watermark,
                    value=outcome.value,
                    rows=rows,
                )
                pair.lake.ledger.apply(MoveFinished(last))
        await run.finish()

    async def _advance(self, old: Definition, new: Definition) -> None:
        run, outcome = self.run, self.outcome
        pairs = {(pair.hot.name, pair.cold.name): pair for pair in run.pairs}
        forward = []
        for handover in handovers(old, new):
            if not await can_match(run.deployment.clickhouse, new, handover.rows):
                continue
            if pair := pairs.get((handover.loser.name, handover.gainer.name)):
                forward.append((pair, handover.rows))
            elif (pair := pairs.get((handover.gainer.name, handover.loser.name))) and pair.lake:
                await self._retreat(pair, handover.rows, new.predicates()[pair.cold.name])
        for attempt in range(1, _ROUNDS + 1):
            exported, needed, watched, before_export = {}, False, [], []
            for pair, rows in forward:
                changes = pair.row_changes(await (await pair.comparison(rows)).ranges())
                if not run.dry_run:
                    before_export.append(await changes.settled(run.progress.step))
                watched.append(changes)
                needs, exported[pair.hot.name] = await export_before_move(run, pair, rows)
                outcome.rows += sum(need.rows for need in needs)
                outcome.partitions |= {need.range.id for need in needs}
                needed |= bool(needs)
                if run.dry_run and needs:
                    await self._forecast(pair, rows, [need.range for need in needs])
            if run.dry_run:
                return
            try:
                await self._publish(old, exported, watched, before_export)
                return
            except MutationHeldError as error:
                if attempt == _ROUNDS:
                    raise HybridError(
                        f"{error}\nMutations keep reaching the partitions below {outcome.value}. "
                        "Move when they have stopped. What was exported is kept."
                    ) from None
            except HeldError as error:
                if not forward or (attempt > 1 and not needed):
                    raise
                if attempt == _ROUNDS:
                    raise HybridError(
                        f"{error}\nRows keep arriving below {outcome.value}. Choose an earlier "
                        "value, or move when they have stopped. What was exported is kept."
                    ) from None

    async def _retreat(self, pair: TierPair, rows: str, cold_then: str) -> None:
        run = self.run
        touched = await (await pair.comparison(rows)).cold_checksums(checksum=False)
        if not run.dry_run:
            for conflict in (await review(pair)).conflicts:
                # Somebody has put the rows back by hand, to this very end.
                comparison = await pair.comparison()
                if conflict.kind == "restored" and conflict.range.id in touched:
                    hot = await comparison.total(comparison.hot([conflict.range]), checksum=False)
                    if await comparison.shared_rows(conflict.range) == hot.rows:
                        await settle(run, pair, conflict, "both")
        carried, found = await carry_late_rows(run, pair)
        if not run.dry_run:
            self.outcome.late_rows += carried
        if in_the_way := [each for each in found.conflicts if each.range.id in touched]:
            raise HybridError(complaint(await describe_conflicts(pair, in_the_way)))
        self.outcome.restored_rows += await bring_back(run, pair, rows, cold_then, touched)

    async def _publish(
        self,
        old: Definition,
        exported: dict[str, dict[str, Checksum]],
        watched: list[RowChanges],
        before_export: list[Baseline],
    ) -> None:
        run, publisher = self.run, Publisher(self.run.deployment)
        baselines = [await changes.settled(run.progress.step) for changes in watched]
        # If nothing but inserts has happened since, rows that the lake lacks are simply late.
        only_inserts = True
        for changes, baseline in zip(watched, before_export, strict=True):
            if await changes.crossed(baseline, run.progress.step):
                only_inserts = False
        run.progress.step("Verifying and publishing")
        run.check_lock()
        new = await publisher.set_watermark(
            old.name, self.watermark, self.outcome.value, expect=old, only_inserts=only_inserts
        )
        try:
            for changes, baseline in zip(watched, baselines, strict=True):
                if await changes.crossed(baseline, run.progress.step):
                    raise MutationHeldError(old.name, "a mutation has crossed the verification.")
        except HybridError:
            # Nothing has been trimmed, so the hot table has these rows as they should be.
            former = self.outcome.former
            back = publisher.set_watermark(
                old.name, self.watermark, former, expect=new, verify=False
            )
            run.published(await back)
            raise
        run.published(new)
        for pair in run.pairs:
            await catch_up(pair, exported.get(pair.hot.name, {}))
        run.note_watermarks()

    async def _forecast(self, pair: TierPair, rows: str, ranges: list[HotRange]) -> None:
        source, count = pair.source, sum(each.rows for each in ranges)
        plain = [
            c for c in source.columns if not parse_type(c.type).is_opaque and "Aggr" not in c.type
        ]
        sample = f"SELECT {', '.join(identifier(c.name) for c in plain)} FROM {source.table.sql}"
        parquet = await pair.clickhouse.execute(
            f"{sample} WHERE {rows} LIMIT {_SAMPLE_ROWS} FORMAT Parquet",
            {**EXACT, "output_format_parquet_compression_method": "zstd", "max_threads": "1"},
        )
        unsampled = (
            source.stored_row_bytes * (len(source.columns) - len(plain)) / len(source.columns)
        )
        self.outcome.hot_bytes += count * source.stored_row_bytes
        self.outcome.lake_bytes += int(
            count * (len(parquet) / min(count or 1, _SAMPLE_ROWS) + unsampled)
        )
        partitions = [partition for each in ranges for partition in each.partitions]
        self.outcome.readers += await losing_history(pair, partitions, self.run.progress)
