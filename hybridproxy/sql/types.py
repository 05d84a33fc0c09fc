"""ClickHouse type names, taken apart."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridproxy.sql.lexer import Token, tokens_of, unquote
from hybridproxy.sql.quote import identifier

_CONTAINERS = ("Array", "Map", "Tuple", "Nested", "Nullable", "LowCardinality")
_STORABLE = (
    "String",
    "FixedString",
    "Enum8",
    "Enum16",
    "UUID",
    "IPv4",
    "IPv6",
    "AggregateFunction",
)
_GEOMETRY = {
    "Point": "Tuple(Float64, Float64)",
    "Ring": "Array(Point)",
    "LineString": "Array(Point)",
    "MultiLineString": "Array(LineString)",
    "Polygon": "Array(Ring)",
    "MultiPolygon": "Array(Polygon)",
}


@dataclass(frozen=True)
class Type:
    name: str
    args: tuple[Type, ...] = ()  # the types inside it
    fields: tuple[str, ...] = ()  # their names, in a named tuple
    parameters: tuple[str, ...] = ()  # what else stands in its parentheses, as written

    def __str__(self) -> str:
        types = [str(each) for each in self.args]
        if self.fields:
            pairs = zip(self.fields, types, strict=True)
            types = [f"{identifier(field)} {kind}" for field, kind in pairs]
        inside = [*self.parameters, *types]
        return f"{self.name}({', '.join(inside)})" if inside or self.name == "Tuple" else self.name

    @property
    def plain(self) -> Type:
        """Without the wrappers and nicknames that do not change its values."""
        if self.name in ("LowCardinality", "SimpleAggregateFunction"):
            return self.args[0].plain
        if self.name == "Nested":
            return Type("Array", (Type("Tuple", self.args, self.fields),))
        return parse_type(_GEOMETRY[self.name]) if self.name in _GEOMETRY else self

    @property
    def nullable(self) -> bool:
        return self.plain.name == "Nullable"

    @property
    def core(self) -> Type:
        """The type of its values other than NULL."""
        return self.plain.args[0].plain if self.nullable else self.plain

    @property
    def is_integer(self) -> bool:
        return re.fullmatch(r"U?Int\d+|Bool", self.name) is not None

    @property
    def is_float(self) -> bool:
        return self.name in ("Float32", "Float64", "BFloat16")

    @property
    def is_number(self) -> bool:
        return self.is_integer or self.is_float or self.name == "Decimal"

    @property
    def is_date(self) -> bool:
        return self.name in ("Date", "Date32")

    @property
    def is_time(self) -> bool:
        return self.name in ("DateTime", "DateTime64")

    @property
    def is_enum(self) -> bool:
        return self.name in ("Enum8", "Enum16")

    @property
    def is_container(self) -> bool:
        return self.name in ("Array", "Map", "Tuple")

    @property
    def is_opaque(self) -> bool:
        """Whether it, or a type inside it, has no equal in Iceberg."""
        core = self.core
        if core.is_container:
            return self.nullable or not core.args or any(each.is_opaque for each in core.args)
        return not (core.is_number or core.is_date or core.is_time or core.name in _STORABLE)

    @property
    def needs_exact_field(self) -> bool:
        """Whether the field that other engines read cannot hold every value."""
        return self.is_opaque or self.core.scale > 6

    @property
    def scale(self) -> int:
        """Of a time: the digits after the point."""
        return int(self.parameters[0]) if self.name == "DateTime64" else 0

    @property
    def zone(self) -> str:
        """Of a time: the zone that it names, if any."""
        last = self.parameters[-1] if self.parameters else ""
        return unquote(last) if last.startswith("'") else ""

    def walk(self) -> Iterator[Type]:
        yield self
        for inner in self.args:
            yield from inner.walk()


@functools.lru_cache(4096)
def parse_type(text: str) -> Type:
    tokens = tokens_of(text)
    name = tokens[0].text
    items = split_arguments(tokens[2:-1])
    texts = [text[item[0].start : item[-1].end] for item in items]
    if name == "SimpleAggregateFunction":
        return Type(name, (parse_type(texts[1]),), parameters=(texts[0],))
    if name not in _CONTAINERS:
        return Type(name, parameters=tuple(texts))
    if items and all(len(item) > 1 and item[1].kind == "word" for item in items):
        args = (parse_type(text[item[1].start : item[-1].end]) for item in items)
        return Type(name, tuple(args), tuple(unquote(item[0].text) for item in items))
    return Type(name, tuple(map(parse_type, texts)))


def split_arguments(tokens: Sequence[Token]) -> list[list[Token]]:
    """What stands between the commas that no bracket encloses."""
    items: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        if token.key in ("(", "["):
            depth += 1
        elif token.key in (")", "]"):
            depth -= 1
        if token.key == "," and not depth:
            items.append([])
        else:
            items[-1].append(token)
    return [item for item in items if item]
