"""Past a limit, a quick refusal that names the key. Within it, nothing to notice."""

import contextlib
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridproxy.config.edit import set_value
from hybridproxy.embedded.node import wait_until
from tests.server import wire
from tests.support.proxy import proxy

BI = {"user": "bi", "password": "bi"}
TENANT = {"user": "tenant", "password": "tenant"}


def serve(tiered, folder, workers=1, **limits):
    config = {"upstream": {"url": tiered.initiator.url}, "limits": limits, "workers": workers}
    return proxy(config, folder)


@pytest.fixture(params=[1, 3], ids=["one_worker", "three_workers"])
def crowded(request, tiered, tmp_path, queue_timeout):
    limits = {"max_concurrent_queries": 3, "max_concurrent_queries_per_user": 2}
    limits |= {"max_queued_queries": 1, "queue_timeout": queue_timeout}
    with serve(tiered, tmp_path, request.param, **limits) as started:
        yield started


@pytest.fixture(scope="module")
def strict(tiered, tmp_path_factory):
    limits = {"max_header_size": "4KB", "idle_timeout": "2s", "slow_client_timeout": "1s"}
    with serve(tiered, tmp_path_factory.mktemp("strict"), **limits) as started:
        yield started


@contextlib.contextmanager
def occupied(node, hybrid, query_id, **caller):
    with wire.connected(hybrid, wire.head(query=wire.slow(60), query_id=query_id, **caller)):
        wait_until(lambda: wire.runs(node, query_id), "the query to start")
        yield
    wait_until(lambda: not wire.runs(node, query_id), "the query to end")


def queued(hybrid):
    return hybrid.metric("hybridproxy_queued_queries")


def assert_refused(answer, status, code, *keys):
    assert (answer.status, wire.code(answer)) == (status, code), answer.text
    assert answer.text.startswith(f"Code: {code}. DB::Exception: ")
    assert all(f"(limits.{key})" in answer.text for key in keys), answer.text


@pytest.mark.parametrize("queue_timeout", ["5m"])
def test_one_user_cannot_take_every_place(tiered, crowded):
    node = tiered.initiator
    with occupied(node, crowded, "first"), ThreadPoolExecutor() as pool:
        with occupied(node, crowded, "second"):
            waiting = pool.submit(crowded.request, "SELECT 1")
            wait_until(lambda: queued(crowded) == 1, "the query to queue")
            keys = "max_concurrent_queries_per_user", "max_queued_queries"
            assert_refused(crowded.request("SELECT 1"), 503, 202, *keys)
            assert crowded.sql("SELECT 2", **BI) == "2\n"
            assert not waiting.done()
        assert waiting.result().text == "1\n"


@pytest.mark.slow
@pytest.mark.parametrize("queue_timeout", ["3s"])
def test_a_full_house_still_takes_pings_and_kills(tiered, crowded):
    node = tiered.initiator
    with (
        occupied(node, crowded, "one"),
        occupied(node, crowded, "two"),
        occupied(node, crowded, "three", **TENANT),
    ):
        keys = "max_concurrent_queries", "queue_timeout"
        assert_refused(crowded.request("SELECT 1", BI), 503, 202, *keys)
        with wire.connected(crowded, wire.head(query="SELECT 1")):
            wait_until(lambda: queued(crowded) == 1, "the query to queue")
        wait_until(lambda: queued(crowded) == 0, "its place to be given up", 2)
        assert crowded.answers("/ping")
        crowded.sql("KILL QUERY WHERE query_id = 'one'")
        assert crowded.sql("SELECT 1") == "1\n"


def test_limits_follow_the_file(tiered, tmp_path):
    with (
        serve(tiered, tmp_path, max_concurrent_queries=1, max_queued_queries=0) as hybrid,
        occupied(tiered.initiator, hybrid, "only"),
    ):
        assert not hybrid.answers()
        set_value(hybrid.config, ["limits", "max_concurrent_queries"], "2")
        wait_until(hybrid.answers, "the higher limit", 20)


@pytest.mark.parametrize(
    "sent",
    [
        wire.head(query="SELECT 1" + " " * 5000),
        wire.head("GET", {"Cookie": "x" * 3_000_000}),
        wire.head("GET", {f"X-{n}": "x" * 100 for n in range(50)}),
        wire.head("GET", {f"X-{n}": "x" * 100 for n in range(50)})[:-2],
    ],
    ids=["url", "one_header", "many_headers", "without_end"],
)
def test_header_size(strict, sent):
    with wire.connected(strict, sent) as client:
        assert_refused(wire.reply(client), 431, 36, "max_header_size")


def test_the_default_header_size_is_above_clickhouses(tiered, hybrid):
    params = {f"param_p{n}": "x" * 100_000 for n in range(10)}
    assert hybrid.sql("SELECT length({p9:String})", **params) == "100000\n"


@pytest.mark.slow
def test_an_idle_connection_is_closed_but_not_a_waiting_one(strict):
    with wire.connected(strict, wire.head(query=wire.slow(3))) as client:
        assert wire.reply(client).headers["keep-alive"] == "timeout=2"
        assert wire.until_closed(client) == b""


def test_headers_that_trickle(strict):
    with wire.connected(strict, b"GET / HTTP/1.1\r\n") as client:
        # It stops at the answer, soon after which the proxy closes and a write would fail.
        for _ in range(50):
            client.sendall(b"X-More: 1\r\n")
            if select.select([client], [], [], 0.2)[0]:
                break
        else:
            pytest.fail("each header bought more time")
        assert_refused(wire.reply(client), 408, 209, "slow_client_timeout")


@pytest.mark.parametrize(
    "params", [{}, {"query": "INSERT INTO FUNCTION null('x UInt8') FORMAT TSV"}]
)
def test_a_body_that_stalls(strict, params):
    with wire.connected(
        strict, wire.head("POST", {"Content-Length": 9}, **params) + b"1\n"
    ) as client:
        assert_refused(wire.reply(client), 408, 209, "slow_client_timeout")


def test_a_client_that_stops_reading_loses_its_query(tiered, strict):
    endless = wire.head(query="SELECT number FROM system.numbers", query_id="unread")
    with wire.connected(strict, endless) as client:
        assert wire.logged(tiered.initiator, "exception_code", "unread") != "0\n"
        with pytest.raises(ConnectionResetError):
            wire.until_closed(client)
