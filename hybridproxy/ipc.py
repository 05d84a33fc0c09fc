"""Start a module in a process of its own, and exchange messages over a private socket pair."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any, Self

_SIZE_BYTES = 4


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_SIZE_BYTES) + data


def read_blocking(end: socket.socket) -> Any:
    size = int.from_bytes(end.recv(_SIZE_BYTES, socket.MSG_WAITALL))
    return pickle.loads(end.recv(size, socket.MSG_WAITALL))


@functools.cache
def inherited_socket() -> socket.socket:
    """In a process that `spawn` started, its end of the pair."""
    return socket.socket(fileno=int(sys.argv[1]))


class IpcConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def messages(self) -> AsyncIterator[Any]:
        """Ends when the other process does."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))
                yield pickle.loads(await self._reader.readexactly(size))

    async def aclose(self) -> None:
        self._writer.close()
        await asyncio.gather(self._writer.wait_closed(), return_exceptions=True)


@contextlib.asynccontextmanager
async def spawn(
    module: str, *descriptors: int, new_session: bool = False
) -> AsyncIterator[tuple[asyncio.subprocess.Process, IpcConnection]]:
    """The process inherits `descriptors`, and is killed when the block ends."""
    near, far = socket.socketpair()
    with far:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module, str(far.fileno())),
            pass_fds=(far.fileno(), *descriptors),
            start_new_session=new_session,
        )
    try:
        async with contextlib.aclosing(await IpcConnection.over(near)) as connection:
            yield process, connection
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
