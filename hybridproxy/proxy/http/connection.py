"""A client's connection: its requests in turn, its flow control and its time limits."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable

from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors
from hybridproxy.proxy.client import BUFFER, Client
from hybridproxy.proxy.http import error_response
from hybridproxy.proxy.http.parser import HttpMessage, RequestParser

Handler = Callable[["Connection", HttpMessage], Awaitable[None]]

_MAX_PIPELINED = 8
_LINGER_SECONDS = 30


class Connection(Client):
    def __init__(self, handler: Handler, connections: set[Client], limits: Limits) -> None:
        super().__init__(connections, limits)
        self.reusable = True  # whether another request may follow this one
        self.producer: asyncio.ReadTransport | None = None  # held back while the client is slow
        self._handler = handler
        self._parser = RequestParser()
        self._serving = self._paused = False
        self._waiter: asyncio.Future[None] | None = None
        self._waiting_since = math.inf  # for the client to send; infinite when not

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser.close()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        parser = self._parser
        if parser.stopped:
            return
        if not (self._serving or parser.unparsed) and self._waiter:
            self._waiting_since = self._loop.time()  # no longer idle: a head has begun
        parser.feed(data, self.limits.max_header_size)
        if parser.arriving.buffered > BUFFER or len(parser.queue) > _MAX_PIPELINED:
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
            head = error_response.status_line(refusal) + error_response.headers(refusal)
            body = error_response.body(refusal)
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

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.producer:
            self.producer.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.producer and not self.producer.is_closing():
            self.producer.resume_reading()
        if not self._serving:
            self._wake()

    def _check_waiting(self, now: float, must_leave: bool) -> None:
        patience, waited = self.limits.slow_client_timeout, now - self._waiting_since
        if waited >= 0 and not (self._serving or self._parser.unparsed):
            if waited > self.limits.idle_timeout or must_leave:
                self.close()
        elif waited > patience:
            self._parser.fail(errors.too_slow(patience))
            self._wake()
