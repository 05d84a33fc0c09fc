"""The latest commit of an Iceberg segment, and the snapshot that a cache may rely on."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from hybridproxy.config.tables import IcebergRef
from hybridproxy.iceberg.commits import Commits, IcebergError
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import Column, Snapshot
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition

_TRUSTED_SECONDS = 2
_DAY = 86_400_000_000
# Stored values outside these bounds do not survive the cast.
_BOUNDS = {"Date": (0, 65_535 * _DAY), "DateTime": (0, (2**32 - 1) * 1_000_000)}


class LatestCommit:
    def __init__(self, reference: IcebergRef) -> None:
        self.reference = reference
        self.commit: Commit | None = None
        self.failing = False
        self.checked_at = self.wanted_at = self._asked_at = -math.inf
        self._checking: asyncio.Task[None] | None = None
        self._vouched: Definition | None = None
        self._snapshot: Snapshot | None = None

    def confirm(self, definition: Definition, asked_at: float) -> bool:
        """The catalog has just named the same commit. False if `check` is needed all the same."""
        if self.failing or self._vouched is not definition:
            return False
        self._asked_at = max(self._asked_at, asked_at)
        return True

    def start(
        self, commits: Commits, definition: Definition, changed: Callable[[], None]
    ) -> asyncio.Task[None]:
        """After the check that is under way, which may have asked too early."""
        earlier = self._checking if self._checking and not self._checking.done() else None

        async def check() -> None:
            if earlier:
                await asyncio.wait([earlier])
            before = self.location, self.failing
            await self.check(commits, definition)
            if before != (self.location, self.failing):
                changed()

        if earlier and time.monotonic() - self.checked_at > 0.5:
            return earlier  # it hangs, and more would only pile up behind it
        self.checked_at, self._checking = time.monotonic(), asyncio.create_task(check())
        return self._checking

    async def check(self, commits: Commits, definition: Definition) -> None:
        """`definition` was published before this look, so the commit is new enough for it."""
        asked_at = time.monotonic()
        try:
            commit = await commits.current(self.reference)
        except IcebergError:
            self.failing = True
            return
        if asked_at < self._asked_at:
            return
        if commit is not self.commit or definition is not self._vouched:
            fields = next(s.fields for s in definition.segments if s.iceberg == self.reference)
            self._snapshot = (
                _in_types_of(commit.named(fields), definition.columns) if commit else None
            )
        self.commit, self.failing = commit, False
        self._asked_at, self._vouched = asked_at, definition

    @property
    def location(self) -> str | None:
        return self.commit.snapshot.metadata_location if self.commit else None

    def snapshot(self, definition: Definition) -> Snapshot | None:
        recent = time.monotonic() - self._asked_at < _TRUSTED_SECONDS
        return self._snapshot if recent and self._vouched is definition else None


def _in_types_of(commit: Commit, columns: tuple[Column, ...]) -> Snapshot:
    """With spans only where they hold for the hybrid table's column too."""
    kinds = {c.name: parse_type(c.type).core for c in columns if c.default_kind != "ALIAS"}

    def kept(spans: Mapping[str, tuple[int, int]]) -> Iterator[tuple[str, tuple[int, int]]]:
        for name, (low, high) in spans.items():
            kind = kinds.get(name)
            if kind and (kind.is_date if name in commit.dates else kind.is_time):
                least, greatest = _BOUNDS.get(kind.name, (low, high))
                tick = 10 ** max(6 - kind.scale, 0)
                if least <= low and high <= greatest:
                    # A cast cuts the finer digits off, which rounds up before 1970.
                    yield name, (low - low % tick, high + (-high % tick if high < 0 else 0))

    files = tuple(replace(file, spans=dict(kept(file.spans))) for file in commit.snapshot.files)
    return replace(commit.snapshot, files=files)
