"""Reach one server through a load balancer, by the URL `http://balancer:8123#server`.

Each statement goes in a session that exists on that server alone, and demands that it exists. So
any other server refuses the statement before running it, and it is sent again on a new connection.
That holds whether the balancer chooses for each connection or for each request.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from hybridproxy.clickhouse.errors import ClickHouseError, Code, UnreachableError
from hybridproxy.clickhouse.sessions import in_turn
from hybridproxy.clickhouse.settings import ANSWER_SECONDS, QUIET

SERVER_NAME = "concat(hostName(), ':', toString(tcpPort()))"
_TRIES = 100  # a random choice among 8 servers misses one that often once in 600,000 times
_FAILURES = 5  # of the balancer itself, or of other servers behind it
_IDLE_SECONDS = 60
_Chunks = AsyncIterator[bytes]


def pinned_url(balancer: str, server: str) -> str:
    return f"{balancer}#{server}"


def through(balancer: str, urls: Iterable[str]) -> list[str]:
    """The servers that some of these URLs reach through the balancer."""
    prefix = pinned_url(balancer, "")
    return [url.removeprefix(prefix) for url in urls if url.startswith(prefix)]


def is_pinned(url: str) -> bool:
    """Only hybridproxy's own client can use such a URL. Callers' queries go to the balancer."""
    return "#" in url


class Connection(Protocol):
    def stream(
        self, statement: str, settings: Mapping[str, str]
    ) -> contextlib.AbstractAsyncContextManager[_Chunks]: ...

    async def value(self, statement: str, settings: Mapping[str, str]) -> Any: ...

    async def close(self) -> None: ...


@dataclass
class _Line:
    """It carries one statement at a time, as its session does."""

    connection: Connection
    session: str = ""
    used_at: float = -math.inf

    @property
    def settings(self) -> dict[str, str]:
        return {"session_id": self.session, "session_timeout": str(_IDLE_SECONDS)}


class Pin:
    """A caller's own session takes the place of the line's. Its id must be for one server."""

    def __init__(self, url: str, connect: Callable[[str], Connection]) -> None:
        self._balancer, _, self._server = url.partition("#")
        self._connect = connect
        self._lines: list[_Line] = []
        self._idle: list[_Line] = []

    async def close(self) -> None:
        for line in self._lines:
            await line.connection.close()

    @contextlib.asynccontextmanager
    async def stream(self, statement: str, settings: Mapping[str, str]) -> AsyncIterator[_Chunks]:
        if not self._idle:
            self._lines.append(_Line(self._connect(self._balancer)))
            self._idle.append(self._lines[-1])
        line = self._idle.pop()
        send = self._in_own_session if "session_id" in settings else self._in_lines_session
        try:
            async with contextlib.AsyncExitStack() as stack:
                yield await send(line, stack, statement, settings)
        finally:
            self._idle.append(line)

    async def _in_own_session(
        self,
        line: _Line,
        stack: contextlib.AsyncExitStack,
        statement: str,
        settings: Mapping[str, str],
    ) -> _Chunks:
        if settings.get("session_check") != "1":
            await self._open(line.connection, settings)
        return await _send(line.connection, stack, statement, settings)

    async def _in_lines_session(
        self,
        line: _Line,
        stack: contextlib.AsyncExitStack,
        statement: str,
        settings: Mapping[str, str],
    ) -> _Chunks:
        is_fresh = time.monotonic() - line.used_at < _IDLE_SECONDS / 2
        line.used_at = time.monotonic()
        if is_fresh:
            try:
                return await _send(line.connection, stack, statement, {**settings, **line.settings})
            except ClickHouseError as error:
                # The server has restarted, or still runs a statement that was given up.
                if error.code not in (Code.SESSION_NOT_FOUND, Code.SESSION_IS_LOCKED):
                    raise
        line.session, line.used_at = f"hybridproxy-{secrets.token_hex(8)}", -math.inf
        await self._open(line.connection, line.settings)
        line.used_at = time.monotonic()
        return await in_turn(
            lambda: _send(line.connection, stack, statement, {**settings, **line.settings}),
            ANSWER_SECONDS,
        )

    async def _open(self, connection: Connection, settings: Mapping[str, str]) -> None:
        """Open the session on the server, and close it wherever else that has opened it."""
        session = {**QUIET, "session_id": settings["session_id"]}
        session["session_timeout"] = settings.get("session_timeout", str(_IDLE_SECONDS))
        failures = 0
        for _ in range(_TRIES):
            try:
                server = await connection.value(f"SELECT {SERVER_NAME}", session)
            except UnreachableError:
                failures += 1
                if failures == _FAILURES:
                    raise
            else:
                if server == self._server:
                    return
                await in_turn(lambda: _close_session(connection, session), ANSWER_SECONDS)
            await connection.close()
        raise UnreachableError(f"{self._balancer} does not lead to {self._server} at present.")


async def _close_session(connection: Connection, session: Mapping[str, str]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        async for _ in await _send(
            connection, stack, "SELECT 1", {**session, "close_session": "1"}
        ):
            pass


async def _send(
    connection: Connection,
    stack: contextlib.AsyncExitStack,
    statement: str,
    settings: Mapping[str, str],
) -> _Chunks:
    """To whichever server has the session. The result lasts as long as `stack`."""
    checked, tries = {**settings, "session_check": "1"}, 0
    while True:
        try:
            return await stack.enter_async_context(connection.stream(statement, checked))
        except ClickHouseError as error:
            tries += 1
            if error.code != Code.SESSION_NOT_FOUND or tries == _TRIES:
                raise
        await connection.close()
