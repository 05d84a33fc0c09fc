"""One server is reached through a load balancer, and no other runs its statements."""

import asyncio
import contextlib
import http.server
import itertools
import threading

import pytest

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, UnreachableError
from hybridproxy.clickhouse.pinned import SERVER_NAME, pinned_url
from tests.support.tcp import relay


@contextlib.contextmanager
def by_connection(nodes):
    with relay(*(node.port for node in nodes)) as balancer:
        yield f"http://127.0.0.1:{balancer.port}"


@contextlib.contextmanager
def by_request(nodes):
    turns = itertools.cycle(nodes)

    class Forward(http.server.BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = next(turns).request(body, path=self.path)
            self.send_response(reply.status)
            if code := reply.headers.get("x-clickhouse-exception-code"):
                self.send_header("X-ClickHouse-Exception-Code", code)
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("balancer", [by_connection, by_request])
def test_statements_and_sessions_reach_their_server_alone(nodes, balancer):
    table, session = f"db.{balancer.__name__}", {"session_id": balancer.__name__}
    wanted = nodes[1].sql(f"SELECT {SERVER_NAME}").strip()

    async def work(url):
        async with ClickHouse(pinned_url(url, wanted)) as server:
            await server.execute(f"CREATE TABLE {table} (n UInt8) ENGINE = Memory")
            inserts = (server.execute(f"INSERT INTO {table} SELECT {n}") for n in range(5))
            await asyncio.gather(*inserts)
            await server.execute("CREATE TEMPORARY TABLE own ENGINE = Memory AS SELECT 7", session)
            assert await server.value("SELECT * FROM own", {**session, "session_check": "1"}) == 7
            await server.execute("SELECT 1", {**session, "close_session": "1"})
            with pytest.raises(ClickHouseError) as refusal:
                await server.execute("SELECT 1", {**session, "session_check": "1"})
            assert refusal.value.code == Code.SESSION_NOT_FOUND

    with balancer(nodes) as url:
        asyncio.run(work(url))
    assert nodes[0].sql(f"EXISTS {table}") == "0\n"
    assert nodes[1].sql(f"SELECT count(), sum(n) FROM {table}") == "5\t10\n"


def test_a_server_that_the_balancer_never_chooses_is_unreachable(nodes):
    async def work():
        async with ClickHouse(pinned_url(nodes[0].url, "another:9000")) as server:
            await server.execute("SELECT 1")

    with pytest.raises(UnreachableError, match="does not lead to another:9000"):
        asyncio.run(work())
