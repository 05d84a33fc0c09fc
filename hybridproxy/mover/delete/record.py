"""The record of a deletion: in the ledger before any row goes, and until the last one has."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from hybridproxy.errors import command_line
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import (
    BatchKept,
    DeletionAdvanced,
    DeletionBegun,
    DeletionEnded,
    DeletionLeftToOperator,
)
from hybridproxy.ledger.state import Deletion, LakeEvent
from hybridproxy.model import TableName
from hybridproxy.mover.delete.predicate import Predicate
from hybridproxy.mover.run import MoverRun


@dataclass
class Record:
    """Each change is committed at once. A table without a lake has no ledger to commit it to."""

    lake: IcebergTable | None
    deletion: Deletion

    @classmethod
    def of(cls, run: MoverRun, deletion: Deletion) -> Record:
        """A new one, which `begin` commits."""
        return cls(run.with_lakes[0].lake if run.with_lakes else None, deletion)

    async def begin(self, run: MoverRun, predicate: Predicate | None) -> None:
        if not (lake := self.lake):
            return
        now, file = await run.deployment.clickhouse.clock(), ""
        if predicate:
            # As a batch of this run, the file is swept away unless the commit below happens.
            await in_thread(lake.begin)
            batch = lake.new_batch()
            file = f"{lake.stem(batch)}predicate.parquet"
            row = predicate._asdict()
            await in_thread(side_files.write, lake.table.io, file, row)
            lake.ledger.apply(BatchKept(lake.run, batch))
        self.deletion = self.deletion.model_copy(update={"at": now, "predicate_file": file})
        await self._commit(DeletionBegun(self.deletion))
        await run.follow()  # or the views take the hot rows that go first for a conflict

    async def predicate(self) -> Predicate | None:
        if not self.lake or not self.deletion.predicate_file:
            return None
        row = await in_thread(side_files.read, self.lake.table.io, self.deletion.predicate_file)
        return Predicate(**row) if row else None

    async def reach(self, stage: Literal["lake", "copies"]) -> None:
        await self._commit(DeletionAdvanced(self.deletion, stage))

    async def leave_to_the_operator(self) -> None:
        await self._commit(DeletionLeftToOperator(self.deletion))

    async def delete_predicate(self) -> None:
        if self.lake and self.deletion.predicate_file:
            await in_thread(side_files.delete, self.lake.table.io, self.deletion.predicate_file)

    async def close(self) -> None:
        await self.delete_predicate()
        await self._commit(DeletionEnded(self.deletion))

    async def _commit(self, event: LakeEvent) -> None:
        if self.lake:
            self.lake.ledger.apply(event)
            await in_thread(self.lake.save)


def open_records(run: MoverRun) -> list[Record]:
    """Oldest first."""
    lakes = [pair.lake for pair in run.with_lakes if pair.lake]
    return [Record(lake, deletion) for lake in lakes for deletion in lake.ledger.deletions]


def described(deletion: Deletion) -> str:
    """Never with its predicate, since this is shown on the status page and in logs."""
    what = {"delete": "delete", "erase": "delete --erase", "retention": "retention"}[deletion.kind]
    if not deletion.at:
        return f"An earlier {what}"
    return f"The {what} of {datetime.fromtimestamp(deletion.at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def alarm(name: TableName, deletion: Deletion) -> str:
    if deletion.by_hand:
        return (
            f"{described(deletion)} was cut short, so some segments may still have its rows. "
            "Run the same command again, or keep those rows: "
            f"{command_line('delete', name, '--give-up')}"
        )
    return (
        f"{described(deletion)} is under way, or was cut short. If so, any command that changes "
        f"the table takes it up, such as: {command_line('delete', name, '--finish')}"
    )
