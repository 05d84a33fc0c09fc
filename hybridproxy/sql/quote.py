"""Turn any text into a ClickHouse literal or identifier that means exactly that text."""

import re
from collections.abc import Iterable

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\0": "\\0"}
_IN_STRING = str.maketrans(_ESCAPES | {"'": "\\'"})
_IN_NAME = str.maketrans(_ESCAPES | {"`": "\\`"})
_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def literal(text: str) -> str:
    return f"'{text.translate(_IN_STRING)}'"


def identifier(name: str) -> str:
    return f"`{name.translate(_IN_NAME)}`"


def readable(name: str) -> str:
    """For messages, and for places where even a keyword reads as a name, such as after a dot."""
    return name if _BARE.fullmatch(name) else identifier(name)


def among(expression: str, values: Iterable[str]) -> str:
    listed = ", ".join(map(literal, values))
    return f"{expression} IN ({listed})" if listed else "0"


def negated(predicate: str) -> str:
    """True of all other rows, NULL included, in a form by which ClickHouse still prunes."""
    return f"(NOT ({predicate}) OR isNull(({predicate})))"
