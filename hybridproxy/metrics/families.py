"""The metrics that are read off the proxy's present state at each scrape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hybridproxy import __version__
from hybridproxy.model import TableName
from hybridproxy.mover.state import MoverState
from hybridproxy.telemetry import Load

if TYPE_CHECKING:
    from hybridproxy.tables.registry import Registry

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
            family.add_metric([str(part) for part in ([key] if len(labels) == 1 else key)], value)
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
        ("running_queries", "Queries that are running.", load.running),
        ("queued_queries", "Queries that wait for a slot.", load.queued),
        ("cache_size_bytes", "Memory that remembered cold results take.", load.cache_bytes),
        ("cache_entries", "Remembered cold results.", load.cache_entries),
    ]:
        yield gauge(name, text, [], {(): value})


def of_tables(registry: Registry) -> Iterator[Metric]:
    tables = registry.status
    for name, text, samples in [
        ("table_error", "Whether the table's definition in the file cannot be published.",
         {n: bool(t.error) for n, t in tables.items()}),
        ("holds", "Edits that are held because they are not safe yet.",
         {n: len(t.holds) for n, t in tables.items()}),
        ("late_rows", "Hot rows below the watermark that the next move will carry over.",
         {n: t.late_rows for n, t in tables.items()}),
        ("last_move_timestamp_seconds", "When the last move ended, whoever ran it.",
         {n: t.last_move.at if t.last_move else None for n, t in tables.items()}),
    ]:  # fmt: skip
        yield gauge(name, text, ["table"], samples)

    segments = {(n, s.name): s for n, table in tables.items() for s in table.segments}
    for name, text, samples in [
        ("segment_up", "Whether the segment can be read.",
         {key: not s.missing for key, s in segments.items()}),
        ("segment_stored_rows", "Rows stored, overlap included.",
         {key: s.rows for key, s in segments.items()}),
        ("segment_served_rows", "Rows that the segment answers for.",
         {key: s.served_rows for key, s in segments.items()}),
        ("segment_stored_bytes", "Bytes stored.",
         {key: s.bytes for key, s in segments.items()}),
    ]:  # fmt: skip
        yield gauge(name, text, ["table", "segment"], samples)

    marks = {(n, mark.name): mark for n, table in tables.items() for mark in table.watermarks}
    for name, text, samples in [
        ("watermark_published", "The value that queries use: epoch seconds, or the integer.",
         {key: mark.published_number for key, mark in marks.items()}),
        ("watermark_wished", "The value in the file: epoch seconds, or the integer.",
         {key: mark.wished_number for key, mark in marks.items()}),
    ]:  # fmt: skip
        yield gauge(name, text, ["table", "watermark"], samples)
    yield gauge(
        "watermark_info",
        "Both values as text, which is all that a string watermark has.",
        ["table", "watermark", "published", "wished"],
        {(*key, mark.published or "", mark.wished or ""): 1 for key, mark in marks.items()},
    )


def of_movers(movers: Mapping[TableName, MoverState]) -> Iterator[Metric]:
    errors = {name: state.errors for name, state in movers.items()}
    yield counter("mover_errors", "Scheduled moves and trims that failed.", ["table"], errors)
    for name, text, samples in [
        ("mover_running", "Whether this proxy is moving or trimming.",
         {n: bool(s.step) for n, s in movers.items()}),
        ("mover_failing", "Whether the last scheduled run failed.",
         {n: bool(s.last_error) for n, s in movers.items()}),
        ("mover_done_rows", "Rows that the present step has been through.",
         {n: s.rows_done for n, s in movers.items()}),
        ("mover_planned_rows", "Rows that the present step has in all.",
         {n: s.rows_total for n, s in movers.items()}),
        ("mover_last_success_timestamp_seconds", "When a scheduled run last ended well.",
         {n: s.last_success for n, s in movers.items()}),
    ]:  # fmt: skip
        yield gauge(name, text, ["table"], samples)
