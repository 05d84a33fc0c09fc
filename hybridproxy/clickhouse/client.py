"""The proxy's own connection to ClickHouse. Callers' statements never go through it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from clickhouse_connect import common
from clickhouse_connect.driver.asyncclient import AsyncClient
from clickhouse_connect.driver.exceptions import DatabaseError
from clickhouse_connect.driver.external import ExternalData

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, late_failure
from hybridproxy.clickhouse.pinned import Pin, is_pinned
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.clickhouse.watchdog import Watchdog
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.tls import Reloaded

# JSON that keeps every value as it is, and holds no error, whatever the account's profile says.
ROWS_FORMAT = {
    "default_format": "JSONCompactEachRow",
    "output_format_json_quote_64bit_integers": "0",
    "http_write_exception_in_output_format": "0",
    "output_format_parallel_formatting": "0",  # its threads are a quarter of a small query's time
}
_ERROR_ROW = re.compile(rb'\["(?:\w+::\w+\. )?Code: (\d+)[.,] .*"\]')
_REFUSAL = re.compile(
    r"(?:Received|HTTP driver)\D*\d+(?:, server response: (.*))? \(for url ", re.S
)
_CLOSE_SECONDS = 0.1

common.set_setting("max_error_size", 0)  # the reason may stand at the end of a long message


def json_rows(body: bytes) -> list[list[Any]]:
    """For a result under a caller's settings: up to 25.10, an error comes as a last row."""
    rows = _rows(body)
    if rows and (found := _ERROR_ROW.fullmatch(body.splitlines()[-1])) and len(rows[-1]) == 1:
        raise ClickHouseError(int(found[1]), rows[-1][0])
    return rows


def _rows(body: bytes) -> list[list[Any]]:
    return [json.loads(line.decode(errors="surrogateescape")) for line in body.splitlines()]


class _HttpClient(AsyncClient):
    # Parameters of the URL that the library would otherwise refuse to send.
    valid_transport_settings = AsyncClient.valid_transport_settings | {
        "default_format",
        "close_session",
        "send_progress_in_http_headers",
    }


class ClickHouse:
    """One server, under one account. Use it in `async with`, or `close` it.

    A read is sent once more if its connection closes before any answer. A write never is.
    A statement may take any time, but is given up once its server shows no sign of life.
    """

    def __init__(
        self, url: str, user: str = "default", password: str = "", ca_file: Path | None = None
    ) -> None:
        self.url, self.user = url, user
        self._password, self._ca_file = password, ca_file
        self._client = Reloaded([ca_file] if ca_file else [], self._new_client)
        self._open: set[AsyncClient] = set()  # one for each version of `ca_file`
        self._pin: Pin | None = None
        if is_pinned(url):
            self._pin = Pin(url, lambda balancer: ClickHouse(balancer, user, password, ca_file))
        self._watchdog = Watchdog(self._answers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._pin:
            await self._pin.close()
        while self._open:
            with contextlib.suppress(TimeoutError):  # it would wait for running statements
                await asyncio.wait_for(self._open.pop().close(), _CLOSE_SECONDS)

    async def execute(self, statement: str, settings: Mapping[str, str] | None = None) -> bytes:
        async with self.stream(statement, settings) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def rows(
        self, statement: str, settings: Mapping[str, str] | None = None
    ) -> list[list[Any]]:
        return _rows(await self.execute(statement, {**(settings or {}), **ROWS_FORMAT}))

    async def value(self, statement: str, settings: Mapping[str, str] | None = None) -> Any:
        return (await self.rows(statement, settings))[0][0]

    async def clock(self) -> float:
        """The server's time, in seconds since the epoch. Definitions and trims go by it."""
        return float(await self.value("SELECT toFloat64(now64(6))", QUIET))

    @contextlib.asynccontextmanager
    async def stream(
        self,
        statement: str,
        settings: Mapping[str, str] | None = None,
        tables: ExternalData | None = None,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the result's chunks. Reading them raises if the result is cut short."""
        if self._pin:
            async with self._pin.stream(statement, settings or {}) as chunks:
                yield chunks
            return
        if (client := self._client.current()) not in self._open:
            self._open.add(client)
            # Opens the pool without the library's handshake, which costs three queries, and
            # after which it would add settings of its own and drop some of ours.
            await client.close_connections()
        # The library sends only UTF-8. Other bytes stand in quotes, where \xFF means the same.
        text = statement.encode(errors="surrogateescape").decode(errors="backslashreplace")
        try:
            async with self._watchdog.waiting():
                result = await client.raw_stream(
                    text, settings=dict(settings or {}), external_data=tables
                )
        except TimeoutError as error:
            raise self._unreachable(error) from error
        except DatabaseError as error:
            if found := _REFUSAL.match(str(error)):
                raise ClickHouseError(error.code or 0, found[1] or "") from None
            raise self._unreachable(error.__cause__ or error) from error
        async with result:
            yield self._chunks(result)

    async def _chunks(self, result: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        tail = b""
        try:
            while True:
                async with self._watchdog.waiting():
                    chunk = await anext(result, None)
                if chunk is None:
                    return
                tail = tail[-16384:] + chunk[-16384:]
                yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise late_failure(tail) or self._unreachable(error) from error

    async def _answers(self) -> bool:
        """On a connection of its own. A refusal is an answer too."""
        async with ClickHouse(self.url, self.user, self._password, self._ca_file) as fresh:
            fresh._watchdog = Watchdog(_is_taken_for_alive)
            try:
                await fresh.execute("SELECT 1", QUIET)
            except HybridError as error:
                return isinstance(error, ClickHouseError)
        return True

    def _unreachable(self, error: BaseException) -> UnreachableError:
        cause = str(error) or "timed out"
        return UnreachableError(f"ClickHouse at {self.url} does not answer: {cause}")

    def _new_client(self) -> AsyncClient:
        url = urlsplit(self.url)
        # Only the environment can tell the library to pass by HTTP_PROXY, as the relay does,
        # and to trust `ca_file` in place of the system's authorities.
        variables = {"no_proxy": "*"} if f"{url.scheme}_proxy" in map(str.lower, os.environ) else {}
        if self._ca_file:
            variables |= {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": os.devnull}
        with _environment(variables):
            return _HttpClient(
                url.scheme,
                url.hostname or "",
                url.port or (443 if url.scheme == "https" else 80),
                self.user or "default",
                self._password,
                proxy_path=url.path,
                ca_cert=str(self._ca_file) if self._ca_file else None,
                headers={"User-Agent": "hybridproxy"},  # by which `trim` knows our statements
                connect_timeout=2.5,  # it tries twice
                send_receive_timeout=0,
                keepalive_timeout=2,  # shorter than ClickHouse's, so that it never closes first
                connector_limit_per_host=100,
                query_retries=0,
                autogenerate_query_id=False,
            )


async def _is_taken_for_alive() -> bool:
    """A probe has a time limit, and needs no probe of its own."""
    return True


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def connect(upstream: Upstream, url: str | None = None) -> ClickHouse:
    """The proxy's own account on one replica, by default the first."""
    url, password = url or upstream.url, upstream.password.get_secret_value()
    return ClickHouse(url, upstream.user, password, upstream.ca_file if upstream.tls(url) else None)
