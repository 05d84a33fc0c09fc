"""Give the lake back the files that the last statement replaced."""

from __future__ import annotations

from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.storage import in_files
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import StatementRecorded
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Plan, Step
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.mover.run import MoverRun
from hybridproxy.tables.status.statements import described


async def plan_undo(run: MoverRun) -> Plan[str]:
    """The outcome says what was undone. Rows that were hot stay as ClickHouse has made them."""
    pair = run.pairs[0]
    statements = pair.lake.ledger.statements if pair.lake else []
    statement = next((each for each in reversed(statements) if each.snapshots), None)
    if not pair.lake or not statement or not statement.snapshots:
        raise HybridError(f"{run.definition.name}: no recent statement has rewritten cold rows.")
    lake, refusal = pair.lake, f"{described(statement)} cannot be undone"
    if not all(lake.table.snapshot_by_id(each) for each in statement.snapshots):
        raise HybridError(f"{refusal}: its snapshots have expired.")
    if not pair.fields or pair.fields.serial != statement.fields_serial:
        raise HybridError(f"{refusal}: the columns have changed since.")
    before, after = [await in_thread(lake.contents_at, each) for each in statement.snapshots]
    now = await in_thread(lake.contents)
    written = sorted(after.data.keys() - before.data.keys())
    replaced = [file for path, file in before.data.items() if path not in after.data]
    if not now.data.keys() >= set(written) or now.deletes != before.deletes:
        raise HybridError(f"{refusal}: its files have been rewritten since, as upkeep does.")

    async def restore() -> None:
        await in_thread(lake.begin)
        change = await in_thread(lake.stage, replaced, written, now)
        preview = await in_thread(lake.preview, change)
        try:
            paths = [file.file_path for file in replaced]
            await _refuse_hot_copies(
                pair, await pair.comparison("1", metadata=preview), paths, refusal
            )
        finally:
            await in_thread(lake.delete, preview)
        run.check_lock()
        lake.ledger.apply(StatementRecorded(statement.model_copy(update={"snapshots": None})))
        await in_thread(lake.commit, change)

    rows = sum(file.record_count for file in replaced)
    text = f"Putting {len(replaced):,} files of {lake.name} back"
    return Plan([Step(text, restore, rows)], described(statement))


async def _refuse_hot_copies(
    pair: TierPair, restored: Comparison, paths: list[str], refusal: str
) -> None:
    """A hot copy has had the statement too, and would stand against the row that comes back."""
    ledger, name = pair.ledger, pair.definition.name
    ranges = (await restored.cold_checksums(in_files(paths), checksum=False)).keys()
    if shared := ranges & ledger.ranges.keys():
        raise HybridError(
            f"{refusal} while partition {min(shared)} lies on both sides. Run first: "
            f"{command_line('trim', name)}"
        )
    if copied := ranges & ledger.copies.keys():
        raise HybridError(f"{refusal}: the hot table serves rows of partition {min(copied)}.")
