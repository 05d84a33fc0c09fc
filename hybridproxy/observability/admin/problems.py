"""What an operator should look at now."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from hybridproxy.observability.metrics import Monitor

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry


class Problem(NamedTuple):
    tone: Literal["bad", "warn"]
    kind: str
    text: str


def problems(registry: Registry, monitor: Monitor) -> list[Problem]:
    found = list(dict.fromkeys(_find(registry, monitor)))
    if not registry.ready and not any(problem.tone == "bad" for problem in found):
        found.append(Problem("warn", "Starting", "The views are not published yet."))
    return sorted(found, key=lambda problem: problem.tone != "bad")


def _find(registry: Registry, monitor: Monitor) -> Iterator[Problem]:
    for replica, healthy in monitor.load().healthy.items():
        if not healthy:
            yield Problem("bad", "Down", f"ClickHouse at {replica} does not answer.")
    if registry.reload_error:
        yield Problem("warn", "Bad file", f"{registry.reload_error}\nThe last good one is in use.")
    for name, table in registry.status.items():
        if table.error not in registry.reload_error:  # a refused edit is both
            yield Problem("bad", "Table", table.error)
        for segment in table.segments:
            if segment.missing:
                yield Problem("bad", "Segment", f"{name}, {segment.name}: {segment.missing}")
        for hold in table.holds:
            yield Problem("warn", "Held", hold)
        for mark in table.watermarks:
            if mark.state == "stale":
                yield Problem("warn", "Old file", f"{name}, {mark.name}: {mark.reason}")
        if table.late_rows:
            yield Problem(
                "warn",
                "Late rows",
                f"{name}: {table.late_rows:,} arrived below the watermark. "
                "Queries will see them after the next move.",
            )
    for name, mover in monitor.mover().items():
        if mover.last_error:
            yield Problem("bad", "Mover", f"{name}: " + mover.last_error.removeprefix(f"{name}: "))
