"""Notices that the configuration file has changed, however it was replaced."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path

_PERIOD_SECONDS = 0.25
_SETTLE_SECONDS = 0.1


class FileWatcher:
    """It compares content, which works through renames, symlink swaps and network mounts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content: bytes | None = None  # so the first look reports an edit made during start-up
        self._poked = True

    def poke(self) -> None:
        """Report a change even if the content is the same."""
        self._poked = True

    async def changed(self) -> float:
        """Wait for a change, and return a time that is not after it."""
        unchanged_at = time.time()
        while (content := self._read()) == self._content and not self._poked:
            unchanged_at = time.time()
            await asyncio.sleep(_PERIOD_SECONDS)
        while content != self._content:  # an editor may be halfway through writing it
            self._content = content
            await asyncio.sleep(_SETTLE_SECONDS)
            content = self._read()
        self._poked = False
        try:
            return max(unchanged_at, self._path.stat().st_ctime)
        except OSError:
            return unchanged_at

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except OSError:
            return None
