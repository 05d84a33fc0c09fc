"""One ClickHouse server: its pool of connections, and whether it answers."""

from __future__ import annotations

import asyncio
import functools
import logging
import ssl
from collections import deque
from urllib.parse import urlsplit

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.proxy.upstream import tcp
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.framing import Head
from hybridproxy.proxy.upstream.message import Outgoing

log = logging.getLogger(__name__)

_PING_SECONDS = 3
_MAX_IDLE_SECONDS = 5  # an idle connection holds one of ClickHouse's threads
_PING = Outgoing("GET", b"/ping", b"HTTP/1.1", b"User-Agent: hybridproxy\r\n")


class Collector:
    """Receives a response that the proxy reads itself, and wakes the reader past `limit`."""

    wants_content = True

    def __init__(self, connection: UpstreamConnection, limit: int) -> None:
        self._connection, self._limit = connection, limit

    def progress(self, status_line: bytes, lines: bytes) -> None:
        pass

    def begin(self, head: Head, data: bytes, last: bool) -> None:
        self.more(data, last)

    def more(self, data: bytes, last: bool) -> None:
        if len(self._connection.content) > self._limit:
            self._connection.wake()


class Replica:
    def __init__(self, url: str, tls: ssl.SSLContext | None, is_standby: bool = False) -> None:
        self.url, self.tls, self.is_standby = url, tls, is_standby
        self.healthy = True
        self.is_behind = False  # it is new or has been down, and was not seen to catch up since
        self.running = 0
        parts = urlsplit(url)
        self._address = parts.hostname or "", parts.port or (443 if tls else 80)
        self._host, self._prefix = parts.netloc.encode(), parts.path.encode()
        self._loop = asyncio.get_running_loop()
        self._idle: deque[UpstreamConnection] = deque()
        self._retired = False
        self._missed_pings = 0

    async def connect(self) -> UpstreamConnection:
        """A pooled connection, or a new one. Give it back with `release`."""
        now = self._loop.time()
        while self._idle:
            connection = self._idle.pop()
            if not connection.closed and now < connection.expires:
                return connection
            connection.close()
        protocol = functools.partial(UpstreamConnection, self._host, self._prefix)
        try:
            return await tcp.connect(protocol, self.url, *self._address, self.tls)
        except UnreachableError as error:
            self._mark(False, str(error))
            raise

    def release(self, connection: UpstreamConnection) -> None:
        keep_alive = connection.head.keep_alive if connection.head else 0
        reusable = connection.complete and connection.sent and not connection.closed
        if reusable and keep_alive and not self._retired:
            connection.discard()
            # Well before the server would close it, perhaps under a write that cannot be retried.
            connection.expires = self._loop.time() + min(keep_alive / 2, _MAX_IDLE_SECONDS)
            self._idle.append(connection)
        else:
            connection.close()

    async def fetch(self, request: Outgoing, seconds: float) -> Head | None:
        """Send a request whose outcome is all that matters. None if it had none in time."""
        connection = None
        try:
            async with asyncio.timeout(seconds):
                connection = await self.connect()
                connection.send(request, Collector(connection, 2**16))
                await connection.wait()
                return connection.head
        except (UnreachableError, TimeoutError):
            return None
        finally:
            if connection:
                self.release(connection)

    async def check(self) -> None:
        now = self._loop.time()
        while self._idle and self._idle[0].expires < now:
            self._idle.popleft().close()
        head = await self.fetch(_PING, _PING_SECONDS)
        if head and head.status < 500:
            self._missed_pings = 0
            self._mark(True, f"ClickHouse at {self.url} answers again")
        else:
            self._missed_pings += 1
            if self._missed_pings > 1:
                self._mark(False, f"ClickHouse at {self.url} does not answer /ping")

    def retire(self) -> None:
        """Running queries keep their connections until they end."""
        self._retired = True
        while self._idle:
            self._idle.pop().close()

    def _mark(self, healthy: bool, message: str) -> None:
        if healthy != self.healthy:
            self.healthy, self.is_behind = healthy, True
            log.log(logging.INFO if healthy else logging.WARNING, "%s.", message)
