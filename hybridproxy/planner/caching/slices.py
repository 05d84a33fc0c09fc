"""An Iceberg snapshot as slices: groups of files whose times do not overlap any other group's."""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachetools import LRUCache, cached

from hybridproxy.model import DataFile, Snapshot
from hybridproxy.planner.prune.domain import Hyperrectangle, OrderedDomain, Range

MAX_SLICES = 512  # beyond that, neighbours are taken together


@dataclass(frozen=True)
class Slice:
    low: int
    high: int
    files: str  # a digest of all that decides what its files read as
    rows: int


Run = tuple[Slice, ...]


@dataclass(frozen=True)
class Slicing:
    column: str
    domain: OrderedDomain
    slices: list[Slice]
    rects: list[Hyperrectangle]  # for each slice, the ranges of its date and time columns

    def runs(self, chosen: Sequence[bool]) -> tuple[Run, ...]:
        """Group the chosen slices into runs of neighbours."""
        pairs = zip(self.slices, chosen, strict=True)
        groups = itertools.groupby(pairs, key=lambda pair: pair[1])
        return tuple(tuple(each for each, _ in group) for wanted, group in groups if wanted)

    def within(self, column: str, run: Sequence[Slice]) -> str:
        """SQL that is true of the run's rows and of no others."""
        low, high = (self.domain.value(str(end)) for end in (run[0].low, run[-1].high))
        return f"{column} >= {low} AND {column} <= {high}"


def digest(snapshot: Snapshot, parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join([snapshot.reading, *sorted(parts)]).encode()).hexdigest()


@cached(
    LRUCache(32),
    key=lambda snapshot, domains: (snapshot.metadata_location, snapshot.reading, domains),
    lock=threading.Lock(),
)
def slice_up(snapshot: Snapshot, domains: tuple[tuple[str, OrderedDomain], ...]) -> Slicing | None:
    """Slice the files along the first of the columns for which every file has statistics."""
    known = [
        (name, domain) for name, domain in domains if _is_spanned(snapshot.files, name, domain)
    ]
    if not known or not snapshot.files:
        return None
    column, domain = known[0]
    groups: list[list[DataFile]] = []
    reach = 0
    for file in sorted(snapshot.files, key=lambda each: each.spans[column]):
        low, high = map(domain.ordinal, file.spans[column])
        if not groups or low > reach:
            groups.append([])
            reach = high
        groups[-1].append(file)
        reach = max(reach, high)
    while len(groups) > MAX_SLICES:
        groups = [list(itertools.chain(*groups[i : i + 2])) for i in range(0, len(groups), 2)]
    slices = [
        Slice(
            *_ends(group, column, domain),
            digest(snapshot, (file.path for file in group)),
            sum(file.rows for file in group),
        )
        for group in groups
    ]
    rects: list[Hyperrectangle] = [
        {name: Range(*_ends(group, name, each), nulls=False) for name, each in known}
        for group in groups
    ]
    return Slicing(column, domain, slices, rects)


def _is_spanned(files: Sequence[DataFile], column: str, domain: OrderedDomain) -> bool:
    """Whether every file has statistics of the column, and they lie within its type."""
    # Statistics are in microseconds, and cannot bound anything finer.
    if domain.unit_nanoseconds < 1000:
        return False
    for file in files:
        if column not in file.spans:
            return False
        for end in file.spans[column]:
            if not domain.least <= domain.ordinal(end) <= domain.greatest:
                return False
    return True


def _ends(files: Sequence[DataFile], column: str, domain: OrderedDomain) -> tuple[int, int]:
    ordinals = [domain.ordinal(end) for file in files for end in file.spans[column]]
    return min(ordinals), max(ordinals)
