"""A mover's turn at an Iceberg table: the lock that all movers meet at, whatever their servers.

A run's first commit names it in the ledger as the holder, and its last one lets go. Taking the turn
over is that same commit. It replaces the ledger's token, which every commit demands and every
change of a watermark checks, so a holder that was wrongly taken for dead can do no harm.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from hybridproxy.errors import HybridError

PULSE_SECONDS = 3.0


class SupersededError(HybridError):
    """Another mover has committed since this one read the ledger."""


def superseded(table: str) -> SupersededError:
    return SupersededError(
        f"Another mover has taken over {table}, so this one stops. Nothing is lost."
    )


class Pulse:
    """Shows waiting movers that a run is alive. A run that ends quickly never beats."""

    def __init__(self, beat: Callable[[], None], clear: Callable[[], None]) -> None:
        self._beat, self._clear = beat, clear
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Blocks until its traces are cleared."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        has_beaten = False
        # A failing storage is the run's to report. Here it costs at most the turn.
        while not self._stopped.wait(PULSE_SECONDS):
            has_beaten = True
            with contextlib.suppress(Exception):
                self._beat()
        if has_beaten:
            with contextlib.suppress(Exception):
                self._clear()


@dataclass
class Turn:
    servers: list[str]  # on which the mover holds the table's lock in ClickHouse
    # The ledger's when the turn came, and those of the mover's own commits. Empty if unknown.
    tokens: set[str] = field(default_factory=set)
    pulses: list[Pulse] = field(default_factory=list)
    is_over: bool = False

    def check(self, table: str, token: str) -> None:
        """Raises if a ledger with this token comes from another mover."""
        if token and self.tokens and token not in self.tokens:
            raise superseded(table)
        self.tokens.add(token)

    def stop_pulses(self) -> None:
        while self.pulses:
            self.pulses.pop().stop()


# Of the task and not the process, since a proxy also reads and publishes beside its movers.
_turns: ContextVar[Mapping[tuple[str, str], Turn] | None] = ContextVar("turns", default=None)


@contextlib.contextmanager
def holding(catalog: str, table: str, turn: Turn) -> Iterator[None]:
    before = _turns.get() or {}
    _turns.set({**before, (catalog, table.lower()): turn})
    try:
        yield
    finally:
        turn.is_over = True
        _turns.set(before)


def turn_at(catalog: str, table: str) -> Turn | None:
    """The caller's, if it is a mover. Glue gives a table's name back in lower case."""
    turn = (_turns.get() or {}).get((catalog, table.lower()))
    return turn if turn and not turn.is_over else None


def expect_another_ledger(catalog: str, table: str) -> None:
    """The caller itself puts another Iceberg table, or an earlier state, under the name."""
    if turn := turn_at(catalog, table):
        turn.tokens.clear()
