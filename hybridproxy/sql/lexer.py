"""Split ClickHouse SQL into tokens that remember where they stand."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple


class SqlError(ValueError):
    """The text is not SQL that we understand. ClickHouse may still accept it."""

    def __init__(self, what: str, position: int) -> None:
        super().__init__(f"{what} at character {position + 1}")


class Token(NamedTuple):
    kind: str  # word, quoted, string, number, list, symbol or end
    text: str
    key: str  # what the grammar compares: a word in upper case, a symbol as it is, else nothing
    start: int
    end: int


_STRING = r"'(?:[^'\\]++|\\.|'')*+'"
_ITEM = rf"\s*+(?:-?\d++(?:\.\d++)?|{_STRING})\s*+"
_TOKEN = re.compile(
    rf"""
      (?P<skip>\s+|(?:--|//|\#[ !])[^\n]*)
    | (?P<comment>/\*)
    | (?P<string>[xXbB]?{_STRING}|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$)
    | (?P<number>(?:0[xX][0-9a-fA-F_]+|0[bB][01_]+
        |(?<=\.)\d+(?:[eE][-+]?\d+)?|\d[\d_]*(?:\.[\d_]*)?(?:[eE][-+]?\d+)?)(?![\w$]))
    | (?P<word>[\w$]+)
    | (?P<quoted>`(?:[^`\\]++|\\.|``)*+`|"(?:[^"\\]++|\\.|"")*+")
    | (?P<list>\((?:{_ITEM},){{200,}}+{_ITEM}\)|\[(?:{_ITEM},){{200,}}+{_ITEM}\])
    | (?P<symbol><=>|<=|>=|<>|!=|==|->|::|\|\||[-+*/%=<>()\[\]{{}},.;:?^@])
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(r"\\x([0-9a-fA-F]{2})|\\(.)|(['\"`])\3", re.DOTALL)
_ESCAPED = dict(zip("abefnrtv0\\'\"`/=", "\a\b\x1b\f\n\r\t\v\0\\'\"`/=", strict=True))


def tokenize(text: str, position: int = 0) -> Iterator[Token]:
    """Yield the tokens from `position` on, so that a reader may stop before an INSERT's data.

    A long list of plain literals is one token, which keeps `IN` with 30,000 values cheap.
    """
    while position < len(text):
        found = _TOKEN.match(text, position)
        if not found:
            raise SqlError("an unexpected character", position)
        kind, start, position = found.lastgroup or "", position, found.end()
        if kind == "comment":
            position = _comment_end(text, start)
        elif kind != "skip":
            word = found[0]
            if kind == "word":
                key = word.upper()
            elif kind == "symbol":
                key = word
            else:
                key = ""
            yield Token(kind, word, key, start, position)
    yield Token("end", "", "", position, position)


def _comment_end(text: str, start: int) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(text, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise SqlError("a comment that never ends", start)


def unquote(text: str) -> str:
    """The value of a word, a quoted name or a plain string literal."""
    quote = text[0]
    if quote not in "'\"`":
        return text

    def character(found: re.Match[str]) -> str:
        if found[1]:
            return bytes.fromhex(found[1]).decode(errors="surrogateescape")
        if found[2]:
            return "" if found[2] == "N" else _ESCAPED.get(found[2], found[0])
        return quote if found[3] == quote else found[0]

    value = _ESCAPE.sub(character, text[1:-1])
    return value.encode(errors="surrogateescape").decode(errors="surrogateescape")


def tokens_of(text: str) -> list[Token]:
    return list(tokenize(text))[:-1]


def columns_in(expression: str) -> set[str]:
    """Every name in it, and so every column."""
    return {unquote(t.text) for t in tokens_of(expression) if t.kind in ("word", "quoted")}
