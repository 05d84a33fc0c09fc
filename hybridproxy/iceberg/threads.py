"""PyIceberg blocks, so the event loop calls it in threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from hybridproxy.errors import HybridError

T = TypeVar("T")


class StorageError(HybridError):
    """A catalog or a store failed. Only the cause has the details, since they may hold secrets."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"Iceberg's catalog or storage failed ({type(cause).__name__})")
        self.cause = cause


def start(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(_started(work))


def within(seconds: float, work: Callable[[], T]) -> T:
    """Blocks for no longer than that. Work that is given up may still take effect."""
    result = _started(work)
    if not wait([result], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return result.result()


def _started(work: Callable[[], T]) -> Future[T]:
    """In a daemon thread, since a call to storage that is down must not hold up the exit."""
    result: Future[T] = Future()

    def run() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return result


async def in_thread(
    work: Callable[..., T], *arguments: Any, interrupt: Callable[[], None] = lambda: None
) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller waits until the work has stopped."""
    running = start(lambda: work(*arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        interrupt()
        with contextlib.suppress(Exception):
            await running
        raise
    except HybridError:
        raise
    except Exception as error:  # each catalog and each store has its own kinds
        raise StorageError(error) from error
