"""What movers learn of the hot table as a whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hybridproxy.ledger.events.base import (
    Event,
)
from hybridproxy.ledger.state import SourceLedger

_MAX_UUIDS = 64


@dataclass(frozen=True)
class PartitionKeyRespelled(Event):
    partition_key: str
    by_partition: bool

    def _change(self, ledger: SourceLedger) -> None:
        ledger.partition_key, ledger.by_partition = self.partition_key, self.by_partition


@dataclass(frozen=True)
class TablesSeen(Event):
    uuids: Collection[str]

    def _change(self, ledger: SourceLedger) -> None:
        # Each replica has a table of its own, so only the loss of all that were known tells.
        if ledger.uuids and not set(ledger.uuids) & set(self.uuids):
            ledger.recreated, ledger.uuids = True, []
            for record in ledger.ranges.values():
                record.stamp, record.blocks, record.offsets = "", {}, {}
        ledger.uuids = sorted({*ledger.uuids, *self.uuids})[-_MAX_UUIDS:]


@dataclass(frozen=True)
class MergeSettingsNoted(Event):
    """By server, what a trim that holds merges back must put back. Empty once it has."""

    settings: Mapping[str, Mapping[str, int]]

    def _change(self, ledger: SourceLedger) -> None:
        ledger.held_merges = {server: dict(each) for server, each in self.settings.items()}


@dataclass(frozen=True)
class PartLifetimesNoted(Event):
    """By server, what an erasure must put back. Empty once it has."""

    seconds: Mapping[str, int | None]

    def _change(self, ledger: SourceLedger) -> None:
        ledger.old_parts_lifetime = dict(self.seconds)
