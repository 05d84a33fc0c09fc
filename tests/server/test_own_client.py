"""The client that carries hybridproxy's own statements."""

import asyncio
import contextlib
import os
import ssl

import pytest
import trustme

from hybridproxy.clickhouse.client import ClickHouse, json_rows
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.embedded.node import free_port
from hybridproxy.sql.quote import literal
from tests.server import wire

FAILS_LATE = "SELECT toString(number + throwIf(number = 5)) FROM numbers(9)"
ROW_BY_ROW = {"max_block_size": "1", "buffer_size": "1", "output_format_parallel_formatting": "0"}
OLD_WAYS = [{"compatibility": "25.8"}, {"http_write_exception_in_output_format": "1"}]


@pytest.fixture
def call(tiered):
    async def run(method, *arguments, **account):
        async with ClickHouse(tiered.initiator.url, **account) as clickhouse:
            return await getattr(clickhouse, method)(*arguments)

    return lambda *arguments, **account: asyncio.run(run(*arguments, **account))


@contextlib.asynccontextmanager
async def stand_in(answer, tls=None):
    """A server that says the same to every request, and hangs up. Yields its port and those."""
    heard = []

    async def serve(reader, writer):
        heard.append(await reader.readuntil(b";end"))
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1], heard


@pytest.mark.parametrize("settings", [{}, *OLD_WAYS])
def test_a_late_error_is_raised(call, settings):
    with pytest.raises(ClickHouseError) as raised:
        call("rows", FAILS_LATE, ROW_BY_ROW | settings)
    assert raised.value.code == 395


@pytest.mark.parametrize("settings", OLD_WAYS)
def test_an_error_in_a_callers_result_is_not_a_row(tiered, settings):
    statement = f"{FAILS_LATE} FORMAT JSONCompactEachRow"
    answer = tiered.initiator.request(statement, ROW_BY_ROW | settings)
    assert answer.status == 200 and answer.text.startswith('["0"]\n')
    with pytest.raises(ClickHouseError) as raised:
        json_rows(answer.body)
    assert raised.value.code == 395


@pytest.mark.parametrize("text", ["Code: 60. DB::Exception: stored", "\udcff\\\udc80é%s{a:b}$x$;"])
def test_any_text_comes_back(call, text):
    assert call("value", f"SELECT {literal(text)}", OLD_WAYS[0]) == text


def test_an_error_is_clickhouses_own_and_whole(tiered, call):
    statement = f"SELECT throwIf(1, '{'x' * 3000}')"
    with pytest.raises(ClickHouseError) as raised:
        call("execute", statement)
    assert str(raised.value) == tiered.initiator.request(statement).text.strip()
    with pytest.raises(ClickHouseError) as raised:
        call("execute", "SELECT 1", user="bi", password="s3cret")
    assert raised.value.code == 516 and "s3cret" not in str(raised.value)


def test_a_statement_goes_alone_with_just_its_settings(monkeypatch):
    async def run():
        async with (
            stand_in(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok") as (port, heard),
            ClickHouse(f"http://127.0.0.1:{port}/under") as clickhouse,
        ):
            assert await clickhouse.execute("SELECT 1;end", {"unheard_of": "1"}) == b"ok"
            return heard

    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    for name in "no_proxy", "NO_PROXY", "http_proxy":
        monkeypatch.delenv(name, raising=False)
    [request] = asyncio.run(run())
    assert request.startswith(b"POST /under?unheard_of=1 ")
    assert b"\r\nUser-Agent: hybridproxy\r\n" in request and "no_proxy" not in os.environ


@pytest.mark.parametrize(
    ("answer", "error"),
    [(b"", UnreachableError), (b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n", ClickHouseError)],
)
def test_a_write_is_never_sent_twice(answer, error):
    async def run():
        async with stand_in(answer) as (port, heard), ClickHouse(f"http://127.0.0.1:{port}") as it:
            with pytest.raises(error):
                await it.execute("ALTER TABLE t DROP PART 'a';end")
            assert len(heard) == 1

    asyncio.run(run())


def test_closing_does_not_wait_for_a_statement(tiered):
    async def run():
        async with ClickHouse(tiered.initiator.url) as clickhouse:
            settings = {"query_id": "cut", "cancel_http_readonly_queries_on_client_close": "1"}
            slow = asyncio.create_task(clickhouse.rows(wire.slow(60), settings | {"readonly": "2"}))
            while not wire.runs(tiered.initiator, "cut"):
                await asyncio.sleep(0.01)
        with pytest.raises(UnreachableError):
            await slow

    asyncio.run(run())


def test_ca_file_stands_in_place_of_the_systems_authorities(tmp_path, monkeypatch):
    authority, tls, ca_file = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca"
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "system")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system"))
    trustme.CA().cert_pem.write_to_path(ca_file)
    os.utime(ca_file, (0, 0))  # the next may be as long, and come within one tick of the clock

    async def run():
        async with (
            stand_in(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok", tls) as (port, _),
            ClickHouse(f"https://127.0.0.1:{port}", ca_file=ca_file) as strict,
            ClickHouse(strict.url) as usual,
        ):
            assert await usual.execute(";end") == b"ok"
            with pytest.raises(UnreachableError, match="certificate"):
                await strict.execute(";end")
            for content in authority.cert_pem.bytes(), b"half written":
                ca_file.write_bytes(content)
                assert await strict.execute(";end") == b"ok"

    asyncio.run(run())
