"""One entry for one cause: a restore puts many partitions into the same conflict."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hybridproxy.tables.status.model import Choice, Conflict

_COUNT = re.compile(r"\b(\d+(?:,\d{3})*)(?= (?:of its|rows))")
_FILES = re.compile(r" \([^()]*\)$")


def by_cause(conflicts: Iterable[Conflict]) -> list[Conflict]:
    """Those that differ only in their partitions and counts are joined, and their counts added."""
    alike: dict[object, list[Conflict]] = defaultdict(list)
    for conflict in conflicts:
        keeps = tuple(choice.keep for choice in conflict.choices)
        key = (conflict.kind, *_pieces(conflict)[::2], keeps) if conflict.range else conflict
        alike[key].append(conflict)
    return [
        _joined(each) if each[0].range and len(each) > 1 else each[0] for each in alike.values()
    ]


def _pieces(conflict: Conflict) -> list[str]:
    """Of its cause: words, and at each odd position a count of rows."""
    return _COUNT.split(_FILES.sub("", conflict.cause))


def _joined(conflicts: Sequence[Conflict]) -> Conflict:
    first, partitions = conflicts[0], ",".join(each.range for each in conflicts)
    pieces = _pieces(first)
    for at in range(1, len(pieces), 2):
        pieces[at] = f"{sum(int(_pieces(each)[at].replace(',', '')) for each in conflicts):,}"
    choices = [
        _joined_choice(alike, first.range, partitions)
        for alike in zip(*(each.choices for each in conflicts), strict=True)
    ]
    return Conflict(
        first.kind,
        partitions,
        re.sub(r"\bits\b", "their", "".join(pieces)),
        sum(each.hot_rows for each in conflicts),
        sum(each.cold_rows for each in conflicts),
        tuple(choices),
    )


def _joined_choice(alike: Sequence[Choice], own_partition: str, partitions: str) -> Choice:
    """Its command names the partitions, so that it settles no conflict that has arisen since."""
    first = alike[0]
    added = None if first.added_rows is None else sum(each.added_rows or 0 for each in alike)
    return replace(
        first,
        discarded_rows=sum(each.discarded_rows for each in alike),
        added_rows=added,
        command=first.command.replace(f"--partition {own_partition}", f"--partition {partitions}"),
    )
