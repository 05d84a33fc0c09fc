"""Flow control for a connection that a task reads and writes."""

from __future__ import annotations

import asyncio
from collections import deque

from hybridproxy.proxy.client import BUFFER
from hybridproxy.proxy.native.wire import ClosedError


class Inbox:
    """What has arrived and is not yet read. The sender is held back while it is full."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.closed = False
        self._transport = transport
        self._pieces: deque[bytes] = deque()
        self._size = 0
        self._paused = False
        self._waiter: asyncio.Future[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def put(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > BUFFER and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        """Until a piece arrives, the connection ends, or `wake` is called."""
        if not self._pieces and not self.closed:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    async def get(self) -> bytes:
        while not self._pieces:
            if self.closed:
                raise ClosedError("the connection was closed")
            await self.wait()
        piece = self._pieces.popleft()
        self._size -= len(piece)
        if self._paused and self._size <= BUFFER // 2 and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
        return piece
