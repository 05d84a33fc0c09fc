"""Accepts clients, watches their time limits, and lets them finish at shutdown."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable

from hybridproxy.config.server import Limits, ServerKeys
from hybridproxy.proxy import errors
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.sockets import BACKLOG

_CHECK_SECONDS = 0.25
_KILL_SECONDS = 3  # for the queries that outlast the drain to be killed

# Makes the connection of a client of one protocol, which keeps itself in the set while it is open.
FrontEnd = Callable[[set[Client], Limits], Client]


class Listener:
    def __init__(self, config: ServerKeys) -> None:
        self._limits = config.limits
        self._tls = config.tls.context() if config.tls else None
        self._connections: set[Client] = set()
        self._servers: list[asyncio.Server] = []
        self._draining_since: float | None = None

    def apply(self, limits: Limits) -> None:
        self._limits = limits
        for connection in list(self._connections):
            connection.limits = limits

    async def open(self, listening: socket.socket, front_end: FrontEnd) -> None:
        def connect() -> Client:
            connection = front_end(self._connections, self._limits)
            connection.last_request = self._draining_since is not None
            return connection

        server = await asyncio.get_running_loop().create_server(
            connect,
            sock=listening,
            backlog=BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._limits.slow_client_timeout if self._tls else None,
        )
        self._servers.append(server)

    async def watch(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            now = loop.time()
            for connection in list(self._connections):
                connection.check(now, self._draining_since)

    async def drain(self, seconds: float, hurry: asyncio.Event) -> None:
        """Take no new connection, and wait for the open ones. `watch` must still be running."""
        self._draining_since = asyncio.get_running_loop().time()
        for server in self._servers:
            server.close()
        for connection in list(self._connections):
            connection.last_request = True
        await self._emptied(seconds, hurry)
        for connection in list(self._connections):
            connection.interrupt(errors.shutting_down())
        await self._emptied(_KILL_SECONDS, asyncio.Event())
        for connection in list(self._connections):
            connection.reset()

    async def _emptied(self, seconds: float, hurry: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while self._connections and loop.time() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)
