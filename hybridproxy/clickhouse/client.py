"""The proxy's own connection to ClickHouse. Callers' statements never go through it."""

from __future__ import annotations

import contextlib
import json
import ssl
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import aiohttp

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, late_failure
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.server import Upstream

# JSON that keeps every value as it is, whatever the account's profile says.
ROWS_FORMAT = {
    "default_format": "JSONCompactEachRow",
    "output_format_json_quote_64bit_integers": "0",
}


def json_rows(body: bytes) -> list[list[Any]]:
    return [json.loads(line.decode(errors="surrogateescape")) for line in body.splitlines()]


class ClickHouse:
    """One server, under one account. Use it in `async with`, or `close` it."""

    def __init__(
        self, url: str, user: str = "default", password: str = "", tls: ssl.SSLContext | None = None
    ) -> None:
        self.url, self.user = url, user
        self._authorization = aiohttp.encode_basic_auth(user, password)
        self._tls = tls
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def execute(self, statement: str, settings: Mapping[str, str] | None = None) -> bytes:
        async with self.stream(statement, settings) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def rows(
        self, statement: str, settings: Mapping[str, str] | None = None
    ) -> list[list[Any]]:
        return json_rows(await self.execute(statement, {**ROWS_FORMAT, **(settings or {})}))

    async def value(self, statement: str, settings: Mapping[str, str] | None = None) -> Any:
        return (await self.rows(statement, settings))[0][0]

    async def clock(self) -> float:
        """The server's time, in seconds since the epoch. Definitions and trims go by it."""
        return float(await self.value("SELECT toFloat64(now64(6))", QUIET))

    @contextlib.asynccontextmanager
    async def stream(
        self, statement: str, settings: Mapping[str, str] | None = None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the result's chunks. Reading them raises if the result is cut short."""
        try:
            reply = await self._connect().post(
                self.url, params=settings, data=statement.encode(errors="surrogateescape")
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error
        async with reply:
            if reply.status != 200:
                code = int(reply.headers.get("X-ClickHouse-Exception-Code", 0))
                raise ClickHouseError(code, await reply.text(errors="replace"))
            yield self._chunks(reply)

    async def _chunks(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        tail = b""
        try:
            async for chunk in reply.content.iter_any():
                tail = tail[-16384:] + chunk[-16384:]
                yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise late_failure(tail) or self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"ClickHouse at {self.url} does not answer: {error or 'timed out'}")

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Shorter than ClickHouse's own keep-alive, so that it never closes first.
                connector=aiohttp.TCPConnector(ssl=self._tls or True, keepalive_timeout=2),
                headers={"Authorization": self._authorization, "User-Agent": "hybridproxy"},
                skip_auto_headers=("Accept-Encoding",),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=5),
                read_bufsize=2**20,
            )
        return self._session


def connect(upstream: Upstream, url: str | None = None) -> ClickHouse:
    """The proxy's own account on one replica, by default the first."""
    url = url or upstream.url
    return ClickHouse(url, upstream.user, upstream.password.get_secret_value(), upstream.tls(url))
