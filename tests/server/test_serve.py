"""The process: starting, workers, and stopping."""

import os
import signal
import socket
from pathlib import Path

import pytest

from hybridproxy.config.server import ServerKeys
from hybridproxy.embedded.node import wait_until
from tests.server import wire
from tests.server.tables import RIGHT_SUM, SUM, config
from tests.support.proxy import proxy, run, write_config


def children(hybrid):
    tasks = Path(f"/proc/{hybrid.pid}/task").glob("*/children")
    return sorted(int(pid) for task in tasks for pid in task.read_text().split())


def alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_both_listeners_default_to_loopback():
    defaults, ports_only = ServerKeys(), ServerKeys(listen="1", admin_listen=":2")
    for keys in (defaults, ports_only):
        assert keys.listen.startswith("127.0.0.1:") and keys.admin_listen.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"listen": "localhost"}, "listen: write it like"),
        ({"listen": "127.0.0.1:99999"}, "listen: write it like"),
        ({"upstream": {"url": "localhost:8123"}}, "like http://127.0.0.1:8123"),
        ({"upstream": {"url": "http://me:secret@localhost"}}, "not inside the URL"),
        ({"upstream": {"ca_file": "ca.pem"}}, "https://"),
        ({"tls": {"cert_file": "gone.pem", "key_file": "gone.key"}}, "gone.pem"),
        ({"workers": 0}, "workers"),
    ],
)
def test_a_bad_key_is_named(tmp_path, keys, message):
    result = run("serve", "--config", write_config(keys, tmp_path), timeout=60)
    assert result.returncode == 1 and message in result.stderr
    assert "Traceback" not in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize(("key", "workers"), [("listen", 1), ("listen", 2), ("admin_listen", 1)])
def test_a_taken_port(tmp_path, key, workers):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        path = write_config({key: address, "workers": workers}, tmp_path)
        result = run("serve", "--config", path, timeout=60)
    assert result.returncode == 1 and f"{key}: {address} is already in use" in result.stderr
    assert path.name in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_drains(pair, tmp_path, workers):
    node = pair[0]
    gate = node.folder / f"drained-{workers}"  # the queries last until a slow worker has started
    with proxy(config(node, workers=workers), tmp_path) as hybrid, wire.connected(hybrid) as idle:
        idle.sendall(wire.head(query="SELECT 1"))  # one that no worker has accepted is reset
        assert wire.reply(idle).text == "1\n"
        others = children(hybrid)
        clients = [socket.create_connection(("127.0.0.1", hybrid.port)) for _ in range(6)]
        for number, client in enumerate(clients):
            client.sendall(wire.head(query=wire.held_until(gate), query_id=f"drained-{number}"))
        wait_until(lambda: hybrid.metric("hybridproxy_running_queries") == 6, "the queries")
        for pid in (hybrid.pid, *others):  # as systemd does
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not hybrid.admin.answers("/readyz"), "/readyz to go red")
        assert hybrid.admin.answers("/healthz")
        assert wire.until_closed(idle) == b""
        assert not hybrid.answers()
        gate.write_text("open")
        for client in clients:
            with client:
                answer = wire.reply(client)
            assert (answer.text, answer.headers["connection"]) == ("0\n", "close")
        assert hybrid.process.wait(20) == 0
    assert not any(map(alive, others))
    assert all(f'"drained-{number}"' in hybrid.log.read_text() for number in range(6))


@pytest.mark.parametrize(("timeout", "signals"), [("1s", 1), ("1h", 2)])
def test_a_query_that_outlasts_the_drain_is_killed(pair, tmp_path, timeout, signals):
    node, query_id = pair[0], f"outlasting-{signals}"
    request = wire.head(query=wire.slow(60), query_id=query_id)
    with (
        proxy(config(node, drain_timeout=timeout), tmp_path) as hybrid,
        wire.connected(hybrid, request) as client,
    ):
        wait_until(lambda: wire.runs(node, query_id), "the query to start")
        for _ in range(signals):
            hybrid.process.terminate()
            wait_until(lambda: not hybrid.admin.answers("/readyz"), "/readyz to go red")
        answer = wire.reply(client)
        assert (answer.status, wire.code(answer)) == (503, 394) and "drain_timeout" in answer.text
        assert hybrid.process.wait(20) == 0
    assert wire.logged(node, "exception_code", query_id) == "394\n"


@pytest.mark.slow
def test_workers_share_the_clients_and_the_metrics(pair, tmp_path):
    def counted():
        return hybrid.metric("hybridproxy_segment_queries_total", segment="old")

    with proxy(config(pair[0], workers=3), tmp_path) as hybrid:
        first, second = children(hybrid)
        assert [hybrid.sql(SUM) for _ in range(30)] == [RIGHT_SUM] * 30
        wait_until(lambda: counted() == 30, "every worker's queries to be counted", 20)

        # With both stopped, the clients that fall to them get no answer.
        for pid in (first, second):
            os.kill(pid, signal.SIGSTOP)
        clients = [socket.create_connection(("127.0.0.1", hybrid.port), 60) for _ in range(30)]
        for client in clients:
            client.sendall(wire.head(query=SUM))
        wait_until(lambda: counted() > 30, "the main process's share")
        assert counted() < 60
        # One resumes, and the other's replacement takes over its waiting clients.
        os.kill(first, signal.SIGCONT)
        os.kill(second, signal.SIGKILL)
        for client in clients:
            with client:
                assert wire.reply(client).text == RIGHT_SUM
        wait_until(lambda: counted() == 60, "the rest to be counted", 20)

        workers = children(hybrid)
        assert len(workers) == 2 and second not in workers
        hybrid.process.kill()
        wait_until(lambda: not any(map(alive, workers)), "the workers to follow the main process")


def test_serving_needs_no_arrow(tiered, tmp_path):
    with proxy(tiered.config(), tmp_path, fork=False) as hybrid:
        hybrid.sql("SELECT count() FROM db.events")
        assert "pyarrow" not in Path(f"/proc/{hybrid.pid}/maps").read_text()
