"""The one decision on which of a table's objects to drop. It does no I/O.

An object is garbage if the published definition does not name it. It stays a while for the queries
that were planned on an earlier definition, unless it could show somebody rows that are not theirs.
"""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.model import TableName
from hybridproxy.tables.ddl.marks import Mark
from hybridproxy.tables.ddl.objects import Object
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.freshness import unused_at

# A mover builds a derived table on each replica in turn, and only then is it published.
_BUILDING_SECONDS = 60
# To fill one from a whole lake takes long, and so may a move until it builds the next.
_FILLING_SECONDS = 86_400


def garbage(definition: Definition, objects: Iterable[Object]) -> dict[Object, Mark]:
    """Of the objects, those that were made for this table and that it does not read."""
    in_use = definition.objects()
    return {
        each: each.mark
        for each in objects
        if each.mark and each.mark.owner == definition.name and each.name not in in_use
    }


def unsafe(definition: Definition, objects: Iterable[Object]) -> list[TableName]:
    """The garbage that was made for other access rules, and that no row policy of ours closes."""
    lakes = [segment for segment in definition.segments if segment.iceberg]
    rules = {segment.access for segment in lakes}
    can_close_tables = all(segment.has_reader for segment in lakes)
    return [
        mark.name
        for mark in garbage(definition, objects).values()
        if (mark.access and mark.access not in rules)
        or (mark.holds_cold_rows and not can_close_tables)
    ]


def expired(
    definition: Definition, objects: Iterable[Object], now: float, keep_derived: float | None
) -> list[TableName]:
    """The garbage that no query can still be about to open.

    A derived table stays for `keep_derived` seconds, as the start of its successor, and a large
    one until that is there. An erasure passes None.
    """
    found = []
    for each, mark in garbage(definition, objects).items():
        retired_at = definition.retired.get(str(each.name))
        due = unused_at(definition, retired_at or 0)
        if mark.recipe and keep_derived is not None:
            due = max(due, (retired_at or 0) + keep_derived)
            if not retired_at:
                due = max(due, each.created_at + _BUILDING_SECONDS)
            if mark.is_filling or mark.choice:  # the mover that builds the next one ends that
                due = max(due, (retired_at or each.created_at) + _FILLING_SECONDS)
        if due <= now:
            found.append(each.name)
    return found


def retired(
    old: Definition, new: Definition, now: float, present: Iterable[TableName]
) -> dict[str, float]:
    """The `retired` of `new`, which replaces `old` now. An object is listed until it is dropped."""
    times = old.retired | {str(name): now for name in old.objects()}
    left_over = {str(name) for name in set(present) - new.objects()}
    return {name: at for name, at in sorted(times.items()) if name in left_over}
