"""What a client's connection is, whatever it speaks: its address, its task and its end."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import math
import re
import socket
import struct
from typing import cast

from hybridproxy.config.server import Limits
from hybridproxy.proxy.errors import ProxyError

BUFFER = 2**19  # in each direction
# How long a draining proxy waits for a request that may already be on its way.
_LAST_CALL_SECONDS = 1.0
_LOOPBACK = re.compile(r"(::ffff:)?127\.|::1$")
_NO_ADDRESS = "0.0.0.0"  # of a client that has gone. With none, a forged one would be the last.


class Client(asyncio.Protocol, abc.ABC):
    """Has no timer of its own: the listener calls `check` a few times a second."""

    def __init__(self, connections: set[Client], limits: Limits) -> None:
        self.limits = limits
        self.last_request = False  # the proxy is draining: the next answer ends the connection
        self.interruption: ProxyError | None = None  # why the proxy cancelled the request
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._lost = False
        self._blocked_since = math.inf  # for the client to read; infinite when not

    @abc.abstractmethod
    async def _serve(self) -> None:
        """Answer the client until the connection should end."""

    @abc.abstractmethod
    def _check_waiting(self, now: float, must_leave: bool) -> None:
        """Enforce the limits on waiting for the client to send. `must_leave` if it is idle."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._socket.set_write_buffer_limits(BUFFER)
        self._set_option(socket.SO_KEEPALIVE, struct.pack("i", 1))
        peer, own = (transport.get_extra_info(end) for end in ("peername", "sockname"))
        self.address = str(peer[0]) if peer else _NO_ADDRESS
        # To ClickHouse too, every loopback address is the local host.
        self.is_local = bool(peer and own and (peer[0] == own[0] or _LOOPBACK.match(peer[0])))
        self._task = self._loop.create_task(self._serve())
        self._task.add_done_callback(self._end)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        if not self._task.cancel():
            self._connections.discard(self)

    def _end(self, _: object) -> None:
        self.close()
        if self._lost:
            self._connections.discard(self)

    def close(self) -> None:
        """Close once the client has read what was written."""
        self._blocked_since = min(self._blocked_since, self._loop.time())
        self._socket.close()

    def write(self, data: bytes) -> None:
        if not self._socket.is_closing():
            self._socket.write(data)

    def pause_writing(self) -> None:
        self._blocked_since = self._loop.time()

    def resume_writing(self) -> None:
        self._blocked_since = math.inf

    def check(self, now: float, draining_since: float | None) -> None:
        """Enforce the time limits."""
        if now - self._blocked_since > self.limits.slow_client_timeout:
            self.reset()
        elif self._socket.is_closing():
            # TLS waits for the client's farewell, which an idle client never sends.
            done = draining_since is not None and not self._socket.get_write_buffer_size()
            if done and now - self._blocked_since > _LAST_CALL_SECONDS:
                self._socket.abort()
        else:
            must_leave = draining_since is not None and now - draining_since > _LAST_CALL_SECONDS
            self._check_waiting(now, must_leave)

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
