"""Export the rows that a watermark will pass, publish it, and carry late rows over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.servers import servers_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg import schema
from hybridproxy.iceberg.catalog import open_catalog
from hybridproxy.iceberg.ledger import LastMove
from hybridproxy.iceberg.table import IcebergTable, SupersededError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import TableName
from hybridproxy.mover.comparison import KEYS_AT_ONCE
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.move.assess import Need, assess
from hybridproxy.mover.move.transfer import Transfer
from hybridproxy.mover.pair import TierPair, pairs_of
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.trim.parts import PartRemover
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.validate.check import preview
from hybridproxy.tables.validate.coverage import can_match
from hybridproxy.tables.validate.verify import HeldError, handovers

_ROUNDS = 3


@dataclass
class MoveOutcome:
    former: str
    value: str
    rows: int = 0
    late_rows: int = 0
    partitions: list[str] = field(default_factory=list)  # that were exported from
    refused: dict[str, str] = field(default_factory=dict)  # partition -> why its late rows stay

    def summary(self, name: TableName, watermark: str) -> str:
        moved = self.value != self.former
        where = f"moved from {self.former} to" if moved else "stays at"
        late = f", and {self.late_rows:,} late rows carried over" if self.late_rows else ""
        return f"{name}: {watermark} {where} {self.value}. {self.rows:,} rows exported{late}."

    def forecast(self, name: TableName, watermark: str) -> str:
        return (
            f"{name}: moving {watermark} from {self.former} to {self.value} would export "
            f"{self.rows:,} rows and {self.late_rows:,} late rows from {len(self.partitions):,} "
            "partitions. Nothing was changed."
        )

    @property
    def complaint(self) -> str:
        return "\n".join(
            f"The late rows of partition {partition} stay in the hot table: {reason}."
            for partition, reason in self.refused.items()
        )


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
    async with mover_lock(deployment, name, progress, dry_run=dry_run, wait=wait) as check_lock:
        old = await (preview(deployment, name) if dry_run else Publisher(deployment).ensure(name))
        new = old.moved(watermark, choose(old))
        pairs = await pairs_of(deployment, old)
        for pair in pairs:
            if pair.cold.missing:
                raise HybridError(f"Segment {pair.cold.name} of {name}: {pair.cold.missing}")
            schema.check(pair.source, pair.lake.table if pair.lake else None)
        outcome = MoveOutcome(old.watermarks[watermark].value, new.watermarks[watermark].value)
        run = _Move(deployment, pairs, watermark, progress, check_lock, outcome, dry_run)
        await run.perform(old, new)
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
class _Move:
    deployment: Deployment
    pairs: Sequence[TierPair]
    watermark: str
    progress: Progress
    check_lock: Callable[[], None]
    outcome: MoveOutcome
    dry_run: bool

    async def perform(self, old: Definition, new: Definition) -> None:
        if not self.dry_run:
            await self._recover()
        if new.predicates() != old.predicates():
            await self._advance(old, new)
        await self._carry_late_rows()
        if not self.dry_run:
            await self._finish()

    async def _recover(self) -> None:
        for pair in self.pairs:
            if pair.lake:
                if pair.ledger.trim:
                    self.progress.step("Settling a trim that was cut short")
                    upstream = self.deployment.config.upstream
                    async with servers_of(
                        pair.source.topology, pair.clickhouse, upstream
                    ) as servers:
                        await PartRemover(pair, pair.lake, servers).settle()
                await pair.note_vanished(pair.lake)

    async def _advance(self, old: Definition, new: Definition) -> None:
        pairs = {(pair.hot.name, pair.cold.name): pair for pair in self.pairs}
        ours, all_ours = [], True
        for handover in handovers(old, new):
            if pair := pairs.get((handover.loser.name, handover.gainer.name)):
                ours.append((pair, handover.rows))
            elif await can_match(self.deployment.clickhouse, new, handover.rows):
                all_ours = False
        for attempt in range(_ROUNDS + 1):
            exported = sum([await self._reconcile(*each, served_cold=False) for each in ours])
            self.outcome.rows += exported
            if self.dry_run:
                return
            # If rows keep arriving, those that come after a verified export count as late.
            outrun = attempt == _ROUNDS and exported and all_ours
            try:
                await self._publish(old, verify=not outrun)
                return
            except HeldError:
                if attempt == _ROUNDS or not ours or (attempt and not exported):
                    raise

    async def _publish(self, old: Definition, *, verify: bool) -> None:
        self.progress.step("Verifying and publishing")
        self.check_lock()
        published = await Publisher(self.deployment).set_watermark(
            old.name, self.watermark, self.outcome.value, expect=old, verify=verify
        )
        for pair in self.pairs:
            pair.definition = published

    async def _carry_late_rows(self) -> None:
        for pair in self.pairs:
            for _ in range(100):
                carried = await self._reconcile(pair, pair.cold_predicate, served_cold=True)
                self.outcome.late_rows += carried
                # New versions of old rows go over a limited number at a time.
                if self.dry_run or pair.source.merges != "Replacing" or carried < KEYS_AT_ONCE:
                    break

    async def _reconcile(self, pair: TierPair, rows: str, *, served_cold: bool) -> int:
        """Give Iceberg what it needs of a range, and return the number of rows."""
        self.progress.step("Looking for late rows" if served_cold else "Comparing with Iceberg")
        # What has just been verified by checksum can only have gained rows since.
        verified: Collection[str] = self.outcome.partitions if served_cold else ()
        async with pair.comparison(rows, served_cold=served_cold) as comparison:
            partitions = await comparison.partitions()
            needs = await assess(comparison, partitions, served_cold=served_cold, by_count=verified)
        self.outcome.refused |= {need.partition.id: need.reason for need in needs if need.reason}
        if not (needs := [need for need in needs if not need.reason]):
            return 0
        self.outcome.partitions = sorted({*self.outcome.partitions, *_ids(needs)})
        total = sum(need.rows for need in needs)
        if self.dry_run:
            return total
        lake = await self._prepare(pair)
        what = "Carrying late rows over" if served_cold else "Exporting"
        self.progress.step(f"{what} to {lake.name}", total)
        shape = schema.Layout.of(pair.source, lake.table)
        transfer = Transfer(pair, lake, shape, rows, served_cold, self.progress, self.check_lock)
        await transfer.meet(needs)
        return transfer.rows

    async def _prepare(self, pair: TierPair) -> IcebergTable:
        reference, source = pair.cold.iceberg, pair.source
        assert reference
        table = pair.lake.table if pair.lake else None
        binary = await schema.binary_columns(pair.clickhouse, source, table)
        if pair.lake:
            await in_thread(schema.evolve, pair.lake.table, source, binary)
            return pair.lake
        catalog = await in_thread(open_catalog, self.deployment.config, reference.catalog)
        lake = IcebergTable(
            await in_thread(schema.create, catalog, reference.table, source, binary)
        )
        if lake.table.current_snapshot():
            raise SupersededError(f"Another writer has just created {lake.name}. Move again.")
        self.progress.note(f"Created the Iceberg table {lake.name} at {lake.table.location()}")
        for each in self.pairs:
            if each.cold.iceberg == reference:
                each.lake = lake
                each.ledger.mirrored = []
        return lake

    async def _finish(self) -> None:
        outcome = self.outcome
        rows = outcome.rows + outcome.late_rows
        moved = rows or outcome.value != outcome.former
        for lake, pair in {pair.lake: pair for pair in self.pairs if pair.lake}.items():
            if moved:
                lake.ledger.last_move = LastMove(
                    at=await pair.clickhouse.clock(),
                    watermark=self.watermark,
                    value=outcome.value,
                    rows=rows,
                )
            if moved or lake.ledger.runs:
                await in_thread(lake.begin)
                await in_thread(lake.end)
        if self.pairs:
            await Publisher(self.deployment).follow(self.pairs[0].definition.name)


def _ids(needs: Sequence[Need]) -> list[str]:
    return [need.partition.id for need in needs]
