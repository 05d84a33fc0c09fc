"""Counts each finished query, logs it, and keeps it for the status page."""

from __future__ import annotations

import contextlib
import sys
import typing
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import Metric

from hybridproxy.model import ColdSource, PlanKind, TableName
from hybridproxy.observability import logs
from hybridproxy.observability.metrics import families
from hybridproxy.observability.metrics.families import counter
from hybridproxy.observability.metrics.recent import RecentQueries
from hybridproxy.observability.telemetry import Load, QueryRecord

if TYPE_CHECKING:
    from hybridproxy.mover.progress import MoverState
    from hybridproxy.tables.runtime.registry import Registry

PLAN_KINDS: tuple[str, ...] = typing.get_args(PlanKind)
COLD_SOURCES: tuple[str, ...] = typing.get_args(ColdSource)
CACHE_OUTCOMES = ("hit", "partial", "miss")
_QUERY_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_PLANNING_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1)
_LONGEST_NAME = 256  # callers choose their query ids and user names


class Monitor:
    """Reads only what is in memory, so a scrape never waits on ClickHouse."""

    def __init__(
        self,
        registry: Registry,
        load: Callable[[], Load],
        mover: Callable[[], Mapping[TableName, MoverState]],
    ) -> None:
        self._registry, self.load, self.mover = registry, load, mover
        self.recent = RecentQueries()
        self.plans = Counter(dict.fromkeys(PLAN_KINDS, 0))
        self.failures = Counter(dict.fromkeys(PLAN_KINDS, 0))
        self.cache = Counter(dict.fromkeys(CACHE_OUTCOMES, 0))
        self.step_downs: Counter[tuple[str, str]] = Counter()
        self.read: Counter[tuple[TableName, str]] = Counter()
        self.pruned: Counter[tuple[TableName, str]] = Counter()
        self.sources: Counter[tuple[TableName, str]] = Counter()

        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.collectors = CollectorRegistry()
        durations = Histogram(
            "hybridproxy_query_duration_seconds",
            "Time from a query's arrival to the end of its response.",
            ["plan"],
            buckets=_QUERY_BUCKETS,
            registry=self.collectors,
        )
        self._durations = {kind: durations.labels(kind) for kind in PLAN_KINDS}
        self._planning = Histogram(
            "hybridproxy_planning_duration_seconds",
            "Time spent choosing a plan for a query that names a hybrid table.",
            buckets=_PLANNING_BUCKETS,
            registry=self.collectors,
        )
        ProcessCollector(registry=self.collectors)
        self.collectors.register(self)

    def record(self, query: QueryRecord) -> None:
        _log(query)
        self.plans[query.kind] += 1
        if query.failed:
            self.failures[query.kind] += 1
        self._durations[query.kind].observe(query.seconds)
        if query.kind == "passthrough":
            return
        if query.failed:
            for table in {table for table, _ in query.read}:
                self._registry.suspect(table)
        self._planning.observe(query.planning_seconds)
        self.read.update(set(query.read))
        self.pruned.update(set(query.pruned))
        self.sources.update({(table, source) for table, _, source in query.sources})
        if query.reason:
            self.step_downs[query.kind, query.reason] += 1
        if query.cache in CACHE_OUTCOMES:
            self.cache[query.cache] += 1
        self.recent.add(query)

    def collect(self) -> Iterator[Metric]:
        yield counter("queries", "Queries answered.", ["plan"], self.plans)
        yield counter("query_errors", "Queries that ended in an error.", ["plan"], self.failures)
        yield counter(
            "step_downs",
            "Queries that took a slower plan, by the reason.",
            ["plan", "reason"],
            self.step_downs,
        )
        yield counter(
            "cache_requests", "Queries that could use the cold cache.", ["outcome"], self.cache
        )
        # Every published segment has its series from the start, and a removed one loses it.
        listed = self._registry.config.hybrid_tables
        tables = [table for name, table in self._registry.tables.items() if name in listed]
        segments = [(table.name, segment.name) for table in tables for segment in table.segments]
        for name, text, counts in [
            ("segment_queries", "Queries that read the segment.", self.read),
            ("segment_pruned", "Queries that skipped the segment.", self.pruned),
        ]:
            yield counter(name, text, ["table", "segment"], {key: counts[key] for key in segments})
        sources = [(table.name, source) for table in tables for source in COLD_SOURCES]
        yield counter(
            "cold_reads",
            "Planned queries of cold rows, by where those are read.",
            ["table", "source"],
            {key: self.sources[key] for key in sources},
        )
        yield from families.of_proxy(self._registry, self.load())
        yield from families.of_tables(self._registry)
        yield from families.of_movers(self.mover())


def _log(query: QueryRecord) -> None:
    """Log the query without its statement: literals may be secrets, and the query id finds it."""
    fields: dict[str, object] = {
        "query_id": query.query_id[:_LONGEST_NAME],
        "user": query.user[:_LONGEST_NAME],
        "plan": query.kind,
        "segments": [f"{table}/{segment}" for table, segment in query.read],
        "status": query.status,
        "seconds": round(query.seconds, 6),
    }
    if query.error:
        fields["error"] = query.error
    if query.kind != "passthrough":
        fields |= {"reason": query.reason, "cache": query.cache}
    # Past the logging module, which would cost more than all the rest of `record`.
    with contextlib.suppress(OSError):
        sys.stderr.write(logs.line(query.started + query.seconds, "info", "query", fields) + "\n")
