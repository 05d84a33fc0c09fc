"""Where each replica speaks the native protocol: as the file says, or as the server does."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from hybridproxy.clickhouse.client import connect
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.server import Upstream
from hybridproxy.router.recent import Recent

ADVICE = "Its native address can be given in upstream.native_urls"

_REMEMBERED_SECONDS = 600
_ANSWER_SECONDS = 10


class NativeAddress(NamedTuple):
    url: str
    tls: ssl.SSLContext | None
    # The name that must answer there, where a mapped port could lead to another server.
    display_name: str | None = None

    @property
    def endpoint(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 0


class NativePorts:
    def __init__(self) -> None:
        self._asked: Recent[NativeAddress] = Recent(_REMEMBERED_SECONDS)
        self._turns: dict[str, asyncio.Lock] = {}

    async def address_of(self, url: str, upstream: Upstream) -> NativeAddress:
        """`url` is the replica's, for HTTP. Raises UnreachableError."""
        if given := upstream.native_urls.get(url):
            return NativeAddress(given, upstream.tls(given))
        async with self._turns.setdefault(url, asyncio.Lock()):  # one asks for all who wait
            ask = functools.partial(_ask, url, upstream)
            return await self._asked.get((url, upstream.ca_file), ask)

    def forget(self) -> None:
        """A server did not answer, and may come back on another port."""
        self._asked.forget()


async def _ask(url: str, upstream: Upstream) -> NativeAddress:
    """A server that is reached by HTTPS is never sent a password in the clear unasked."""
    parts, tls = urlsplit(url), upstream.tls(url)
    scheme, key = ("tls", "tcp_port_secure") if tls else ("tcp", "tcp_port")
    try:
        async with asyncio.timeout(_ANSWER_SECONDS), connect(upstream, url) as server:
            [[port, name]] = await server.rows(
                f"SELECT getServerPort('{key}'), displayName()", QUIET
            )
            with contextlib.suppress(ClickHouseError):
                own_port = f"SELECT getServerPort('{parts.scheme}_port')"
                if await server.rows(own_port, QUIET) == [[parts.port]]:
                    name = None  # ports are not mapped, and a balancer may choose any replica
    except TimeoutError:
        raise UnreachableError(f"ClickHouse at {url} does not answer: timed out") from None
    except ClickHouseError as error:
        message = f"ClickHouse at {url} does not tell its {key}: {brief(error)}. {ADVICE}"
        raise UnreachableError(message) from error
    host = parts.hostname or ""
    if ":" in host:
        host = f"[{host}]"
    return NativeAddress(f"{scheme}://{host}:{port}", tls, name)
