"""What every event is: a change that only some states of a range allow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from hybridproxy.errors import HybridError
from hybridproxy.ledger.state import RangeState, SourceLedger

ANY_STATE = frozenset(RangeState)
RECORDED = frozenset({RangeState.IN_HANDOVER, RangeState.DISPUTED})
# `status` and dry runs finish no trim and no move back, so their events may find these.
IN_TRANSIT = frozenset({RangeState.BEING_TRIMMED, RangeState.RETURNING})
AT_REST = ANY_STATE - IN_TRANSIT


class ImpossibleEventError(HybridError):
    """An event came for a range in a state that does not allow it."""


class Event(ABC):
    allowed: ClassVar[frozenset[RangeState]] = frozenset()  # the states that it may find a range in

    def concerns(self) -> Collection[str]:
        """The ranges whose states must allow it."""
        return ()

    def happen(self, ledger: SourceLedger) -> None:
        for name in self.concerns():
            if (state := ledger.state_of(name)) not in self.allowed:
                raise ImpossibleEventError(
                    f"Partition {name} is {state.value}, so the ledger cannot record "
                    f"{type(self).__name__}. This is a fault in hybridproxy. Please report it."
                )
        self._change(ledger)

    @abstractmethod
    def _change(self, ledger: SourceLedger) -> None: ...


@dataclass(frozen=True)
class RangeEvent(Event):
    name: str

    def concerns(self) -> Collection[str]:
        return [self.name]
