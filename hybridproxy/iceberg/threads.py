"""Blocking work that must not outlive the task that asked for it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from hybridproxy.errors import HybridError

T = TypeVar("T")


class StorageError(HybridError):
    """A catalog or a store failed. Only the cause has the details, since they may hold secrets."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"Iceberg's catalog or storage failed ({type(cause).__name__})")
        self.cause = cause


async def in_thread(
    work: Callable[..., T], *arguments: Any, interrupt: Callable[[], None] = lambda: None
) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller waits until the work has stopped."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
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
