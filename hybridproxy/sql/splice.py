"""Change spans of the user's text and leave every other character as it was."""

from __future__ import annotations

import re
from collections.abc import Iterable

Edit = tuple[int, int, str]

_FUSES = re.compile(r"[\w$][\w$'.]|``|''|\"\"|--")


class Edits:
    """Rewrites go from the inside out: an edit is built from `text()` of its span, and so replaces
    the edits within it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._edits: dict[tuple[int, int], str] = {}

    def __bool__(self) -> bool:
        return bool(self._edits)

    def replace(self, start: int, end: int, text: str) -> None:
        self._edits[start, end] = text

    def text(self, start: int = 0, end: int | None = None, also: Iterable[Edit] = ()) -> str:
        end = len(self.source) if end is None else end
        edits = self._edits | {(a, b): text for a, b, text in also}
        inside = [span for span in edits if start <= span[0] and span[1] <= end]
        pieces, position = [], start
        for a, b in sorted(inside, key=lambda span: (span[0], -span[1])):
            if a >= position:
                pieces += [self.source[position:a], edits[a, b]]
                position = b
        pieces.append(self.source[position:end])
        return _joined(pieces)


def _joined(pieces: list[str]) -> str:
    """With a space wherever two pieces would fuse into one token."""
    found: list[str] = []
    for piece in filter(None, pieces):
        if found and _FUSES.fullmatch(found[-1][-1] + piece[0]):
            found.append(" ")
        found.append(piece)
    return "".join(found)
