"""A client's connection: aiohttp parses it, and the relay answers straight on its transport."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import struct
from collections.abc import Awaitable, Callable

from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.web_protocol import _ErrInfo

from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors
from hybridproxy.proxy.errors import ProxyError

Handler = Callable[["Connection", RawRequestMessage, StreamReader], Awaitable[None]]

_MAX_HEADERS = 1024
_WRITE_BUFFER = 2**19
_LARGE_PIECE, _READ_SIZE = 2**15, 2**18
_LINGER_SECONDS = 30
# How long a draining proxy waits for a request that may already be on its way.
_LAST_CALL_SECONDS = 1.0


class Connection(web.RequestHandler):
    """Has no timer of its own: the listener calls `check` a few times a second."""

    def __init__(self, manager: web.Server, handler: Handler, limits: Limits) -> None:
        super().__init__(
            manager,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=0,
            auto_decompress=False,
            max_line_size=limits.max_header_size,
            max_field_size=limits.max_header_size,
            max_headers=_MAX_HEADERS,
        )
        self.limits = limits
        self.reusable = True  # whether another request may follow this one
        self.last_request = False  # the proxy is draining: the next answer ends the connection
        self.producer: asyncio.ReadTransport | None = None  # held back while the client is slow
        self.interruption: ProxyError | None = None  # why the proxy cancelled the request
        self._handler = handler
        self._payload: StreamReader | None = None  # of the request being served
        self._unparsed = 0  # bytes of a next request whose headers have not ended
        self._waiting_since = self._loop.time()  # for the client to send; infinite when not
        self._blocked_since = math.inf  # the same for the client to read

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert self.transport
        self.transport.set_write_buffer_limits(_WRITE_BUFFER)
        self.address = str((self.peername or ("",))[0]).encode()
        self._socket = self.transport  # aiohttp forgets its own before the last bytes are out

    def data_received(self, data: bytes) -> None:
        payload = self._messages[-1][1] if self._messages else self._payload
        in_body = payload is not None and not payload.is_eof()
        parsed = self._request_count
        super().data_received(data)
        if self._request_count != parsed:
            self._unparsed = 0
            if isinstance(last := self._messages[-1][0], _ErrInfo):
                self._close = True  # ignore what follows
                if payload and in_body:
                    payload.set_exception(self._explain(last))
        elif not in_body and data and not self._close:
            if not self._unparsed and self._waiter:
                self._waiting_since = self._loop.time()
            self._unparsed += len(data)
            if self._unparsed > self.limits.max_header_size:
                self._fail(errors.headers_too_large(self.limits.max_header_size))

    async def start(self) -> None:
        """Stands in for aiohttp's loop, to spare a task and three objects for each request."""
        try:
            while self.reusable:
                if self._paused:  # it sends further requests without reading the answers
                    await self._drain_helper()
                if not self._messages:
                    self._waiting_since = self._loop.time()
                    self._waiter = self._loop.create_future()
                    await self._waiter
                self._waiter, self._waiting_since = None, math.inf
                await self._serve_next()
            await self._linger()
        finally:
            self._blocked_since = min(self._blocked_since, self._loop.time())
            self.force_close()

    async def _serve_next(self) -> None:
        message, self._payload = self._messages.popleft()
        if self._parser:
            self._parser.message_consumed()
        if self._buffer_paused and len(self._messages) <= self._msg_queue_resume_size:
            self._resume_reading_if_drained()
        if isinstance(message, _ErrInfo):
            self._refuse(self._explain(message))
        elif _size(message) > self.limits.max_header_size:
            self._refuse(errors.headers_too_large(self.limits.max_header_size))
        else:
            if message.should_close or message.version < (1, 1) or self._upgraded:
                self.reusable = False
            await self._handler(self, message, self._payload)
            if not self._payload.is_eof():
                self.reusable = False

    async def receive(self, payload: StreamReader) -> bytes:
        """The next piece of a request's body, or nothing at its end."""
        if payload._buffer and (size := len(payload._buffer[0])) >= _LARGE_PIECE:
            return payload.read_nowait(size)  # `readany` would copy them all into one
        self._waiting_since = self._loop.time()
        try:
            return await payload.read(_READ_SIZE)
        finally:
            self._waiting_since = math.inf

    def write(self, data: bytes) -> None:
        if not self._socket.is_closing():
            self._socket.write(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked_since = self._loop.time()
        if self.producer:
            self.producer.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._blocked_since = math.inf
        if self.producer and not self.producer.is_closing():
            self.producer.resume_reading()

    def check(self, now: float, draining_since: float | None) -> None:
        """Enforce the time limits."""
        patience = self.limits.slow_client_timeout
        if now - self._blocked_since > patience:
            self.reset()
        elif self._socket.is_closing():
            # TLS waits for the client's farewell, which an idle client never sends.
            done = draining_since is not None and not self._socket.get_write_buffer_size()
            if done and now - self._blocked_since > _LAST_CALL_SECONDS:
                self._socket.abort()
        elif self._waiter and not self._unparsed:
            if now - self._waiting_since > self.limits.idle_timeout or (
                draining_since is not None and now - draining_since > _LAST_CALL_SECONDS
            ):
                self.force_close()
        elif now - self._waiting_since > patience:
            self._waiting_since = math.inf
            if self._waiter:
                self._fail(errors.too_slow(patience))
            elif self._payload:
                self._payload.set_exception(errors.too_slow(patience))

    def interrupt(self, why: ProxyError) -> None:
        self.interruption = why
        if self._task_handler:
            self._task_handler.cancel()

    def reset(self) -> None:
        """Close so that the client sees an error, not an end."""
        with contextlib.suppress(OSError, AttributeError):
            raw = self._socket.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.abort()

    def _fail(self, error: ProxyError) -> None:
        """Refuse the request whose headers are arriving, once those before it are answered."""
        self._close = True
        self._messages.append((_ErrInfo(error.status, error, ""), StreamReader(self, 1)))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _explain(self, problem: _ErrInfo) -> ProxyError:
        if isinstance(problem.exc, ProxyError):
            return problem.exc
        if isinstance(problem.exc, LineTooLong):
            return errors.headers_too_large(self.limits.max_header_size)
        # The rest of the parser's message quotes the request, which may hold a password.
        return errors.malformed(problem.message.partition(":")[0].partition("\n")[0][:80])

    def _refuse(self, error: ProxyError) -> None:
        self.reusable, self._close = False, True
        body = errors.body(error)
        head = errors.status_line(error) + errors.headers(error)
        self.write(b"%bContent-Length: %d\r\nConnection: close\r\n\r\n%b" % (head, len(body), body))

    async def _linger(self) -> None:
        """Closing on a client that is still sending would wipe out the answer before it is read."""
        unread = self._close or not (self._payload is None or self._payload.is_eof())
        if unread and not self._socket.is_closing():
            self._close = True  # from now on aiohttp drops what arrives
            self._socket.resume_reading()
            if self._socket.can_write_eof():
                self._socket.write_eof()
            await asyncio.sleep(min(_LINGER_SECONDS, self.limits.slow_client_timeout))


def _size(message: RawRequestMessage) -> int:
    size = len(message.path)
    for name, value in message.raw_headers:
        size += len(name) + len(value) + 4
    return size
