"""What an operator should look at now."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hybridproxy.observability.metrics import Monitor
from hybridproxy.tables.status.problems import Problem, problems_of

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

_NAMES_LISTED = 10


def problems(registry: Registry, monitor: Monitor) -> list[Problem]:
    found = list(dict.fromkeys(_find(registry, monitor)))
    if not registry.ready and not any(problem.tone == "bad" for problem in found):
        found.append(Problem("warn", "Starting", "The views are not published yet."))
    return sorted(found, key=lambda problem: problem.tone != "bad")


def _find(registry: Registry, monitor: Monitor) -> Iterator[Problem]:
    for replica, healthy in monitor.load().healthy.items():
        if not healthy:
            yield Problem("bad", "Down", f"ClickHouse at {replica} does not answer.")
    if reload_error := registry.reload_error:
        outcome = "What was published before is still served."
        if registry.file_error:
            outcome = "The last good file is in use."
        yield Problem.of("warn", "Bad file", f"{reload_error}\n{outcome}", registry.path)
    if registry.ready:
        for name, why in registry.undefined.items():
            yield Problem.of("bad", "Table", f"Queries of {name} fail: {why}.", registry.path)
    if unlisted := registry.unlisted:
        names = ", ".join(map(str, unlisted[:_NAMES_LISTED]))
        if len(unlisted) > _NAMES_LISTED:
            names += f" and {len(unlisted) - _NAMES_LISTED:,} more"
        text = (
            f"Tiered, but not named in the file: {names}. Such a table is served whole, but is "
            "not moved or kept up. Put its entry back, or end its tiering with the remove command."
        )
        yield Problem.of("warn", "Not in the file", text, registry.path, "status")
    if keys := registry.needs_restart:
        yield Problem("warn", "Restart", f"The change to {', '.join(keys)} needs a restart.")
    for table in registry.status.values():
        for problem in problems_of(table, registry.path):
            if problem.text not in reload_error:  # a refused edit is both
                yield problem
    for name, mover in monitor.mover().items():
        if mover.last_error and not mover.last_error.startswith("Conflict"):
            text = f"{name}: " + mover.last_error.removeprefix(f"{name}: ")
            yield Problem.of("bad", "Mover", text, registry.path)
