"""A statement's record in the ledger, and the file that holds its text."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import TypeAdapter

from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import BatchKept, StatementAbandoned, StatementRecorded
from hybridproxy.ledger.statements import Statement
from hybridproxy.mover.run import MoverRun
from hybridproxy.statements.work import ColdChange

_CHANGE = TypeAdapter(ColdChange)


@dataclass
class Record:
    """Each change is committed at once."""

    run: MoverRun
    statement: Statement

    @property
    def lake(self) -> IcebergTable:
        assert self.run.pairs[0].lake
        return self.run.pairs[0].lake

    async def begin(self, change: ColdChange, query_id: str = "") -> None:
        """From when this returns, the views and every proxy know of it."""
        lake = self.lake
        # As a batch of this run, the file is swept away unless the commit below happens.
        await in_thread(lake.begin)
        batch = lake.new_batch()
        file = f"{lake.stem(batch)}statement.parquet"
        row = {"change": _CHANGE.dump_json(change).decode(), "query_id": query_id}
        await in_thread(side_files.write, lake.table.io, file, row)
        lake.ledger.apply(BatchKept(lake.run, batch))
        await self.update(file=file)
        await self.run.follow()

    async def read(self) -> tuple[ColdChange, str]:
        """What `begin` was given."""
        row = await in_thread(side_files.read, self.lake.table.io, self.statement.file)
        if not row:
            name = self.run.definition.name
            raise HybridError(
                f"The file {self.statement.file} is gone, so a statement cannot be finished. "
                f"Restore it, or run: {command_line('statements', name, '--give-up')}"
            )
        return _CHANGE.validate_json(row["change"]), row["query_id"]

    def note(self, **changes: object) -> None:
        """For the lake's next commit."""
        self.statement = self.statement.model_copy(update=changes)
        self.lake.ledger.apply(StatementRecorded(self.statement))

    async def update(self, **changes: object) -> None:
        self.note(**changes)
        await in_thread(self.lake.save)

    async def note_failure(self, why: str) -> None:
        """In the ledger as it was last committed, since the run's may tell of a failed commit."""
        await in_thread(self.lake.forget_uncommitted)
        await self.update(error=why)
        await self.run.follow()

    async def abandon(self) -> None:
        self.lake.ledger.apply(StatementAbandoned(self.statement.id))
        await in_thread(self.lake.save)
        await self.delete_file()

    async def delete_file(self) -> None:
        await in_thread(side_files.delete, self.lake.table.io, self.statement.file)


def pending_records(run: MoverRun) -> list[Record]:
    """Oldest first."""
    lake = run.pairs[0].lake if run.pairs else None
    return [Record(run, statement) for statement in lake.ledger.pending] if lake else []
