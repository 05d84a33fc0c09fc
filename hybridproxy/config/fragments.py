"""The pieces of SQL that the file holds: table names, and predicates with {watermarks}."""

from __future__ import annotations

from collections.abc import Callable

from hybridproxy.model import TableName
from hybridproxy.sql.lexer import SqlError, tokens_of, unquote

_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def tidy(text: str) -> str:
    """One line with no comments, safe to put in parentheses. Raises ValueError."""
    pieces = []
    awaited = []  # the closing brackets, the innermost last
    end = 0
    for token in tokens_of(text):
        if token.key in _CLOSERS:
            awaited.append(_CLOSERS[token.key])
        elif token.key == ";" or (
            token.key in _CLOSERS.values() and (not awaited or awaited.pop() != token.key)
        ):
            raise SqlError(f"a stray {token.key}", token.start)
        if token.start > end:
            pieces.append(" ")
        pieces.append(token.text)
        end = token.end
    if awaited:
        raise ValueError(f"a closing {awaited[-1]} is missing")
    if not pieces:
        raise ValueError("is empty")
    return "".join(pieces).strip()


def parse_table_name(text: str, database: str = "") -> TableName | None:
    """`db.events`, quoted or not. A name alone lies in `database`."""
    try:
        tokens = tokens_of(text)
    except SqlError:
        return None
    names = [unquote(token.text) for token in tokens[::2] if token.kind in ("word", "quoted")]
    if len(tokens) == 3 and len(names) == 2 and tokens[1].key == ".":
        return TableName(*names)
    if len(tokens) == len(names) == 1 and database:
        return TableName(database, names[0])
    return None


def fill(predicate: str, value_of: Callable[[str], str]) -> str:
    """Replace each {name} that stands outside strings and quoted names."""
    tokens, pieces, end = tokens_of(predicate), [], 0
    for index, token in enumerate(tokens):
        if token.key == "{":
            inside = tokens[index + 1 : index + 3]
            if len(inside) < 2 or inside[0].kind != "word" or inside[1].key != "}":
                raise ValueError("write a watermark as {name}, with no type")
            pieces += [predicate[end : token.start], value_of(inside[0].text)]
            end = inside[1].end
    return "".join(pieces) + predicate[end:]


def watermarks_in(predicate: str) -> list[str]:
    names: dict[str, str] = {}
    fill(predicate, lambda name: names.setdefault(name, ""))
    return list(names)
