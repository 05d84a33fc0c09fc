"""Where each replica speaks the native protocol: as the file says, or as the server does."""

from __future__ import annotations

import asyncio
import functools
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.server import Upstream
from hybridproxy.router.recent import Recent

_REMEMBERED_SECONDS = 600
_ANSWER_SECONDS = 10


class NativeAddress(NamedTuple):
    url: str
    tls: ssl.SSLContext | None

    @property
    def endpoint(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 0


class NativePorts:
    def __init__(self) -> None:
        self._asked: Recent[str] = Recent(_REMEMBERED_SECONDS)
        self._turns: dict[str, asyncio.Lock] = {}

    async def address_of(self, url: str, upstream: Upstream) -> NativeAddress:
        """`url` is the replica's, for HTTP. Raises UnreachableError."""
        if not (native := upstream.native_urls.get(url)):
            async with self._turns.setdefault(url, asyncio.Lock()):  # one asks for all who wait
                native = await self._asked.get(url, functools.partial(_ask, url, upstream))
        return NativeAddress(native, upstream.tls(native))

    def forget(self) -> None:
        """A server did not answer, and may come back on another port."""
        self._asked.forget()


async def _ask(url: str, upstream: Upstream) -> str:
    """A server that is reached by HTTPS is never sent a password in the clear unasked."""
    scheme, key = ("tls", "tcp_port_secure") if upstream.tls(url) else ("tcp", "tcp_port")
    try:
        async with asyncio.timeout(_ANSWER_SECONDS), connect(upstream, url) as server:
            [[port]] = await server.rows(f"SELECT getServerPort('{key}')", QUIET)
    except TimeoutError:
        raise UnreachableError(f"ClickHouse at {url} does not answer: timed out") from None
    except ClickHouseError as error:
        raise UnreachableError(
            f"ClickHouse at {url} does not tell its {key}: {brief(error)}. "
            "Give its native address in upstream.native_urls"
        ) from error
    host = urlsplit(url).hostname or ""
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
