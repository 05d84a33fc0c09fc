"""What comes back is ClickHouse's, when ClickHouse sends it."""

import http.client
import re
import time
import uuid

import pytest

from hybridproxy.embedded.node import wait_until
from tests.server import wire


@pytest.mark.parametrize("path", ["/", "/ping", "/play", "/replicas_status", "/no/such/page"])
def test_pages_are_clickhouses(tiered, hybrid, path):
    expected, actual = tiered.initiator.request(path=path), hybrid.request(path=path)
    assert (actual.status, actual.body) == (expected.status, expected.body)


def test_cors(tiered, hybrid):
    origin = {"Origin": "http://app.example"}

    def preflight(endpoint):
        with wire.connected(endpoint, wire.head("OPTIONS", origin)) as client:
            answer = wire.reply(client)
        return answer.status, {k: v for k, v in answer.headers.items() if "access-control" in k}

    (status, expected), (actual_status, actual) = preflight(tiered.initiator), preflight(hybrid)
    assert status == actual_status and expected and expected.items() <= actual.items()
    with wire.connected(
        hybrid, wire.head("GET", origin | {"Connection": "close"}, query="SELECT 1")
    ) as c:
        exposed = b",".join(re.findall(rb"Expose-Headers: (\S+)", wire.until_closed(c)))
    assert {b"X-Hybrid-Plan", b"X-ClickHouse-Summary"} <= set(exposed.split(b","))


def test_pipelined_requests_are_answered_in_order(hybrid):
    requests = b"".join(wire.head(query=f"SELECT 'row{n}'") for n in range(100))
    requests += wire.head("HEAD", query="SELECT 'unseen'")
    requests += wire.head("GET", {"Connection": "close"}, query="SELECT 'row100'")
    with wire.connected(hybrid, requests) as client:
        received = wire.until_closed(client)
    assert re.findall(rb"row(\d+)\n", received) == [b"%d" % n for n in range(101)]
    assert received.count(b"HTTP/1.1 200") == 102 and b"unseen" not in received


def test_http_1_0(tiered, hybrid):
    count = b"GET /?query=SELECT+count()+FROM+db.events HTTP/1.0\r\n\r\n"
    with wire.connected(hybrid, count) as client:
        head, _, body = wire.until_closed(client).partition(b"\r\n\r\n")
    assert body == b"%d\n" % tiered.rows and b"chunked" not in head


def test_an_error_after_the_first_bytes_does_not_look_like_success(hybrid):
    query = "SELECT number, throwIf(number = 3000000) FROM numbers(4000000)"
    with pytest.raises(http.client.IncompleteRead) as cut:
        hybrid.request(query, {"max_threads": "1"})
    assert b"FUNCTION_THROW_IF_VALUE_IS_NON_ZERO" in cut.value.partial[-2000:]


def test_progress_arrives_while_the_query_runs(tiered, hybrid):
    params = {"send_progress_in_http_headers": 1, "query_id": "progress"}
    with wire.connected(hybrid, wire.head(query=wire.slow(60), **params)) as client:
        received = b""
        while received.count(b"X-ClickHouse-Progress") < 3:
            received += client.recv(4096)
        assert received.startswith(b"HTTP/1.1 200 OK\r\n") and b"\r\n\r\n" not in received
        assert wire.runs(tiered.initiator, "progress")


def test_a_thousand_progress_headers(hybrid):
    query = "SELECT sum(sleepEachRow(0.001)) FROM numbers(1500) SETTINGS max_block_size = 1"
    params = {"send_progress_in_http_headers": 1, "http_headers_progress_interval_ms": 0}
    with wire.connected(
        hybrid, wire.head("GET", {"Connection": "close"}, query=query, **params)
    ) as c:
        head, _, body = wire.until_closed(c).partition(b"\r\n\r\n")
    assert head.count(b"X-ClickHouse-Progress") > 1000 and head.count(b"HTTP/1.1") == 1
    assert b"\r\nX-Hybrid-Plan: passthrough\r\n" in head and body == b"2\r\n0\n\r\n0\r\n\r\n"


@pytest.mark.slow
def test_a_slow_reader_holds_the_query_back(tiered, hybrid):
    query = "SELECT repeat('x', 1023) FROM numbers(300000) SETTINGS max_block_size = 1000"
    with wire.connected(hybrid, wire.head(query=query, query_id="held-back")) as client:
        wait_until(lambda: wire.runs(tiered.initiator, "held-back"), "the query to start")
        time.sleep(2)
        read = "SELECT read_rows FROM system.processes WHERE query_id = 'held-back'"
        assert int(tiered.initiator.sql(read)) < 100_000
        assert len(wire.reply(client).body) == 300_000 * 1024


@pytest.mark.parametrize("params", [{}, {"query_id": ""}])
def test_a_query_without_an_id_gets_one(hybrid, params):
    answer = hybrid.request("SELECT queryID()", params)
    assert answer.text.strip() == str(uuid.UUID(answer.headers["x-clickhouse-query-id"], version=4))


def test_the_query_log_shows_where_the_caller_is(tiered, hybrid):
    headers = {"X-Forwarded-For": "192.0.2.1", "X-ClickHouse-Query-Id": "far", "User-Agent": "mine"}
    hybrid.request("SELECT 1", {}, headers)
    found = wire.logged(tiered.initiator, "forwarded_for, http_user_agent", "far")
    assert found == "192.0.2.1, 127.0.0.1\tmine\n"
