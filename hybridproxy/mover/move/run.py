"""Export the rows that a watermark will pass, publish it, and carry late rows over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rich.filesize import decimal

from hybridproxy.clickhouse.row_changes import Baseline, RowChanges
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.ledger.assess import Findings
from hybridproxy.ledger.lake_events import MoveFinished
from hybridproxy.ledger.ranges import HotRange, Need
from hybridproxy.ledger.state import LastMove
from hybridproxy.model import Checksum, TableName
from hybridproxy.mover.conflicts import complaint, describe_conflicts
from hybridproxy.mover.damage import naming_damage
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.maintain import local
from hybridproxy.mover.move.ahead import as_moved, check_export_ahead, publish_kept_from
from hybridproxy.mover.move.back import bring_back, rows_to_bring_back
from hybridproxy.mover.move.confirm import end_confirmation, record_confirmation, undo
from hybridproxy.mover.move.export import export_before_move, needs_before_move
from hybridproxy.mover.move.late_rows import carry_late_rows
from hybridproxy.mover.numbering import lacks_numbers, number_blocks
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Plan, Step
from hybridproxy.mover.preflight.readers import losing_history
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.preflight.ttl import check_ttls
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.records import catch_up, review
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.mover.settling import settle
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
    kept_locally: list[str] = field(default_factory=list)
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
        lines += filter(None, self.kept_locally)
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
    only_exports: bool = False,
) -> MoveOutcome:
    """`choose` gives the value, once it is this mover's turn. With `only_exports`, the hot table
    goes on serving the rows."""
    async with mover_run(
        deployment, name, progress, dry_run=dry_run, wait=wait, publishes=True
    ) as run:
        old = run.definition
        new = as_moved(old, watermark, choose(old), only_exports)
        if any(handover.gainer.iceberg for handover in handovers(old, new)):
            await check_access(deployment, new)
        for pair in run.pairs:
            await check_pair(pair, new.predicates()[pair.cold.name])
            if new.exports_ahead:
                check_export_ahead(pair)
                await check_pair(pair, new.as_served.predicates()[pair.cold.name])
            await check_ttls(pair, new.predicates()[pair.cold.name])
        async with naming_damage(*run.pairs):
            await recover(run)
            return await run.carry_out(await _Move(run, watermark, old, new).plan(only_exports))


async def force(
    deployment: Deployment, name: TableName, watermark: str, value: str, progress: Progress
) -> MoveOutcome:
    """Rows that a forced watermark passes are late rows, so the next move exports them."""
    async with mover_lock(deployment, name, progress):
        old = await Publisher(deployment).ensure(name)
        new = await Publisher(deployment).set_watermark(name, watermark, value, verify=False)
    return MoveOutcome(old.watermarks[watermark].value, new.watermarks[watermark].value)


class _Crossing(NamedTuple):
    """The rows that the watermark passes, between one hot table and its lake."""

    pair: TierPair
    rows: str  # a predicate
    ranges: dict[str, int]  # how many of them the side that serves them has, by range


class _Move:
    def __init__(self, run: MoverRun, watermark: str, old: Definition, new: Definition) -> None:
        self.run, self.watermark, self.old, self.new = run, watermark, old, new
        self.value = new.watermarks[watermark].value
        former, served = (each.as_served.watermarks[watermark].value for each in (old, new))
        self.outcome = MoveOutcome(former, served)
        self.forward: list[_Crossing] = []
        self.backward: list[_Crossing] = []
        # An export verifies only the rows that it adds to these.
        self.had_records = {name for pair in run.pairs for name in pair.ledger.ranges}

    async def plan(self, only_exports: bool) -> Plan[MoveOutcome]:
        run, steps = self.run, []
        keeping = []
        if self.new.kept_from != self.old.kept_from:
            text = f"Having queries go by {self.watermark} = {self.outcome.value}"
            keeping.append(Step(text, partial(publish_kept_from, run, self.new.kept_from)))
        if only_exports:  # before the watermark passes the rows, and otherwise after
            steps, keeping = keeping, []
        for pair in filter(lacks_numbers, run.pairs):
            text = f"Setting {SETTING} on {pair.source.local}"
            steps.append(Step(text, partial(number_blocks, pair, run.progress)))
        if self.new.predicates() != self.old.predicates():
            await self._observe_crossings()
            for crossing in self.backward:
                text = f"Bringing {len(crossing.ranges):,} partitions back to "
                text += str(crossing.pair.source.table)
                steps.append(Step(text, partial(self._retreat, crossing)))
            steps.append(Step(self._advance_text(), self._advance))
        for pair in run.pairs:
            text = f"Carrying over any late rows of {pair.source.table}"
            steps.append(Step(text, partial(self._carry_late_rows, pair, only_exports)))
        steps += keeping
        steps.append(Step("Recording the move", self._record))
        return Plan(steps, self.outcome, self._forecast)

    async def _observe_crossings(self) -> None:
        pairs = {(pair.hot.name, pair.cold.name): pair for pair in self.run.pairs}
        for handover in handovers(self.old, self.new):
            rows, loser, gainer = handover.rows, handover.loser.name, handover.gainer.name
            if not await can_match(self.run.deployment.clickhouse, self.new, rows):
                continue
            if pair := pairs.get((loser, gainer)):
                ranges = await (await pair.comparison(rows)).ranges()
                self.forward.append(_Crossing(pair, rows, {one.id: one.rows for one in ranges}))
            elif (pair := pairs.get((gainer, loser))) and pair.lake:
                stored = await (await pair.comparison(rows)).cold_checksums(checksum=False)
                counts = {name: each.rows for name, each in stored.items()}
                self.backward.append(_Crossing(pair, rows, counts))

    def _advance_text(self) -> str:
        publishing = f"{self.watermark} = {self.value}"
        exports = [
            f"{sum(ranges.values()):,} rows of {len(ranges):,} partitions to {pair.cold.label}"
            for pair, _, ranges in self.forward
            if ranges
        ]
        if not exports:
            return f"Publishing {publishing}"
        return f"Handing over {' and '.join(exports)}, and publishing {publishing}"

    async def _carry_late_rows(self, pair: TierPair, only_exports: bool) -> None:
        if pair.lake and pair.lake.ledger.fields:
            await self.run.transfer(pair)  # other engines see a change of columns now
        verified = self.outcome.partitions - self.had_records
        counted = pair.ranges_ahead if only_exports else ()
        rows, found = await carry_late_rows(self.run, pair, verified, counted)
        await self._count_late_rows(pair, rows, found)

    async def _count_late_rows(self, pair: TierPair, rows: int, found: Findings) -> None:
        self.outcome.late_rows += rows
        self.outcome.partitions |= {need.range.id for need in found.needs}
        self.outcome.conflicts += await describe_conflicts(pair, found.conflicts)

    def _count_exported(self, needs: Sequence[Need]) -> None:
        self.outcome.rows += sum(need.rows for need in needs)
        self.outcome.partitions |= {need.range.id for need in needs}

    async def _record(self) -> None:
        outcome = self.outcome
        rows = outcome.rows + outcome.late_rows
        if not rows and outcome.value == outcome.former:
            return
        now = await self.run.deployment.clickhouse.clock()
        last = LastMove(
            at=now,
            watermark=self.watermark,
            value=outcome.value,
            rows=rows,
            restored_rows=outcome.restored_rows,
        )
        for pair in self.run.with_lakes:
            assert pair.lake
            pair.lake.ledger.apply(MoveFinished(last))

    async def _advance(self) -> None:
        """Export and publish. What crosses the verification is exported in another round."""
        run = self.run
        for attempt in range(1, _ROUNDS + 1):
            exported, needed, watched, before_export = {}, False, [], []
            for pair, rows, _ in self.forward:
                changes = pair.row_changes(await (await pair.comparison(rows)).ranges())
                before_export.append(await changes.settled(run.progress.step))
                watched.append(changes)
                needs, exported[pair.hot.name] = await export_before_move(run, pair, rows)
                self._count_exported(needs)
                needed |= bool(needs)
            try:
                await self._publish(self.old, exported, watched, before_export)
                return
            except MutationHeldError as error:
                if attempt == _ROUNDS:
                    raise HybridError(
                        f"{error}\nMutations keep reaching the partitions below {self.value}. "
                        "Move when they have stopped. What was exported is kept."
                    ) from None
            except HeldError as error:
                if not self.forward or (attempt > 1 and not needed):
                    raise
                if attempt == _ROUNDS:
                    raise HybridError(
                        f"{error}\nRows keep arriving below {self.value}. Choose an earlier "
                        "value, or move when they have stopped. What was exported is kept."
                    ) from None

    async def _retreat(self, crossing: _Crossing) -> None:
        run, (pair, rows, touched) = self.run, crossing
        for conflict in (await review(pair)).conflicts:
            # Somebody has put the rows back by hand, to this very end.
            comparison = await pair.comparison()
            if conflict.kind == "restored" and conflict.range.id in touched:
                hot = await comparison.total(comparison.hot([conflict.range]), checksum=False)
                if await comparison.shared_rows(conflict.range) == hot.rows:
                    await settle(run, pair, conflict, "both")
        carried, found = await carry_late_rows(run, pair)
        self.outcome.late_rows += carried
        await _refuse_conflicts(crossing, found)
        cold_then = self.new.predicates()[pair.cold.name]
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

        async def refuse_if_crossed() -> None:
            for changes, baseline in zip(watched, baselines, strict=True):
                if await changes.crossed(baseline, run.progress.step):
                    raise MutationHeldError(old.name, "a mutation has crossed the verification.")

        run.progress.step("Verifying and publishing")
        run.check_lock()
        pairs, value = [crossing.pair for crossing in self.forward], self.value
        for pair, changes, baseline in zip(pairs, watched, baselines, strict=True):
            await record_confirmation(pair, changes, baseline, self.watermark, value)
        new = await publisher.set_watermark(
            old.name,
            self.watermark,
            value,
            expect=old,
            only_inserts=only_inserts,
            last_check=refuse_if_crossed,
        )
        try:
            await refuse_if_crossed()
        except HybridError:
            former = old.watermarks[self.watermark].value
            run.published(await undo(run.deployment, new, self.watermark, former))
            raise
        for pair in pairs:
            end_confirmation(pair)
        run.published(new)
        for pair in run.pairs:
            await catch_up(pair, exported.get(pair.hot.name, {}))
        run.note_watermarks()

    async def _forecast(self) -> None:
        pairs, outcome = self.run.pairs, self.outcome
        outcome.unnumbered = [pair.source.local for pair in filter(lacks_numbers, pairs)]
        for crossing in self.backward:
            await _refuse_conflicts(crossing, await review(crossing.pair))
            outcome.restored_rows += await rows_to_bring_back(crossing.pair, crossing.rows)
        for pair, rows, _ in self.forward:
            needs, _shared = await needs_before_move(pair, rows)
            self._count_exported(needs)
            if needs:
                await self._estimate(pair, rows, [need.range for need in needs])
        for pair in pairs:
            found = await review(pair)
            await self._count_late_rows(pair, sum(need.rows for need in found.needs), found)

    async def _estimate(self, pair: TierPair, rows: str, ranges: list[HotRange]) -> None:
        """What the rows take on each side, and who would miss them in the hot table."""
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
        self.outcome.kept_locally.append(
            await local.forecast(pair, count, count * source.stored_row_bytes)
        )
        self.outcome.lake_bytes += int(
            count * (len(parquet) / min(count or 1, _SAMPLE_ROWS) + unsampled)
        )
        partitions = [partition for each in ranges for partition in each.partitions]
        self.outcome.readers += await losing_history(pair, partitions, self.run.progress)


async def _refuse_conflicts(crossing: _Crossing, found: Findings) -> None:
    if in_the_way := [each for each in found.conflicts if each.range.id in crossing.ranges]:
        raise HybridError(complaint(await describe_conflicts(crossing.pair, in_the_way)))
