"""Metrics and log lines tell what really happened."""

import contextlib
import http.client
import json
import signal
import time
from datetime import UTC, datetime

import pytest

from hybridproxy.embedded.node import wait_until
from tests.support.demo import edit_watermark


def epoch(day):
    return datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()


def test_queries_are_counted_by_plan_and_segment(watched):
    def count(name, **labels):
        return watched.metric(f"hybridproxy_{name}", **labels)

    assert count("segment_queries_total", table=watched.table, segment="cold") == 0
    by_country = f"SELECT country, count() FROM {watched.table} GROUP BY country"
    outcomes = []

    def hits():
        reply = watched.request(by_country)
        assert reply.status == 200, reply.text
        outcomes.append(reply.headers["x-hybrid-cache"])
        assert [each for each in outcomes if each != "off"] in ([], ["miss"], ["miss", "hit"])
        return outcomes[-1] == "hit"

    # The cache is off until the lake's snapshot is known, which may be after the sizes are.
    wait_until(hits, "a hit")
    runs = len(outcomes)
    watched.sql(f"SELECT count() FROM {watched.table} WHERE event_date >= '2025-12-01'")
    watched.sql(f"SELECT url FROM {watched.table} FORMAT Null")
    watched.sql("SELECT 1")
    assert watched.request("SELECT nothing").status == 404
    wait_until(lambda: count("queries_total") == runs + 4, "all queries")

    assert count("queries_total", plan="pushdown") == runs
    assert count("query_duration_seconds_count", plan="single") == 1
    assert count("query_errors_total") == count("query_errors_total", plan="passthrough") == 1
    assert count("planning_duration_seconds_count") == runs + 2
    assert count("step_downs_total", plan="union") == 1
    assert count("segment_queries_total", segment="hot") == runs + 2
    assert count("segment_queries_total", segment="cold") == runs + 1
    assert [count("segment_pruned_total", segment=s) for s in ("hot", "cold")] == [0, 1]
    assert count("cold_reads_total") == count("cold_reads_total", source="lake") == runs + 1
    assert count("cache_requests_total", outcome="hit") == 1
    assert count("cache_size_bytes") > 0
    assert count("upstream_up") == count("ready") == 1


def test_sizes_holds_and_bad_files_show(tiered, watched):
    def rows(node, table, where="1"):
        return int(node.sql(f"SELECT count() FROM {table} WHERE {where}"))

    assert watched.metric("hybridproxy_segment_stored_rows", segment="hot") == rows(
        tiered.initiator, "db.events_hot"
    )
    assert watched.metric("hybridproxy_segment_served_rows", segment="cold") == rows(
        tiered.oracle, "db.events", "event_date < '2025-07-01'"
    )
    files = (tiered.initiator.folder / "warehouse/lake/events").rglob("*.parquet")
    size = sum(file.stat().st_size for file in files)
    assert watched.metric("hybridproxy_segment_stored_bytes", segment="cold") == size

    edit_watermark(watched, "2025-10-01")
    wait_until(lambda: watched.metric("hybridproxy_holds") == 1, "the hold")
    assert watched.metric("hybridproxy_watermark_published") == epoch("2025-07-01")
    assert watched.metric("hybridproxy_watermark_wished") == epoch("2025-10-01")

    watched.config.write_text("tables: [")
    wait_until(lambda: watched.metric("hybridproxy_reload_failures_total"), "the refusal")
    assert watched.metric("hybridproxy_last_reload_successful") == 0
    assert "not valid YAML" in watched.admin.request().text


@pytest.mark.slow
def test_nothing_here_waits_on_clickhouse(tiered, watched):
    # Frozen, it accepts connections and never answers. Any wait would last until it is thawed.
    tiered.initiator.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: watched.metric("hybridproxy_upstream_up") == 0, "the health check")
        assert watched.metric("hybridproxy_segment_stored_rows", segment="hot") > 0
        assert f"{tiered.initiator.url} does not answer" in watched.admin.request().text
        assert watched.admin.answers("/healthz")
    finally:
        tiered.initiator.process.send_signal(signal.SIGCONT)


def test_one_log_line_for_each_query_and_no_secret(watched):
    def logged():
        lines = [json.loads(line) for line in watched.log.read_text().splitlines()]
        return [line for line in lines if line["event"] == "query"]

    forged = 'mine"\n{"event": "query"}\x1b[2J'
    query = f"SELECT count() FROM {watched.table} WHERE url != 'private-literal'"
    watched.sql(query, user="bi", password="bi", query_id="first")
    watched.request("SELECT 1", {"user": forged, "password": "wrong-password"})
    wait_until(lambda: len(logged()) >= 2, "both lines")

    first, second = logged()
    assert abs(datetime.fromisoformat(first["time"]).timestamp() - time.time()) < 600
    assert first["seconds"] > 0
    assert first["segments"] == [f"{watched.table}/hot", f"{watched.table}/cold"]
    fields = ("query_id", "user", "plan", "status")
    assert [first[field] for field in fields] == ["first", "bi", "pushdown", 200]
    assert (second["user"], second["plan"]) == (forged, "passthrough")
    assert second["status"] >= 400
    everything = watched.log.read_text() + watched.admin.request(path="/metrics").text
    for secret in ("private-literal", "wrong-password", "\x1b"):
        assert secret not in everything


@pytest.mark.parametrize("framing", ["", "EventStream", "JSONEachPacketString"])
def test_an_error_after_the_status_is_counted_and_named(hybrid, framing):
    late = "SELECT throwIf(number = 300000) FROM numbers(400000) SETTINGS max_block_size = 1000"
    params = {"query_id": f"late-{framing}", "http_response_buffer_size": "0", "buffer_size": "0"}
    if framing:
        params |= {"framing_output_format": framing, "enable_http_compression": "1"}
    with contextlib.suppress(http.client.IncompleteRead):  # so ends a body without framing
        assert (
            hybrid.request(late, params, {"Accept-Encoding": "gzip"} if framing else {}).status
            == 200
        )
    wait_until(lambda: f'"late-{framing}"' in hybrid.log.read_text(), "its line")
    [line] = [each for each in hybrid.log.read_text().splitlines() if f'"late-{framing}"' in each]
    assert json.loads(line)["error"] == "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO"
