"""A mover in a process that a proxy has started: it neither stalls the proxy nor leaves its
memory behind. It receives its orders, and sends events back."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from hybridproxy import ipc
from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.errors import HybridError
from hybridproxy.mover.progress import Progress

_messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
_writing = threading.Lock()


class Events(Progress):
    def step(self, text: str, rows: int = 0) -> None:
        tell(step=text, rows=rows)

    def advance(self, rows: int) -> None:
        tell(advance=rows)

    def note(self, text: str) -> None:
        tell(note=text)


def tell(**event: object) -> None:
    with _writing:
        ipc.inherited_socket().sendall(ipc.frame(event))


async def next_message() -> Any:
    return await asyncio.to_thread(_messages.get)


def main(work: Callable[..., Coroutine[Any, Any, dict[str, object]]], niceness: int = 0) -> None:
    """Calls `work` with each set of orders in turn, and tells how it has ended."""
    threading.Thread(target=_listen_until_the_proxy_ends, daemon=True).start()
    os.nice(niceness)
    while True:
        try:
            tell(ended=asyncio.run(work(*_messages.get())))
        except BusyError:
            tell(ended={})  # another proxy is at it
        except HybridError as error:
            tell(ended={"error": str(error)})


def _listen_until_the_proxy_ends() -> None:
    try:
        while True:
            _messages.put(ipc.read_blocking(ipc.inherited_socket()))
    finally:
        os._exit(1)
