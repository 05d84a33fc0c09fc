"""What movers must remember, kept in a property of the Iceberg table and committed with its data.

Rows have no identity, so "is this hot row in Iceberg already?" is answered by counting equal rows
on both sides. That is right only for cold rows that the hot table still mirrors: a late row may
equal one that was trimmed. Every cold row counts as mirrored until the ledger says otherwise.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel, ValidationError

from hybridproxy.errors import HybridError

PROPERTY = "hybridproxy.ledger"


class Trimmed(BaseModel):
    """The cold rows of one hot partition that the hot table no longer holds."""

    where: str  # the Iceberg segment's predicate at the time
    at: float
    but: list[str] = []  # names of the files exported since, which are mirrored


class Trim(BaseModel):
    """A trim under way. Whoever finds it undoes it, or finishes it if it is `final`."""

    parts: list[str]
    sessions: list[str] = []  # in which statements about them may still arrive
    final: bool = False


class SourceLedger(BaseModel):
    partition_key: str
    trimmed: dict[str, Trimmed] = {}  # by partition id
    mirrored: list[str] | None = None  # partitions with mirrored rows; None until surveyed
    trim: Trim | None = None

    def note_export(self, partition: str, files: list[str]) -> None:
        if trimmed := self.trimmed.get(partition):
            trimmed.but += files
        if self.mirrored is not None and partition not in self.mirrored:
            self.mirrored.append(partition)

    def note_trim(self, partitions: Collection[str], where: str, at: float) -> None:
        self.trimmed |= {partition: Trimmed(where=where, at=at) for partition in partitions}
        if self.mirrored is not None:
            self.mirrored = [each for each in self.mirrored if each not in partitions]


class LastMove(BaseModel):
    at: float
    watermark: str
    value: str
    rows: int


class Ledger(BaseModel):
    version: Literal[1] = 1
    # The name of a tag. Each commit demands it and replaces it, so a stale ledger commits nothing.
    token: str = ""
    # Runs that may have left files behind, each with the batches that it did commit.
    runs: dict[str, list[int]] = {}
    sources: dict[str, SourceLedger] = {}  # by hot table
    last_move: LastMove | None = None

    @classmethod
    def of(cls, properties: Mapping[str, str], table: str) -> Ledger:
        try:
            return cls.model_validate_json(properties.get(PROPERTY, "{}"))
        except ValidationError as error:
            raise HybridError(
                f"Iceberg table {table}: this version cannot read the property {PROPERTY}. "
                "Use the hybridproxy that wrote it, or restore it from an earlier metadata file."
            ) from error

    def substitute(self, old_file: str, new_files: list[str]) -> None:
        """The rows of a rewritten file stay as mirrored as they were."""
        for source in self.sources.values():
            for trimmed in source.trimmed.values():
                if old_file in trimmed.but:
                    trimmed.but = [name for name in trimmed.but if name != old_file] + new_files
