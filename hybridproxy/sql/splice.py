"""Change spans of the user's text and leave every other character as it was."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hybridproxy.sql.budget import spend

_FUSES = re.compile(r"[\w$][\w$'.]|``|''|\"\"|--")


class Operator:
    """A node of a plan tree: SQL that is not printed yet, and so can still be replaced."""

    def parts(self) -> Sequence[Sql]:
        raise NotImplementedError

    def __str__(self) -> str:
        return to_sql(self, lambda node: node)


Sql = str | Operator
Edit = tuple[int, int, Sql]


@dataclass(eq=False)
class Spliced(Operator):
    """Text with operators in its holes."""

    pieces: Sequence[Sql]

    def parts(self) -> Sequence[Sql]:
        return self.pieces


def to_sql(sql: Sql, swap: Callable[[Operator], Sql]) -> str:
    """Print a tree, with whatever `swap` gives in place of each operator."""
    if not isinstance(sql, str):
        sql = swap(sql)
    if isinstance(sql, str):
        return sql
    spend()
    return _joined([to_sql(part, swap) for part in sql.parts()])


def operators(sql: Sql) -> Iterator[Operator]:
    """Every node of a tree, parents first."""
    if not isinstance(sql, str):
        yield sql
        for part in sql.parts():
            yield from operators(part)


def concat(*pieces: Sql) -> Sql:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return _joined(texts) if len(texts) == len(pieces) else Spliced(pieces)


def join(separator: str, pieces: Iterable[Sql]) -> Sql:
    separated: list[Sql] = []
    for piece in pieces:
        separated += (separator, piece)
    return concat(*separated[1:])


class Edits:
    """Rewrites go from the inside out: an edit is built from `splice()` of its span, and so
    replaces the edits within it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._edits: dict[tuple[int, int], Sql] = {}

    def __bool__(self) -> bool:
        return bool(self._edits)

    def copy(self) -> Edits:
        other = Edits(self.source)
        other._edits = dict(self._edits)
        return other

    def replace(self, start: int, end: int, text: Sql) -> None:
        self._edits[start, end] = text

    def splice(self, start: int = 0, end: int | None = None, also: Iterable[Edit] = ()) -> Sql:
        """The text of a span, with the edits that lie within it and those in `also` applied."""
        end = len(self.source) if end is None else end
        edits = self._edits | {(a, b): text for a, b, text in also}
        spend(1 + len(edits) // 16 + (end - start) // 4096)
        inside = [span for span in edits if start <= span[0] and span[1] <= end]
        pieces, position = list[Sql](), start
        for a, b in sorted(inside, key=lambda span: (span[0], -span[1])):
            if a >= position:
                pieces += [self.source[position:a], edits[a, b]]
                position = b
        return concat(*pieces, self.source[position:end])


def _joined(pieces: list[str]) -> str:
    """Join the pieces, with a space wherever two would fuse into one token."""
    found: list[str] = []
    for piece in filter(None, pieces):
        if found and _FUSES.fullmatch(found[-1][-1] + piece[0]):
            found.append(" ")
        found.append(piece)
    return "".join(found)
