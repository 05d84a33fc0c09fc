"""A connection to ClickHouse. It hands the response on from its callbacks, with no task between."""

from __future__ import annotations

import asyncio
import re
from typing import Protocol, cast

from hybridproxy.proxy.upstream import framing, tcp
from hybridproxy.proxy.upstream.framing import Head
from hybridproxy.proxy.upstream.message import Outgoing

_PROGRESS = re.compile(rb"(?:X-ClickHouse-Progress: [^\r]*\r\n)+")
_MAX_HEAD = 2**24
_GATHER_SIZE, _GATHER_SECONDS = 2**14, 0.005
_WRITE_BUFFER = 2**20

_gathering: set[UpstreamConnection] = set()  # one timer serves them all


def _flush_all() -> None:
    while _gathering:
        _gathering.pop().flush()


class Receiver(Protocol):
    wants_content: bool  # whether the connection should collect the body, without its framing

    def progress(self, status_line: bytes, lines: bytes) -> None:
        """Progress headers, which come while the query runs, ahead of the other headers."""

    def begin(self, head: Head, data: bytes, last: bool) -> None: ...

    def more(self, data: bytes, last: bool) -> None: ...


class UpstreamConnection(asyncio.Protocol):
    def __init__(self, host: bytes, prefix: bytes) -> None:
        self._host, self._prefix = host, prefix
        self._loop = asyncio.get_running_loop()
        self.expires = 0.0  # while it lies in the pool
        self.closed = False
        self.receiver: Receiver | None = None
        self.head: Head | None = None
        self.complete = False  # the whole response has come
        self.sent = False  # the whole request has gone
        self._awaited = False  # whether a response is due
        self._bodiless = False
        self._status_line = b""
        self._unparsed = b""
        self._gathers = True  # only chunked framing shows its end without being parsed
        self._gathered = b""
        self._held = False
        self._body: framing.Chunks | framing.Counted | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None

    def send(self, request: Outgoing, receiver: Receiver) -> None:
        self.receiver = receiver
        self.head = None
        self.complete = False
        self.sent = request.stream is None
        self._body = None
        self._awaited = True
        self._bodiless = request.method == "HEAD"
        self._status_line = b""
        head = b"%b %b%b %b\r\nHost: %b\r\n%b\r\n" % (
            request.method.encode(),
            self._prefix,
            request.target,
            request.version,
            self._host,
            request.headers,
        )
        self._write([head, *request.body])

    async def upload(self, request: Outgoing) -> None:
        """Send the streamed body, as fast as ClickHouse takes it."""
        assert request.stream
        async for piece in request.stream:
            if self.closed:
                return
            if piece:
                self._write(
                    [b"%x\r\n" % len(piece), piece, b"\r\n"] if request.chunked else [piece]
                )
            if self._writable:
                await self._writable
        if request.chunked:
            self._write([b"0\r\n\r\n"])
        self.sent = True

    def _write(self, pieces: list[bytes]) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(pieces)

    @property
    def ended(self) -> bool:
        return self.complete or self.closed

    @property
    def content(self) -> bytearray:
        return (self._body and self._body.content) or bytearray()

    def wait(self) -> asyncio.Future[None]:
        """Until the response has ended, or `wake` is called."""
        self._waiter = self._loop.create_future()
        if self.complete or self.closed:
            self._waiter.set_result(None)
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def hold(self) -> None:
        """Hand nothing on until `resume` or `discard`."""
        self._held = True

    def resume(self) -> None:
        self._held = False
        if not self.transport.is_closing():
            self.transport.resume_reading()
        self.flush()

    def discard(self) -> None:
        """Read the rest of the response to no purpose but to learn when it ends."""
        self.receiver = None
        if self._body:
            self._body.content = None
        self.resume()

    def close(self) -> None:
        self.closed, self._gathered = True, b""
        self.transport.abort()
        self.wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_WRITE_BUFFER)
        tcp.keep_alive(transport)

    def data_received(self, data: bytes) -> None:
        # ClickHouse sends even the shortest answer in nine packets. Handling them as one
        # spares the proxy and the client most of their system calls.
        if self._gathered:
            data = self._gathered + data
        if self._held:
            self._gathered = data
            self.transport.pause_reading()
        elif len(data) < _GATHER_SIZE and self._gathers and not data.endswith(b"0\r\n\r\n"):
            self._gathered = data
            if not _gathering:
                self._loop.call_later(_GATHER_SECONDS, _flush_all)
            _gathering.add(self)
        else:
            self._handle(data)

    def flush(self) -> None:
        if self._gathered and not self._held:
            self._handle(self._gathered)

    def _handle(self, data: bytes) -> None:
        self._gathered = b""
        try:
            if not self._awaited:
                raise ValueError("nothing was asked")
            if self._body is None:
                self._read_head(self._unparsed + data)
            else:
                self.complete = self._body.ends_in(data)
                if self.receiver:
                    self.receiver.more(data, self.complete)
        except ValueError:
            self.close()
        if self.complete:
            self._awaited = False
            self.wake()

    def _read_head(self, data: bytes) -> None:
        known, end = len(self._status_line), data.find(b"\r\n\r\n")
        if end < 0:
            self._pass_progress(data)
            return
        self._unparsed = b""
        head = framing.parse_head(data[: end + 2])
        if known:
            head = head._replace(lines=head.lines[known:])
        self.head = head
        self._gathers = head.chunked
        data = data[end + 4 :]
        keep = bool(self.receiver and self.receiver.wants_content)
        if self._bodiless or head.status in (204, 304):
            self._body, data = framing.Counted(0, keep), b""
        elif head.chunked:
            self._body = framing.Chunks(keep)
        else:
            self._body = framing.Counted(head.length, keep)
        self.complete = self._body.ends_in(data)
        if self.receiver:
            self.receiver.begin(head, data, self.complete)

    def _pass_progress(self, data: bytes) -> None:
        start = data.find(b"\n") + 1
        if found := _PROGRESS.match(data, start):
            self._status_line = data[:start]
            data = self._status_line + data[found.end() :]
            if self.receiver:
                self.receiver.progress(self._status_line, found[0])
        if len(data) > _MAX_HEAD or not b"HTTP/".startswith(data[:5]):
            raise ValueError("not HTTP")
        self._unparsed = data

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.flush()
        until_close = isinstance(self._body, framing.Counted) and self._body.remaining is None
        self.complete = self.complete or (until_close and exc is None and not self.closed)
        self.closed = True
        self.resume_writing()
        self.wake()
