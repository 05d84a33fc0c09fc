"""Tell quickly which hybrid tables a text may concern, however many there are."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from hybridproxy.model import Dependent, HybridTable, TableName
from hybridproxy.sql.text import encoded

_WORD = re.compile(rb"\w+")
_MERGE = re.compile(rb"merge\s*\(")
# A statement can take in a table without its name only if it has one word of each of these.
_SWEEPING_VERBS = (b"drop", b"detach", b"rename", b"truncate", b"backup", b"restore", b"snapshot")
_SWEEPING_OBJECTS = re.compile(rb"\b(database|tables)\b")
_EVERYTHING = re.compile(rb"\b(backup|restore|snapshot)\b")
_ALL = re.compile(rb"\ball\b")
# With these a text can reach a database whose name it does not spell.
_ANY_DATABASE = re.compile(rb"(?i)\\|(merge|remote|cluster|loop)\w*\s*\(|backup|restore|snapshot")
_FEW = 16  # up to here, looking for each name is quicker than listing the text's words


class NameIndex:
    def __init__(
        self, tables: Mapping[TableName, HybridTable], dependents: Mapping[TableName, Dependent]
    ) -> None:
        self._tables, self._dependents = tables, dependents
        self._in_place = [name for name, table in tables.items() if table.in_place]
        self.has_tables_in_place = bool(self._in_place)
        self.erasures = sum(table.erasures for table in tables.values())
        self._by_word: dict[bytes, list[TableName]] = defaultdict(list)
        self._by_database: dict[bytes, list[TableName]] = defaultdict(list)
        for name in dependents:
            self._by_word[_first_word(name.name)].append(name)
        for name, table in tables.items():
            names = {name, table.view, *table.hot_tables, *table.objects}
            for segment in table.segments:
                names |= {segment.relation, *segment.underlying}
            words = {_first_word(each.name) for each in names}
            for word in words:
                self._by_word[word].append(name)
            for word in {_first_word(each.database) for each in names}:
                self._by_database[word].append(name)
        # Where a text has `events__all` it has `events`, so a search can leave the longer out.
        self._shortest = [
            word
            for word in self._by_word
            if word.partition(b"__")[0] == word or word.partition(b"__")[0] not in self._by_word
        ]

    def occur_in(self, text: bytes) -> bool:
        return bool(self._named(text))

    def found_in(
        self, text: str, database: str = ""
    ) -> tuple[dict[TableName, HybridTable], dict[TableName, Dependent]]:
        """Also what the views among them read. `database` is the caller's, if that is known."""
        names, unread = set[TableName](), [(text, database)]
        while unread:
            found = self._within_reach(*unread.pop()) - names
            names |= found
            views = found & self._dependents.keys()
            unread += [(self._dependents[name].select, name.database) for name in views]
        dependents = {
            name: self._dependents[name] for name in sorted(names & self._dependents.keys())
        }
        names |= {each.table for each in dependents.values()}
        return {
            name: self._tables[name] for name in sorted(names & self._tables.keys())
        }, dependents

    def _within_reach(self, text: str, database: str) -> set[TableName]:
        """Without the namesakes in databases that the text neither names nor runs in."""
        raw = encoded(text)
        names = set(self._named(raw))
        if len(names) < 2 or not database or _ANY_DATABASE.search(raw):
            return names

        def is_in_reach(name: TableName) -> bool:
            homes = {name}
            if table := self._tables.get(name):
                homes |= {*table.hot_tables, *(each.relation for each in table.segments)}
            return any(
                home.database == database or _first_word(home.database) in raw for home in homes
            )

        return set(filter(is_in_reach, names))

    def _named(self, text: bytes) -> list[TableName]:
        known = self._by_word
        if len(self._shortest) > _FEW:
            words = [word for word in {b"", *_WORD.findall(text)} if word in known]
        elif any(word in text for word in self._shortest):
            words = [word for word in known if word in text]
        else:
            words = []
        names = [name for word in words for name in known[word]]
        lower = text.lower()
        if self._in_place and _MERGE.search(lower):
            names += [*self._in_place, *self._dependents]
        if any(verb in lower for verb in _SWEEPING_VERBS):
            names += self._swept(text, lower)
        return names

    def _swept(self, text: bytes, lower: bytes) -> list[TableName]:
        """The tables that a statement on a database, or on all of them, may take in."""
        if _EVERYTHING.search(lower) and _ALL.search(lower):
            return list(self._tables)
        if not _SWEEPING_OBJECTS.search(lower):
            return []
        databases = [word for word in self._by_database if word in text]
        return [name for word in databases for name in self._by_database[word]]


def _first_word(name: str) -> bytes:
    """However a name is quoted and escaped, this stands as it is."""
    first = _WORD.search(encoded(name))
    return first[0] if first else b""
