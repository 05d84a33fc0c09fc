"""What the main process and a further worker tell each other, over a private socket pair."""

from __future__ import annotations

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

from hybridproxy.config.schema import Config
from hybridproxy.observability.telemetry import QueryRecord


class Start(NamedTuple):
    config_path: Path
    config: Config  # the last good one: the file may be broken by now
    number: int
    workers: int
    listening: int  # file descriptors, inherited
    counters: int


class Report(NamedTuple):
    records: list[QueryRecord]
    cache_bytes: int
    cache_entries: int


class SessionMoved(NamedTuple):
    session: bytes
    url: str


Message = Start | Report | SessionMoved | Literal["reload", "stop"]


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.writelines([len(data).to_bytes(4), data])

    async def messages(self) -> AsyncIterator[Message]:
        """Ends when the other process does."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                yield pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return

    async def close(self) -> None:
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)
