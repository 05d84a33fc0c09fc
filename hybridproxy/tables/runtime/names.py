"""Tell quickly which hybrid tables a text may concern, however many there are."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from hybridproxy.model import Dependent, HybridTable, TableName
from hybridproxy.sql.text import encoded

_WORD = re.compile(rb"\w+")
_MERGE = re.compile(rb"(?i)merge\s*\(")
_FEW = 16  # up to here, looking for each name is quicker than listing the text's words


class NameIndex:
    def __init__(
        self, tables: Mapping[TableName, HybridTable], dependents: Mapping[TableName, Dependent]
    ) -> None:
        self._tables, self._dependents = tables, dependents
        self._in_place = [name for name, table in tables.items() if table.in_place]
        self.erasures = sum(table.erasures for table in tables.values())
        self._by_word: dict[bytes, list[TableName]] = defaultdict(list)
        for name in (*tables, *dependents):
            # However the name is quoted and escaped, its first word stands as it is.
            first = _WORD.search(encoded(name.name))
            self._by_word[first[0] if first else b""].append(name)

    def occur_in(self, text: bytes) -> bool:
        return bool(self._named(text))

    def found_in(
        self, text: str
    ) -> tuple[dict[TableName, HybridTable], dict[TableName, Dependent]]:
        """Also what the views among them read."""
        names, unread = set[TableName](), [text]
        while unread:
            found = set(self._named(encoded(unread.pop()))) - names
            names |= found
            unread += [self._dependents[name].select for name in found & self._dependents.keys()]
        dependents = {
            name: self._dependents[name] for name in sorted(names & self._dependents.keys())
        }
        names |= {each.table for each in dependents.values()}
        return {
            name: self._tables[name] for name in sorted(names & self._tables.keys())
        }, dependents

    def _named(self, text: bytes) -> list[TableName]:
        known = self._by_word
        if len(known) <= _FEW:
            words = [word for word in known if word in text]
        else:
            words = [word for word in {b"", *_WORD.findall(text)} if word in known]
        names = [name for word in words for name in known[word]]
        if self._in_place and _MERGE.search(text):
            return [*names, *self._in_place, *self._dependents]
        return names
