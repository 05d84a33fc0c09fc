"""One ClickHouse server: its pool of connections, and whether it answers."""

from __future__ import annotations

import asyncio
import logging
import os
import ssl
from collections import deque
from urllib.parse import urlsplit

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.framing import Head
from hybridproxy.proxy.upstream.outgoing import Outgoing

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_PING_SECONDS = 3
_MAX_IDLE_SECONDS = 5  # an idle connection holds one of ClickHouse's threads
_PING = Outgoing("GET", b"/ping", b"HTTP/1.1", b"User-Agent: hybridproxy\r\n")


class Collector:
    """Receives a response that the proxy reads itself, and wakes the reader past `limit`."""

    wants_content = True

    def __init__(self, link: UpstreamConnection, limit: int) -> None:
        self._link, self._limit = link, limit

    def progress(self, status_line: bytes, lines: bytes) -> None:
        pass

    def begin(self, head: Head, data: bytes, last: bool) -> None:
        self.more(data, last)

    def more(self, data: bytes, last: bool) -> None:
        if len(self._link.content) > self._limit:
            self._link.wake()


class Replica:
    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        self.url, self.tls = url, tls
        self.healthy = True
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
            link = self._idle.pop()
            if not link.closed and now < link.expires:
                return link
            link.close()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, link = await self._loop.create_connection(
                    lambda: UpstreamConnection(self._host, self._prefix),
                    *self._address,
                    ssl=self.tls,
                )
        except OSError as error:
            message = f"ClickHouse at {self.url} does not answer: {_cause(error)}"
            self._mark(False, message)
            raise UnreachableError(message) from error
        return link

    def release(self, link: UpstreamConnection) -> None:
        keep_alive = link.head.keep_alive if link.head else 0
        if link.complete and link.sent and keep_alive and not link.closed and not self._retired:
            link.discard()
            # Well before the server would close it, perhaps under a write that cannot be retried.
            link.expires = self._loop.time() + min(keep_alive / 2, _MAX_IDLE_SECONDS)
            self._idle.append(link)
        else:
            link.close()

    async def fetch(self, request: Outgoing, seconds: float) -> Head | None:
        """Send a request whose outcome is all that matters. None if it had none in time."""
        link = None
        try:
            async with asyncio.timeout(seconds):
                link = await self.connect()
                link.send(request, Collector(link, 2**16))
                await link.wait()
                return link.head
        except (UnreachableError, TimeoutError):
            return None
        finally:
            if link:
                self.release(link)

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
            self.healthy = healthy
            log.log(logging.INFO if healthy else logging.WARNING, "%s.", message)


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused ({error.verify_message}); see upstream.ca_file"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or ("timed out" if isinstance(error, TimeoutError) else "it hung up")
