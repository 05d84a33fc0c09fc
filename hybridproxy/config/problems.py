"""Turn pydantic's findings into messages with a line, a key and a suggestion."""

from __future__ import annotations

import difflib
import typing
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hybridproxy.config.base import KeyProblem
from hybridproxy.config.document import Document, Keys, dotted

MAX_SHOWN = 10
_A_MAPPING = "needs `key: value` lines indented below it"
# Values are never repeated in a message: any of them may be a secret.
_WORDING = {
    "dict_type": _A_MAPPING,
    "model_type": _A_MAPPING,
    "list_type": "needs a list: start each item with `- `",
    "tuple_type": "needs a list: start each item with `- `",
    "string_type": "needs one value. Put it in single quotes if it starts with { or [",
    "int_parsing": "needs a whole number",
    "float_parsing": "needs a number",
    "bool_parsing": "needs true or false",
}


def describe(document: Document, model: type[BaseModel], error: ValidationError) -> str:
    faults = error.errors()
    # A misspelt key is also a missing one. Say it once.
    meant = {
        (*fault["loc"][:-1], _closest(model, fault["loc"]))
        for fault in faults
        if fault["type"] == "extra_forbidden"
    }
    # A wrong default is also wrong in each table that takes it.
    shared = [(f["loc"][1:], f["input"]) for f in faults if f["loc"][:1] == ("defaults",)]
    faults = [
        fault
        for fault in faults
        if fault["loc"][:1] != ("tables",) or (fault["loc"][2:], fault["input"]) not in shared
    ]
    by_place: dict[tuple[int, str], str] = {}
    for fault in faults:
        if fault["type"] == "missing" and fault["loc"] in meant:
            continue
        cause = fault.get("ctx", {}).get("error")
        below = cause.keys if isinstance(cause, KeyProblem) else ()
        _, line, keys = document.find([*fault["loc"], *below])
        if fault["type"] == "missing" and fault["loc"][-1] not in keys[-1:]:
            keys = [*keys, fault["loc"][-1]]
        place = (line, dotted(keys))
        # Each member of a union complains. The one that had the right shape knows best.
        if place not in by_place or not fault["type"].endswith("_type"):
            by_place[place] = _wording(model, fault)
    lines = []
    for (line, key), text in sorted(by_place.items()):
        where = f"{document.path}:{line}"
        lines.append(f"{where}: {key}: {text}" if key else f"{where}: {text}")
    if len(lines) > MAX_SHOWN:
        lines[MAX_SHOWN:] = [f"... and {len(lines) - MAX_SHOWN} more."]
    return "\n".join(lines)


def _wording(model: type[BaseModel], fault: ErrorDetails) -> str:
    kind, keys = fault["type"], fault["loc"]
    if keys == ("version",):
        return "this release reads files that say `version: 1`."
    if kind == "extra_forbidden":
        return f"unknown key. {_suggestion(model, keys)}"
    if kind == "missing":
        return "is required. Add it, with a value."
    if fault["input"] is None:
        return "has no value. Give it one, or remove the line."
    if not keys and kind == "model_type":
        return "the file must hold `key: value` lines, starting with `version: 1`."
    text = _WORDING.get(kind) or fault["msg"].removeprefix("Value error, ")
    text = text.replace("Input should", "should", 1)
    return text if text.endswith((".", "?")) or "\n" in text else f"{text}."


def _suggestion(model: type[BaseModel], keys: Keys) -> str:
    key = str(keys[-1])
    if key[:1].isspace():
        return "It is indented with no-break spaces. Use plain ones."
    for depth in range(len(keys) - 1):
        if key in _keys_at(model, keys[:depth]):
            place = f"under {dotted(keys[:depth])}" if depth else "at the top"
            return f"It belongs {place}."
    known = _keys_at(model, keys[:-1])
    for parent in known:
        if key in _keys_at(model, [*keys[:-1], parent]):
            return f"It belongs under {parent}: indent it."
    if closest := _closest(model, keys):
        return f"Did you mean {closest}?"
    return f"The keys here are: {', '.join(known)}."


def _closest(model: type[BaseModel], keys: Keys) -> str | None:
    matches = difflib.get_close_matches(str(keys[-1]).lower(), _keys_at(model, keys[:-1]), 1)
    return matches[0] if matches else None


def _keys_at(model: type[BaseModel], keys: Keys) -> list[str]:
    return [name for section in _sections_at(model, keys) for name in section.model_fields]


def _sections_at(kind: object, keys: Keys) -> Iterator[type[BaseModel]]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        if not keys:
            yield kind
        elif field := kind.model_fields.get(str(keys[0])):
            yield from _sections_at(field.annotation, keys[1:])
    elif typing.get_origin(kind) in (dict, list, tuple):
        if not keys:
            return
        for member in typing.get_args(kind):
            yield from _sections_at(member, keys[1:])
    else:  # a union, or Annotated
        for member in typing.get_args(kind):
            yield from _sections_at(member, keys)
