"""A wait for work that ClickHouse does in the background. It says what for, and has an end."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from hybridproxy.errors import HybridError


class Pending(NamedTuple):
    awaited: str  # follows "Waiting for"
    state: object  # another one is progress
    is_running: bool  # so is this


async def wait_while(
    look: Callable[[], Awaitable[Pending | None]],
    say: Callable[[str], None],
    *,
    standstill: float,
    seconds: float,
    advice: str,
) -> None:
    """Look until nothing is pending. Raises after `seconds`, or `standstill` without progress."""
    began = moved_at = time.monotonic()
    pause, before, said = 0.02, None, ""
    while pending := await look():
        now = time.monotonic()
        if pending.state != before or pending.is_running:
            before, moved_at = pending.state, now
        if now - moved_at > standstill or now - began > seconds:
            raise HybridError(f"Waited {now - began:.0f} s for {pending.awaited}. {advice}")
        if now - began > 1 and pending.awaited != said:
            say(f"Waiting for {pending.awaited}")
            said = pending.awaited
        pause = min(pause * 1.5, 1)
        await asyncio.sleep(pause)
