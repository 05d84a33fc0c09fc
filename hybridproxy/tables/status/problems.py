"""What is wrong with a table. The page and `status` both take it from here."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hybridproxy.tables.errors import ready_to_paste, split_commands
from hybridproxy.tables.status.conflicts import by_cause
from hybridproxy.tables.status.model import TableStatus
from hybridproxy.tables.status.statements import summary

Tone = Literal["bad", "warn"]


class Problem(NamedTuple):
    tone: Tone
    kind: str
    text: str
    command: str = ""  # that tells more, for a text that gives none

    @classmethod
    def of(cls, tone: Tone, kind: str, text: str, path: Path, otherwise: str = "check") -> Problem:
        return cls(
            tone,
            kind,
            ready_to_paste(text, path),
            ready_to_paste(f" hybridproxy {otherwise}", path),
        )

    @property
    def steps(self) -> list[tuple[str, str]]:
        """Pieces of the text, each with a command to copy."""
        steps = split_commands(self.text)
        return (
            steps if any(command for _, command in steps) else steps + split_commands(self.command)
        )


def problems_of(table: TableStatus, path: Path) -> Iterator[Problem]:
    name = table.name
    for conflict in by_cause(table.conflicts):
        yield Problem.of("bad", "Conflict", f"{name}: {conflict.text}", path)
    # A conflict of the whole table is the cause of its other faults.
    if all(conflict.range for conflict in table.conflicts):
        if table.error:
            yield Problem.of("bad", "Table", table.error, path)
        for segment in (segment for segment in table.segments if segment.missing):
            text = f"{name}: segment {segment.name} cannot be read: {segment.missing}"
            yield Problem.of("bad", "Segment", text, path)
    for alarm in table.alarms:
        yield Problem.of("bad", "Alarm", f"{name}: {alarm}", path)
    for statement in table.statements:
        text, more = f"{name}: {summary(statement)}", shlex.join(["statements", str(name)])
        yield Problem.of("bad" if statement.error else "warn", "Statement", text, path, more)
    for hold in table.holds:
        yield Problem.of("warn", "Held", hold, path)
    if table.waiting:
        yield Problem.of("warn", "Waiting", f"{name}: {table.waiting}", path, "status")
    for mark in (mark for mark in table.watermarks if mark.state == "stale"):
        yield Problem.of("warn", "Old file", f"{name}, {mark.name}: {mark.reason}", path)
    if table.late_rows and not table.late_rows_visible:
        text = (
            f"{name}: {table.late_rows:,} arrived below the watermark. "
            "Queries will see them after the next move."
        )
        moves = (["move", str(name), w.name, w.published] for w in table.watermarks if w.published)
        words = next(moves, ["status"])
        yield Problem.of("warn", "Late rows", text, path, shlex.join(words))
