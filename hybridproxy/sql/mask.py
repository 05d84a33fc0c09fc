"""Hide the values in a statement, so that it can be shown to other people."""

from __future__ import annotations

from hybridproxy.sql.lexer import SqlError, tokenize


def mask_literals(text: str) -> str:
    """Literals become `?`. Comments, an INSERT's data and whatever cannot be read are left out."""
    pieces: list[str] = []
    position, inserting = 0, False
    try:
        for token in tokenize(text):
            if token.start > position and pieces:
                pieces.append(" ")
            position = token.end
            hidden = {"string": "?", "number": "?", "list": "(?, ...)"}
            pieces.append(hidden.get(token.kind, token.text))
            if token.key == "INSERT":
                inserting = True
            if inserting and token.key in ("VALUES", "FORMAT"):
                return "".join(pieces) + " ..."
    except SqlError:
        pieces.append(" ...")
    return "".join(pieces).strip()
