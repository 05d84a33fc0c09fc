"""What the server's functions are, as far as moving them between servers is concerned."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hybridproxy.sql.tree import Call
from hybridproxy.statements.volatility import depends_on

Nature = Literal["pure", "clock", "lookup", "expanding", "volatile", "unknown"]

# Older servers have no `deterministic` column; `depends_on` then decides by the name alone.
QUESTION = (
    "SELECT name, alias_to, case_insensitive, is_aggregate, COLUMNS('^deterministic$') "
    "FROM system.functions WHERE origin = 'System'"
)
# Not volatile, but the planner leaves them where they stand as if they were.
_NEVER_MOVED = ("untuple", "indexHint", "queryString")
_NATURES: dict[str, Nature] = {
    "now": "clock",
    "now64": "clock",
    "today": "clock",
    "yesterday": "clock",
    "arrayJoin": "expanding",
}
# Spellings that ClickHouse's parser turns into other functions.
_GRAMMAR = re.compile(r"(date|timestamp)_?(add|sub|diff|part)|[lr]?trim|extract|grouping|substring")
_COMBINATOR = re.compile(
    r"(.+?)(If|Array|Map|ForEach|Distinct|OrNull|OrDefault|Resample|ArgMin|ArgMax|Tuple|SimpleState"
    r"|State|Merge)$"
)


class Aggregate(NamedTuple):
    base: str
    combinators: tuple[str, ...] = ()


class Functions:
    def __init__(self, rows: Iterable[Sequence[Any]]) -> None:
        self._names: dict[str, str] = {}
        self._by_lower_case: dict[str, str] = {}
        self._aggregates: set[str] = set()
        self._natures: dict[str, Nature] = {}
        for name, alias_to, any_case, is_aggregate, *deterministic in rows:
            self._names[name] = alias_to or name
            if any_case:
                self._by_lower_case[name.lower()] = alias_to or name
            if is_aggregate:
                self._aggregates.add(name)
            elif not alias_to:
                self._natures[name] = _nature(name, all(deterministic))

    def canonical(self, name: str) -> str:
        return self._names.get(name) or self._by_lower_case.get(name.lower(), name)

    def nature(self, name: str) -> Nature:
        if found := self._natures.get(self.canonical(name)):
            return found
        return "pure" if _GRAMMAR.fullmatch(name.lower()) else "unknown"

    def aggregate(self, name: str) -> Aggregate | None:
        """The aggregate that a name stands for: `sumIf` is `sum` with the combinator `If`."""
        canonical = self.canonical(name)
        if canonical in self._aggregates:
            return Aggregate(canonical)
        if canonical in self._natures or not (found := _COMBINATOR.fullmatch(name)):
            return None
        inner = self.aggregate(found[1])
        return Aggregate(inner.base, (*inner.combinators, found[2])) if inner else None


def _nature(name: str, deterministic: bool) -> Nature:
    if name in _NATURES:
        return _NATURES[name]
    dependences = depends_on(Call(0, 0, name, []))
    if "subquery" in dependences:
        return "lookup"
    if dependences or not deterministic or name.startswith(_NEVER_MOVED):
        return "volatile"
    return "pure"
