"""The native front end in production: replicas, workers, TLS, limits, stalls and the drain."""

import asyncio
import contextlib
import functools
import signal

import pytest
from clickhouse_driver import errors

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.config.server import Upstream
from hybridproxy.embedded.node import EmbeddedNode, Endpoint, free_port, running, wait_until
from hybridproxy.proxy import frames
from hybridproxy.proxy.native.handshake import read_hello
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.ports import NativePorts
from hybridproxy.proxy.native.wire import reader_of
from hybridproxy.proxy.upstream.replica import Replica
from tests.server import wire
from tests.server.tables import SUM, config, fill
from tests.server.test_tls import FILES, issue
from tests.support import native
from tests.support.native import CANCEL, END, driver, logged_in, query, say
from tests.support.proxy import NATIVE, proxy
from tests.support.stack import account
from tests.support.tcp import relay

pytestmark = pytest.mark.slow
RIGHT = [(499500,)]
WHO = "SELECT repeat(name, 9) FROM db.me"


def running_queries(hybrid):
    return hybrid.metric("hybridproxy_running_queries")


def home_of(client, pair):
    client.sendall(query(WHO) + END + say("end"))
    answer = native.until(client, b"endend")
    return next(node for node in pair if node.folder.name.encode() * 9 in answer)


def test_a_read_fails_over_unless_the_session_has_state(pair, tmp_path):
    doomed = pair[0]
    # It waits only on the replica that is about to go.
    pause = "sleepEachRow(if((SELECT name FROM db.me) = 'a', 1, 0))"
    read = f"SELECT sum({pause}), repeat((SELECT name FROM db.me), 9) FROM numbers(60)"
    with (
        proxy(config(*pair, workers=2, **NATIVE), tmp_path) as hybrid,
        contextlib.ExitStack() as stack,
    ):
        clients = []

        def two_are_on_the_doomed_one():
            client = stack.enter_context(logged_in(hybrid))
            if home_of(client, pair) is doomed:
                clients.append(client)
            return len(clients) == 2

        wait_until(two_are_on_the_doomed_one, "two connections to the first replica")
        plain, stateful = clients
        stateful.sendall(query("SET max_threads = 3") + END)
        for client, name in ((plain, "moves"), (stateful, "stays")):
            client.sendall(query(read, query_id=name, max_block_size=1) + END)
            wait_until(functools.partial(wire.runs, doomed, name), "the query to start")
        doomed.stop()
        assert b"Exception" not in native.until(plain, b"b" * 9)
        assert b"closed the connection" in native.until_closed(stateful)
        for _ in range(4):
            with driver(hybrid) as client:
                assert client.execute(SUM) == RIGHT


def test_kill_query_finds_the_replica(pair, tmp_path):
    with proxy(config(*pair, **NATIVE), tmp_path) as hybrid, driver(hybrid) as killer:
        for number in range(3):
            with logged_in(hybrid) as client:
                home = home_of(client, pair)
                client.sendall(query(wire.slow(60), query_id=f"doomed{number}") + END)
                wait_until(functools.partial(wire.runs, home, f"doomed{number}"), "the query")
                killer.execute(f"KILL QUERY WHERE query_id = 'doomed{number}'")
                native.until(client, b"cancelled")


def test_a_native_address_can_be_given(pair, tmp_path):
    keys = config(pair[0], **NATIVE)
    keys["upstream"]["native_urls"] = {pair[0].url: f"tcp://127.0.0.1:{free_port()}"}
    with proxy(keys, tmp_path) as hybrid, native.connected(hybrid, native.hello()) as client:
        assert b"does not answer: Connection refused" in native.until_closed(client)


def test_a_mapped_port_must_lead_to_the_same_server(pair, tmp_path):
    """As when a container's port 9000 is not published, and its host has a server of its own."""
    other = EmbeddedNode(folder=tmp_path / "other", extra_config="<display_name>x</display_name>")
    with running([other]), relay(other.port) as mapped:
        upstream = Upstream(url=f"http://127.0.0.1:{mapped.port}")

        async def log_in(port):
            address = await NativePorts().address_of(upstream.url, upstream)
            assert address.url == f"tcp://127.0.0.1:{other.tcp_port}"
            address = address._replace(url=f"tcp://127.0.0.1:{port}")
            hello = await read_hello(reader_of(native.hello()))
            (await Link.open(Replica(upstream.url, None), address, hello)).close()

        asyncio.run(log_in(other.tcp_port))
        with pytest.raises(UnreachableError, match="is another server"):
            asyncio.run(log_in(pair[0].tcp_port))


def test_an_account_with_one_session_is_planned_for_on_it(tmp_path):
    class Node(EmbeddedNode):
        def write_users(self):
            super().write_users()
            path, limit = self.folder / "users.xml", "max_sessions_for_user"
            profile = f"<profiles><one><{limit}>1</{limit}></one>"
            path.write_text(path.read_text().replace("<profiles>", profile))

    users = account("single", "SELECT ON db.*", extra="<profile>one</profile>")
    with running([node := Node(folder=tmp_path / "node", users=users)]):
        fill(node)
        with (
            proxy(config(node, **NATIVE), tmp_path) as hybrid,
            driver(hybrid, user="single", password="single") as client,
        ):
            assert [client.execute(SUM) for _ in range(2)] == [RIGHT, RIGHT]
            assert hybrid.metric("hybridproxy_queries_total", plan="pushdown") == 2


def test_tls_on_both_sides(pair, tmp_path):
    """One proxy is the server with TLS behind another."""
    issue(tmp_path).cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = {"secure": True, "ca_certs": str(tmp_path / "ca.pem")}
    with proxy({"upstream": {"url": pair[0].url}, "tls": FILES, **NATIVE}, tmp_path) as inner:
        upstream = {"url": f"https://127.0.0.1:{inner.port}", "ca_file": "ca.pem"}
        with (
            proxy({"upstream": upstream, **NATIVE}, tmp_path) as unsure,
            native.connected(unsure, native.hello()) as client,
        ):  # it never falls back to the plain port
            assert b"tcp_port_secure" in native.until_closed(client)
        upstream["native_urls"] = {upstream["url"]: f"tls://127.0.0.1:{inner.tcp_port}"}
        keys = config(Endpoint(), upstream=upstream, tls=FILES, **NATIVE)
        with proxy(keys, tmp_path) as outer, driver(outer, **secure) as client:
            assert client.execute(SUM) == RIGHT
            rows = client.execute("SELECT repeat('x', 1000) FROM numbers(20000)")
            assert client.execute("INSERT INTO FUNCTION null('s String') VALUES", rows) == 20000


def test_both_protocols_share_the_limits_and_a_waiting_query_can_be_cancelled(pair, tmp_path):
    limits = {"max_concurrent_queries": 1, "max_queued_queries": 1}
    with (
        proxy(config(pair[0], limits=limits, **NATIVE), tmp_path) as hybrid,
        wire.connected(hybrid, wire.head(query=wire.slow(60))),
        logged_in(hybrid) as waiting,
        driver(hybrid) as refused,
    ):
        wait_until(lambda: running_queries(hybrid) == 1, "the query to start")
        waiting.sendall(say("never"))
        wait_until(lambda: hybrid.metric("hybridproxy_queued_queries") == 1, "it to wait")
        with pytest.raises(errors.ServerException) as caught:
            refused.execute("SELECT 1")
        assert caught.value.code == 202
        waiting.sendall(CANCEL)
        assert waiting.recv(100) == native.END_OF_STREAM
        assert hybrid.metric("hybridproxy_queued_queries") == 0


def test_a_client_that_stalls_is_dropped(pair, tmp_path):
    keys = config(pair[0], limits={"slow_client_timeout": "3s"}, **NATIVE)
    insert = query("INSERT INTO db.written VALUES") + END + native.data(native.numbers(1, 2))[:-3]
    with (
        proxy(keys, tmp_path) as hybrid,
        native.connected(hybrid) as silent,
        logged_in(hybrid) as idle,
        logged_in(hybrid) as writer,
        logged_in(hybrid) as reader,
        logged_in(hybrid) as resting,
    ):
        last = native.data(frames.pack(native.block()))
        resting.sendall(query("INSERT INTO FUNCTION null('n UInt64') VALUES", compressed=True))
        resting.sendall(last + native.data(frames.pack(native.numbers(*range(20_000)))))
        writer.sendall(insert)
        reader.sendall(query("SELECT * FROM system.numbers", query_id="unread") + END)
        reader.recv(1)
        for client in (silent, writer):
            assert b"limits.slow_client_timeout" in native.until_closed(client)
        wait_until(lambda: not wire.runs(pair[0], "unread"), "the unread query to stop")
        resting.sendall(last + say("done"))  # it was between blocks
        assert b"Exception" not in native.until(resting, b"donedone")
        wait_until(lambda: running_queries(hybrid) == 0, "all places to be free")
        idle.sendall(say("here"))
        native.until(idle, b"herehere")


def test_the_drain_lets_an_insert_finish_and_closes_idle_sessions(pair, tmp_path):
    keys = config(pair[0], drain_timeout="1h", **NATIVE)
    pair[0].sql("CREATE TABLE db.drained (n UInt64) ORDER BY n")
    with proxy(keys, tmp_path) as hybrid, logged_in(hybrid) as idle, logged_in(hybrid) as busy:
        busy.sendall(query("INSERT INTO db.drained VALUES") + END)
        native.until(busy, b"UInt64")
        hybrid.process.send_signal(signal.SIGTERM)
        assert native.until_closed(idle) == b""
        busy.sendall(native.data(native.numbers(7)) + END)
        assert native.until_closed(busy).endswith(native.END_OF_STREAM)
        assert hybrid.process.wait(60) == 0
    assert pair[0].sql("SELECT n FROM db.drained") == "7\n"


def test_a_query_that_outlasts_the_drain_is_told_so(pair, tmp_path):
    keys = config(pair[0], drain_timeout="1s", **NATIVE)
    with proxy(keys, tmp_path) as hybrid, logged_in(hybrid) as client:
        client.sendall(query(wire.slow(60), query_id="outlasts") + END)
        wait_until(lambda: wire.runs(pair[0], "outlasts"), "the query to start")
        hybrid.process.send_signal(signal.SIGTERM)
        assert b"drain_timeout" in native.until_closed(client)
        wait_until(lambda: not wire.runs(pair[0], "outlasts"), "the query to stop", 30)
