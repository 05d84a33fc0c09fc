"""What the serving side reports, for the metrics, the log and the status page."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.model import ColdSource, TableName


class QueryRecord(NamedTuple):
    started: float  # seconds since the epoch
    seconds: float
    query_id: str
    user: str
    status: int
    kind: str
    text: str = ""  # the start of a statement that names a hybrid table, literals not yet masked
    read: tuple[tuple[TableName, str], ...] = ()
    pruned: tuple[tuple[TableName, str], ...] = ()
    reason: str = ""
    detail: str = ""
    cache: str = "off"
    planning_seconds: float = 0.0
    error: str = ""  # ClickHouse's name for it; a query can fail after its status 200 was sent
    sources: tuple[tuple[TableName, str, ColdSource], ...] = ()  # of the Iceberg segments

    @property
    def failed(self) -> bool:
        return self.status >= 400 or bool(self.error)


@dataclass(frozen=True)
class Load:
    """The proxy as a whole, at this moment."""

    running: int = 0
    queued: int = 0
    cache_bytes: int = 0
    cache_entries: int = 0
    healthy: Mapping[str, bool] = field(default_factory=dict)  # by replica URL
    draining: bool = False  # it has been told to stop, and takes no new connections
