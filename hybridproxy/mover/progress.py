"""What a mover tells of its work, to a terminal or to the proxy that scheduled it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MoverState:
    """The scheduled mover of one table, as this proxy has seen it since it started."""

    step: str = ""  # empty while idle
    rows_done: int = 0
    rows_total: int = 0  # of the step; 0 if it is not counted in rows
    errors: int = 0
    last_error: str = ""  # empty again after a success
    last_success: float | None = None  # seconds since the epoch
    next_run: float | None = None


def counted(text: str, rows: int) -> str:
    """A step as one line."""
    return f"{text}: {rows:,} rows" if rows else text


class Progress:
    """Hears nothing. Subclasses show it."""

    def step(self, text: str, rows: int = 0) -> None:
        """A step begins that will get through this many rows."""

    def advance(self, rows: int) -> None:
        """May be called from any thread."""

    def note(self, text: str) -> None:
        """A result, worth keeping after the step has ended."""
