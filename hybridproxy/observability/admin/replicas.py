"""How each ClickHouse server stands, for the page."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hybridproxy.observability.telemetry import Load

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry


class ReplicaLine(NamedTuple):
    url: str
    tone: str
    state: str  # whether it gets queries
    views: str


def replicas(registry: Registry, load: Load) -> list[ReplicaLine]:
    lines = []
    for url, is_healthy in load.healthy.items():
        if not is_healthy:
            lines.append(ReplicaLine(url, "bad", "down", "unknown"))
        elif registry.serves(url):
            lines.append(ReplicaLine(url, "good", "up", "current"))
        else:
            lines.append(ReplicaLine(url, "warn", "up", "behind"))
    return lines
