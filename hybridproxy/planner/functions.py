"""What the server's functions are, as far as moving them between servers is concerned."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Nature = Literal["pure", "clock", "lookup", "expanding", "volatile", "unknown"]

# Older servers have no `deterministic` column; the pattern below then stands in for it.
QUESTION = (
    "SELECT name, alias_to, case_insensitive, is_aggregate, COLUMNS('^deterministic$') "
    "FROM system.functions WHERE origin = 'System'"
)
_VOLATILE = re.compile(
    r"rand|generate|fuzz|current|running|neighbor|rowNumber|block|host|FQDN|server|shard|sleep"
    r"|timezone$|uptime|version|get(Setting|Macro|Server)|nowIn|query|initialQuery|UTCTimestamp"
    r"|array(Partial)?Shuffle|arrayRandom|untuple|indexHint|file"
)
_LOOKUP = re.compile(r"dict[A-Z]|joinGet|region[A-Z]")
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
        self._folded: dict[str, str] = {}
        self._aggregates: set[str] = set()
        self._natures: dict[str, Nature] = {}
        for name, alias_to, any_case, is_aggregate, *deterministic in rows:
            self._names[name] = alias_to or name
            if any_case:
                self._folded[name.lower()] = alias_to or name
            if is_aggregate:
                self._aggregates.add(name)
            elif not alias_to:
                self._natures[name] = _nature(name, all(deterministic))

    def canonical(self, name: str) -> str:
        return self._names.get(name) or self._folded.get(name.lower(), name)

    def nature(self, name: str) -> Nature:
        if found := self._natures.get(self.canonical(name)):
            return found
        return "pure" if _GRAMMAR.fullmatch(name.lower()) else "unknown"

    def aggregate(self, name: str) -> Aggregate | None:
        """`sumIf` is `sum` with the combinator `If`."""
        canonical = self.canonical(name)
        if canonical in self._aggregates:
            return Aggregate(canonical)
        if canonical in self._natures or not (found := _COMBINATOR.fullmatch(name)):
            return None
        inner = self.aggregate(found[1])
        return inner and Aggregate(inner.base, (*inner.combinators, found[2]))


def _nature(name: str, deterministic: bool) -> Nature:
    if name in _NATURES:
        return _NATURES[name]
    if _LOOKUP.match(name):
        return "lookup"
    return "pure" if deterministic and not _VOLATILE.match(name) else "volatile"
