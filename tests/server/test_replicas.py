"""Several servers behind one proxy, and what happens when one dies."""

import http.client
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridproxy.config.edit import set_value
from hybridproxy.embedded.node import Endpoint, wait_until
from tests.server import wire
from tests.server.tables import RIGHT_SUM, SUM, config, who
from tests.support.proxy import proxy


@pytest.fixture(scope="module")
def _balanced(_pair, tmp_path_factory):
    with proxy(config(*_pair, workers=2), tmp_path_factory.mktemp("balanced")) as started:
        yield started


@pytest.fixture
def balanced(pair, _balanced):
    wait_until(lambda: all(both_answer(_balanced) for _ in range(8)), "both replicas")
    return _balanced


def both_answer(hybrid):
    """On one connection, and so through one worker."""
    with wire.connected(hybrid) as client:
        answers = set()
        for _ in range(2):
            client.sendall(wire.head(query="SELECT * FROM db.me"))
            answers.add(wire.reply(client).text)
    return answers == {"a\n", "b\n"}


def runner(pair, query_id):
    wait_until(lambda: any(wire.runs(node, query_id) for node in pair), "the query to start")
    return next(node for node in pair if wire.runs(node, query_id))


def test_the_views_are_published_on_each(pair, balanced):
    assert [endpoint.sql(SUM) for endpoint in (*pair, balanced, balanced)] == [RIGHT_SUM] * 4


def test_the_least_busy_replica_is_chosen(pair, tmp_path):
    request = wire.head(query=wire.slow(60), query_id="busy")
    with proxy(config(*pair), tmp_path) as hybrid:
        wait_until(lambda: both_answer(hybrid), "both replicas")
        with wire.connected(hybrid, request):
            busy = runner(pair, "busy").folder.name
            assert {who(hybrid) for _ in range(6)} == {"a", "b"} - {busy}


def test_sessions_are_sticky_and_spread(balanced):
    homes = set()
    for number in range(16):
        session = {"session_id": f"sticky-{number}"}
        balanced.sql(f"CREATE TEMPORARY TABLE mine AS SELECT {number}", **session)
        assert {balanced.sql("SELECT * FROM mine", **session) for _ in range(3)} == {f"{number}\n"}
        homes.add(who(balanced, **session))
    assert homes == {"a", "b"}


def test_kill_query_finds_the_replica(pair, balanced):
    for number in range(4):
        with wire.connected(
            balanced, wire.head(query=wire.slow(60), query_id=f"k{number}")
        ) as client:
            runner(pair, f"k{number}")
            balanced.sql(f"KILL QUERY WHERE query_id = 'k{number}'")
            assert wire.code(wire.reply(client)) == 394


@pytest.mark.slow
def test_a_read_is_retried_and_a_moved_session_stays(pair, balanced):
    sessions = [{"session_id": f"moved-{number}"} for number in range(12)]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(balanced.request, wire.slow(3, "db.numbers"), {"query_id": "retried"})
        victim = runner(pair, "retried")
        victim.stop()
        assert answer.result().text == "1000\n"
    (survivor,) = {"a", "b"} - {victim.folder.name}
    assert {who(balanced, **session) for session in sessions} == {survivor}
    balanced.sql("INSERT INTO db.written VALUES (0)")  # never sent to the dead one, so it is safe
    health = "hybridproxy_upstream_up"
    wait_until(lambda: balanced.metric(health, replica=victim.url) == 0, "the metric")

    victim.start()
    wait_until(lambda: all(both_answer(balanced) for _ in range(8)), "the replica to be used again")
    assert {who(balanced, **session) for session in sessions * 3} == {survivor}


@pytest.mark.parametrize(
    "start", ["INSERT INTO db.written", "WITH 1 AS one INSERT INTO db.written"]
)
def test_a_write_is_never_retried(pair, balanced, start):
    for node in pair:
        node.sql("TRUNCATE db.written")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(balanced.request, f"{start} {wire.slow(60)}", {"query_id": "write"})
        runner(pair, "write").stop()
    assert (answer.result().status, wire.code(answer.result())) == (502, 210)
    assert "may or may not have run" in answer.result().text
    assert balanced.sql("SELECT count() FROM db.written") == "0\n"


@pytest.mark.parametrize(
    "params",
    [
        {"query": "SELECT number FROM system.numbers"},
        {"query": wire.slow(60), "send_progress_in_http_headers": 1},
    ],
    ids=["rows", "progress"],
)
def test_no_retry_and_no_success_after_bytes_were_sent(pair, balanced, params):
    with wire.connected(balanced, wire.head(query_id="cut", **params)) as client:
        client.recv(1, socket.MSG_PEEK)
        runner(pair, "cut").stop()
        with pytest.raises(http.client.IncompleteRead):
            wire.reply(client)


@pytest.mark.slow
def test_a_frozen_replica_is_left_out(pair, tmp_path):
    frozen = pair[1]
    with proxy(config(*pair), tmp_path) as hybrid:
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            health = "hybridproxy_upstream_up"
            wait_until(lambda: hybrid.metric(health, replica=frozen.url) == 0, "the health check")
            assert {who(hybrid) for _ in range(4)} == {"a"}
        finally:
            frozen.process.send_signal(signal.SIGCONT)


def test_the_proxy_recovers_from_a_restart(pair, tmp_path):
    node = pair[0]
    with proxy(config(node), tmp_path) as hybrid:
        assert hybrid.sql(SUM) == RIGHT_SUM
        node.stop()
        refused = hybrid.request(SUM, headers={"Origin": "http://app.example"})
        assert (refused.status, wire.code(refused)) == (502, 210) and node.url in refused.text
        assert refused.headers["access-control-allow-origin"] == "*"
        node.start()
        assert hybrid.sql(SUM) == RIGHT_SUM
        wait_until(lambda: hybrid.request(SUM).headers["x-hybrid-plan"] == "pushdown", "plans")


def test_the_upstream_follows_the_file(pair, tmp_path):
    with proxy({"upstream": {"url": Endpoint().url}}, tmp_path, ready=False) as hybrid:
        assert wire.code(hybrid.request("SELECT 1")) == 210
        set_value(hybrid.config, ["upstream", "url"], pair[1].url)
        wait_until(hybrid.answers, "the new address", 20)
        assert who(hybrid) == "b"
