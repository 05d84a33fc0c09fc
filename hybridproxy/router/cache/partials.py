"""Stand remembered partial results in for a plan's Iceberg branches, as external tables."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.model import Snapshot, TableName
from hybridproxy.planner.caching.reuse import Reusable, Reuse
from hybridproxy.planner.caching.slices import Slice
from hybridproxy.router.cache.store import Store
from hybridproxy.router.planning import Planned
from hybridproxy.router.probe_cache import used_params
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.route import CacheOutcome, ExternalTable
from hybridproxy.sql.text import decoded, encoded

MAX_PARTIAL = 32 * 2**20
# Roughly how fast ClickHouse takes an external table in. A partial that was computed faster than
# it can be handed back does not pay off.
_BYTES_PER_SECOND = 200 * 2**20
_ALWAYS_KEPT = 2**20
_BULKY = 2**18
_GENERATION = re.compile(r"__[0-9a-f]{8}$")

CurrentSnapshot = Callable[[TableName, str], Snapshot | None]


@dataclass
class _Piece:
    start: Hashable  # its first slice, or the edge
    covers: tuple[Hashable, ...]
    sql: str
    native: bytes | None = None


@dataclass(frozen=True)
class Assembled:
    statement: str
    tables: tuple[ExternalTable, ...]
    outcome: CacheOutcome


class Partials:
    def __init__(self, capacity: int, current: CurrentSnapshot) -> None:
        self.store = Store(capacity)
        self._current = current
        self._too_large: TTLCache[Hashable, bool] = TTLCache(4096, 3600)
        self._failed: TTLCache[Hashable, bool] = TTLCache(4096, 30)

    def give_up(self, keys: Sequence[Hashable]) -> None:
        self._failed.update(dict.fromkeys(keys, True))

    def is_worth_trying(self, keys: Sequence[Hashable]) -> bool:
        return not any(key in self._too_large or key in self._failed for key in keys)

    async def assemble(
        self, reuse: Reuse, planned: Planned, runner: ProbeRunner
    ) -> Assembled | None:
        """Gather each branch's result, and the statement that reads those. None if that fails."""
        pieces = [list(self._pieces(branch, planned)) for branch in reuse.branches]
        pairs = [(b, p) for b, each in zip(reuse.branches, pieces, strict=True) for p in each]
        missing = [(branch, piece) for branch, piece in pairs if piece.native is None]
        if missing:
            await asyncio.gather(*(self._compute(*pair, planned, runner) for pair in missing))
        structures = [await self._structure(each, planned, runner) for each in reuse.branches]
        tables = []
        for branch, structure, each in zip(reuse.branches, structures, pieces, strict=True):
            natives = [piece.native for piece in each if piece.native is not None]
            if not structure or len(natives) < len(each):
                return None
            tables.append(ExternalTable(branch.name, structure, b"".join(natives)))
        is_bulky = sum(len(table.native) for table in tables) > _BULKY
        statement = reuse.sql([table.name for table in tables], is_bulky)
        is_all_remembered = not missing and not any(branch.live_edge for branch in reuse.branches)
        outcome: CacheOutcome = "miss"
        if is_all_remembered:
            outcome = "hit"
        elif len(missing) < len(pairs):
            outcome = "partial"
        return Assembled(statement, tuple(tables), outcome)

    async def _structure(self, branch: Reusable, planned: Planned, runner: ProbeRunner) -> str:
        """The external table's columns, or nothing if ClickHouse does not tell."""
        assert planned.caller
        params = used_params(branch.describe, planned.context.params)
        key = (planned.caller.key, branch.describe, params, branch.table.columns)

        async def work() -> bytes | None:
            try:
                rows = await runner.rows(branch.describe)
            except (ClickHouseError, OverflowError):
                self._failed[_shape(branch, planned)] = True
                return None
            return encoded(", ".join(f"{name} {kind}" for name, kind, *_ in rows))

        if entry := self.store.get(key):
            return decoded(entry.native)
        return decoded(await self.store.compute(key, (), work, len(branch.describe)) or b"")

    def _pieces(self, branch: Reusable, planned: Planned) -> Iterator[_Piece]:
        """The pieces that make up the branch's result, with the bytes of those that are kept."""
        shape = _shape(branch, planned)
        runs = branch.middle.runs if branch.middle else ()
        for run in runs:
            start = 0
            gap: list[Slice] = []  # the slices since the last remembered piece
            while start < len(run):
                entry = self.store.get((shape, run[start]))
                if entry and run[start : start + len(entry.covers)] == entry.covers:
                    yield from _pieces_of_gap(branch, gap)
                    yield _Piece(None, entry.covers, "", entry.native)
                    start, gap = start + len(entry.covers), []
                else:
                    gap.append(run[start])
                    start += 1
            yield from _pieces_of_gap(branch, gap)
        if branch.edge and (edge := _edge_key(branch, planned)):
            entry = self.store.get((shape, edge))
            yield _Piece(edge, (), branch.edge.sql, entry.native if entry else None)

    async def _compute(
        self, branch: Reusable, piece: _Piece, planned: Planned, runner: ProbeRunner
    ) -> None:
        """Run the piece's query, and keep its result if that pays off."""
        sql, shape = piece.sql, _shape(branch, planned)
        where = (branch.table.name, branch.segment.name)
        if branch.live.settings:  # a read-only account may have them only in a subquery
            sql = f"SELECT * FROM {sql}"

        async def work() -> bytes | None:
            started = time.monotonic()
            try:
                limit = min(MAX_PARTIAL, self.store.capacity // 4)
                native = await runner.blocks(sql, branch.settings, limit)
            except OverflowError:
                self._too_large[shape] = True
                return None
            except ClickHouseError:
                self._failed[shape] = True
                return None
            if len(native) > max(_ALWAYS_KEPT, (time.monotonic() - started) * _BYTES_PER_SECOND):
                self._too_large[shape] = True
                return None
            # If the snapshot moved meanwhile, there is no telling which one was read.
            if self._current(*where) != planned.context.snapshots.get(where):
                return None
            return native

        key = (shape, piece.start)
        piece.native = await self.store.compute(key, piece.covers, work, 2 * len(sql))


def cache_keys(reuse: Reuse, planned: Planned) -> tuple[Hashable, ...]:
    return tuple(_shape(branch, planned) for branch in reuse.branches)


def _shape(branch: Reusable, planned: Planned) -> Hashable:
    """All that decides a piece's rows, but for the slices that it covers."""
    assert planned.caller
    return planned.caller.key, planned.block_format, _meaning(branch, planned)


def _meaning(branch: Reusable, planned: Planned) -> Hashable:
    text = branch.shape
    params = used_params(text, planned.context.params)
    # Each move gives the segment's objects new names, but the same files still read the same.
    for name in filter(None, (branch.segment.relation, *branch.segment.underlying, branch.local)):
        lasting = name._replace(name=_GENERATION.sub("", name.name))
        text = text.replace(name.sql, lasting.sql)
    return text, params, branch.middle and branch.middle.column, branch.table.columns


def _edge_key(branch: Reusable, planned: Planned) -> Hashable:
    if not (edge := branch.edge) or edge.follows_clock:
        return None
    return edge, used_params(edge.sql, planned.context.params)


def _pieces_of_gap(branch: Reusable, slices: Sequence[Slice]) -> Iterator[_Piece]:
    """Cut neighbouring slices that are not remembered into pieces to compute.

    A sliding window loses its oldest slices first, so those are kept in the smallest pieces.
    """
    middle = branch.middle
    is_oldest = middle and middle.slides and slices and slices[0] is middle.runs[0][0]
    size = 1 if is_oldest else len(slices)
    while slices:
        part = tuple(slices[:size])
        yield _Piece(part[0], part, branch.piece(part))
        slices = slices[size:]
        size *= 4
