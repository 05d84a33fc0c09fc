"""A client's connection: its requests in turn, its flow control and its time limits."""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import cast

from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.frontend.parser import HttpMessage, RequestParser

Handler = Callable[["Connection", HttpMessage], Awaitable[None]]

_BUFFER = 2**19  # in each direction
_MAX_PIPELINED = 8
_LINGER_SECONDS = 30
# How long a draining proxy waits for a request that may already be on its way.
_LAST_CALL_SECONDS = 1.0
_LOOPBACK = re.compile(r"(::ffff:)?127\.|::1$")
_NO_ADDRESS = b"0.0.0.0"  # of a client that has gone. With none, a forged one would be the last.


class Connection(asyncio.Protocol):
    """Has no timer of its own: the listener calls `check` a few times a second."""

    def __init__(self, connections: set[Connection], handler: Handler, limits: Limits) -> None:
        self.limits = limits
        self.reusable = True  # whether another request may follow this one
        self.last_request = False  # the proxy is draining: the next answer ends the connection
        self.producer: asyncio.ReadTransport | None = None  # held back while the client is slow
        self.interruption: ProxyError | None = None  # why the proxy cancelled the request
        self._connections, self._handler = connections, handler
        self._loop = asyncio.get_running_loop()
        self._serving = self._paused = self._lost = False
        self._waiter: asyncio.Future[None] | None = None
        self._waiting_since = math.inf  # for the client to send; infinite when not
        self._blocked_since = math.inf  # the same for the client to read

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._socket.set_write_buffer_limits(_BUFFER)
        self._set_option(socket.SO_KEEPALIVE, struct.pack("i", 1))
        peer, own = (transport.get_extra_info(end) for end in ("peername", "sockname"))
        self.address = str(peer[0]).encode() if peer else _NO_ADDRESS
        # To ClickHouse too, every loopback address is the local host.
        self.is_local = bool(peer and own and (peer[0] == own[0] or _LOOPBACK.match(peer[0])))
        self._parser = RequestParser()
        self._task = self._loop.create_task(self._serve())
        self._task.add_done_callback(self._end)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._parser.close()
        if not self._task.cancel():
            self._connections.discard(self)

    def _end(self, _: object) -> None:
        self._close()
        if self._lost:
            self._connections.discard(self)

    def _close(self) -> None:
        self._blocked_since = min(self._blocked_since, self._loop.time())
        self._socket.close()

    def data_received(self, data: bytes) -> None:
        parser = self._parser
        if parser.stopped:
            return
        if not (self._serving or parser.unparsed) and self._waiter:
            self._waiting_since = self._loop.time()  # no longer idle: a head has begun
        parser.feed(data, self.limits.max_header_size)
        if parser.arriving.buffered > _BUFFER or len(parser.queue) > _MAX_PIPELINED:
            self._paused = True
            self._socket.pause_reading()
        if self._serving or parser.queue:
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _wait(self, for_data: bool = True) -> None:
        if for_data:
            self._resume_reading()
            self._waiting_since = self._loop.time()
        waiter = self._waiter = self._loop.create_future()
        try:
            await waiter
        finally:
            if self._waiter is waiter:  # a cancelled upload may end after its request
                self._waiter, self._waiting_since = None, math.inf

    def _resume_reading(self) -> None:
        if self._paused and not self._socket.is_closing():
            self._paused = False
            self._socket.resume_reading()

    async def _serve(self) -> None:
        parser = self._parser
        while self.reusable:
            if self._blocked_since < math.inf:  # it asks on without reading the answers
                await self._wait(for_data=False)
            elif not parser.queue:
                await self._wait()
            else:
                await self._answer(parser.queue.popleft())
        # Closing on a client that is still sending would wipe out the answer before it is read.
        if (parser.stopped or parser.arriving.method) and not self._socket.is_closing():
            parser.stopped = True
            self._resume_reading()
            if self._socket.can_write_eof():
                self._socket.write_eof()
            await asyncio.sleep(min(_LINGER_SECONDS, self.limits.slow_client_timeout))

    async def _answer(self, message: HttpMessage) -> None:
        self._serving, self.reusable = True, message.keep_alive
        if message.error:
            refusal, self.reusable = message.error, False
            head, body = errors.status_line(refusal) + errors.headers(refusal), errors.body(refusal)
            head += b"Content-Length: %d\r\nConnection: close\r\n\r\n" % len(body)
            self.write(head + body)
            return
        if not self._parser.queue:
            self._resume_reading()  # or it would go unnoticed that the client leaves
        await self._handler(self, message)
        self._serving, self.reusable = False, self.reusable and message.ended

    async def receive(self, message: HttpMessage) -> bytes:
        """The next piece of a request's body, or nothing at its end."""
        while not (message.pieces or message.ended or message.error):
            await self._wait()
        if message.error:
            raise message.error
        return message.take()

    def write(self, data: bytes) -> None:
        if not self._socket.is_closing():
            self._socket.write(data)

    def pause_writing(self) -> None:
        self._blocked_since = self._loop.time()
        if self.producer:
            self.producer.pause_reading()

    def resume_writing(self) -> None:
        self._blocked_since = math.inf
        if self.producer and not self.producer.is_closing():
            self.producer.resume_reading()
        if not self._serving:
            self._wake()

    def check(self, now: float, draining_since: float | None) -> None:
        """Enforce the time limits."""
        patience, waited = self.limits.slow_client_timeout, now - self._waiting_since
        if now - self._blocked_since > patience:
            self.reset()
        elif self._socket.is_closing():
            # TLS waits for the client's farewell, which an idle client never sends.
            done = draining_since is not None and not self._socket.get_write_buffer_size()
            if done and now - self._blocked_since > _LAST_CALL_SECONDS:
                self._socket.abort()
        elif waited >= 0 and not (self._serving or self._parser.unparsed):
            if waited > self.limits.idle_timeout or (
                draining_since is not None and now - draining_since > _LAST_CALL_SECONDS
            ):
                self._close()
        elif waited > patience:
            self._parser.fail(errors.too_slow(patience))
            self._wake()

    def interrupt(self, why: ProxyError) -> None:
        self.interruption = why
        self._task.cancel()

    def reset(self) -> None:
        """Close so that the client sees an error, not an end."""
        self._set_option(socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.abort()

    def _set_option(self, option: int, value: bytes) -> None:
        with contextlib.suppress(OSError, AttributeError):  # it may be closed already
            self._socket.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, value)
