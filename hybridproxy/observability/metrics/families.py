"""The metrics that are read off the proxy's present state at each scrape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hybridproxy import __version__
from hybridproxy.model import TableName
from hybridproxy.mover.progress import MoverState
from hybridproxy.observability.telemetry import Load

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

T = TypeVar("T")
# By the label's value, or by a tuple of them. What is not known has no sample, never a zero.
Samples = Mapping[Any, float | None]


def counter(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"hybridproxy_{name}", text, labels=labels), labels, samples)


def gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"hybridproxy_{name}", text, labels=labels), labels, samples)


def _filled(
    family: CounterMetricFamily | GaugeMetricFamily, labels: Sequence[str], samples: Samples
) -> Metric:
    for key, value in samples.items():
        if value is not None:
            label_values = [key] if len(labels) == 1 else key
            family.add_metric([str(each) for each in label_values], value)
    return family


def of_proxy(registry: Registry, load: Load) -> Iterator[Metric]:
    yield gauge("build_info", "The running release.", ["version"], {__version__: 1})
    yield gauge("upstream_up", "Whether the replica is healthy.", ["replica"], load.healthy)
    yield counter(
        "reload_failures",
        "Saves of the file that were refused.",
        [],
        {(): registry.reload_failures},
    )
    for name, text, value in [
        ("ready", "Whether the views are published.", registry.ready),
        ("last_reload_successful", "Whether the saved file is in use.", not registry.reload_error),
        ("unlisted_tables", "Tiered tables that the file does not name.", len(registry.unlisted)),
        ("running_queries", "Queries that are running.", load.running),
        ("queued_queries", "Queries that wait for a slot.", load.queued),
        ("cache_size_bytes", "Memory that remembered cold results take.", load.cache_bytes),
        ("cache_entries", "Remembered cold results.", load.cache_entries),
    ]:
        yield gauge(name, text, [], {(): value})


def _gauges_over(
    items: Mapping[Any, T], *labels: str
) -> Callable[[str, str, Callable[[T], float | None]], Metric]:
    return lambda name, text, read: gauge(
        name, text, labels, {key: read(item) for key, item in items.items()}
    )


def of_tables(registry: Registry) -> Iterator[Metric]:
    tables = registry.status
    table = _gauges_over(tables, "table")
    yield table("table_error", "Whether it cannot be published.", lambda t: bool(t.error))
    yield table("holds", "Edits that are held until they are safe.", lambda t: len(t.holds))
    yield table("late_rows", "Rows that the next move will carry over.", lambda t: t.late_rows)
    yield table(
        "conflicts", "What cannot be explained, until resolved.", lambda t: len(t.conflicts)
    )
    yield table("statements", "Statements on their way to the lake.", lambda t: len(t.statements))
    yield table(
        "failing_statements",
        "Those of them that do not get on.",
        lambda t: sum(bool(each.error) for each in t.statements),
    )
    yield table("alarms", "What `check` would refuse now, such as a TTL.", lambda t: len(t.alarms))
    yield table(
        "lake_lag_seconds",
        "With export_after, the age of the rows that the lake still lacks.",
        lambda t: t.export.lag_seconds if t.export else None,
    )
    yield table(
        "lake_usual_lag_seconds",
        "The most of that which export_after explains.",
        lambda t: t.export.usual_lag_seconds if t.export else None,
    )
    yield table("freed_bytes", "What trims have freed, on all replicas.", lambda t: t.freed_bytes)
    yield table(
        "last_upkeep_timestamp_seconds", "When `maintain` last ran.", lambda t: t.last_upkeep
    )
    yield table(
        "last_move_timestamp_seconds",
        "When the last move ended, whoever ran it.",
        lambda t: t.last_move.at if t.last_move else None,
    )

    segments = {(name, s.name): s for name, t in tables.items() for s in t.segments}
    segment = _gauges_over(segments, "table", "segment")
    yield segment("segment_up", "Whether the segment can be read.", lambda s: not s.missing)
    yield segment("segment_stored_rows", "Rows stored, overlap included.", lambda s: s.rows)
    yield segment("segment_stored_bytes", "Bytes stored, overlap included.", lambda s: s.bytes)
    yield segment("segment_served_rows", "Rows that it answers for.", lambda s: s.served_rows)

    marks = {(name, w.name): w for name, t in tables.items() for w in t.watermarks}
    mark, unit = _gauges_over(marks, "table", "watermark"), "epoch seconds, or the number"
    yield mark("watermark_published", f"The value in use: {unit}.", lambda w: w.published_number)
    yield mark("watermark_wished", f"The value in the file: {unit}.", lambda w: w.wished_number)
    yield gauge(
        "watermark_info",
        "Both values as text, which is all that a string watermark has.",
        ["table", "watermark", "published", "wished"],
        {(*key, w.published or "", w.wished or ""): 1 for key, w in marks.items()},
    )


def of_movers(movers: Mapping[TableName, MoverState]) -> Iterator[Metric]:
    errors = {name: state.errors for name, state in movers.items()}
    yield counter("mover_errors", "Scheduled moves and trims that failed.", ["table"], errors)
    mover = _gauges_over(movers, "table")
    yield mover("mover_running", "Whether it is moving or trimming.", lambda m: bool(m.step))
    yield mover("mover_failing", "Whether its last run failed.", lambda m: bool(m.last_error))
    yield mover("mover_done_rows", "Rows that the present step has done.", lambda m: m.rows_done)
    yield mover("mover_planned_rows", "Rows of the present step in all.", lambda m: m.rows_total)
    yield mover(
        "mover_last_success_timestamp_seconds",
        "When a scheduled run last ended well.",
        lambda m: m.last_success,
    )
