"""What the proxy has done, for Prometheus, the log and the status page."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter

from hybridproxy.model import TableName
from hybridproxy.telemetry import Load, QueryRecord


class Monitor:
    def __init__(
        self, registry: Any, load: Callable[[], Load], mover: Callable[[], Mapping[TableName, Any]]
    ) -> None:
        self.collectors = CollectorRegistry()
        labels = ["table", "segment"]
        self._read = Counter(
            "hybridproxy_segment_queries", "Read", labels, registry=self.collectors
        )
        self._pruned = Counter(
            "hybridproxy_segment_pruned", "Skipped", labels, registry=self.collectors
        )

    def record(self, query: QueryRecord) -> None:
        for table, segment in query.read:
            self._read.labels(str(table), segment).inc()
        for table, segment in query.pruned:
            self._pruned.labels(str(table), segment).inc()
