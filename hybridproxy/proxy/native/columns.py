"""Finds where a column ends, from its type. The values of users' columns are never decoded.

Only the results of side queries are, and those have plain types.
"""

from __future__ import annotations

import abc
import functools
import itertools
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hybridproxy.proxy.native.wire import (
    MAX_ITEMS,
    MAX_ROWS,
    MAX_TEXT,
    MAX_TYPE,
    MAX_VALUE,
    Reader,
    WireError,
    within,
)
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.text import decoded, encoded
from hybridproxy.sql.types import Type, parse_type

_WIDTHS = {
    "Enum8": 1,
    **dict.fromkeys(("Enum16", "Date", "BFloat16"), 2),
    **dict.fromkeys(("Date32", "DateTime", "Time", "IPv4", "Decimal32"), 4),
    **dict.fromkeys(("DateTime64", "Time64", "Decimal64"), 8),
    **dict.fromkeys(("UUID", "IPv6", "Decimal128"), 16),
    "Decimal256": 32,
}
_DECIMAL_WIDTHS = ((9, 4), (18, 8), (38, 16), (76, 32))  # by the largest precision of each
_FLOAT_BITS = {"BFloat16": 16, "Float32": 32, "Float64": 64}
_NUMBER = re.compile(r"[0-9]{1,10}")
_INTERVAL = re.compile(r"Interval[A-Z][a-z]+")
_BRACKETS = re.compile(r"""([()])|'(?:[^'\\]|\\.)*+'?|`(?:[^`\\]|\\.)*+`?|"(?:[^"\\]|\\.)*+"?""")
_MAX_DEPTH = 64
_MAX_PARSING = 2**19  # each level of a type's name is read anew, while other clients wait
_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}

_HAS_GLOBAL_DICTIONARY, _HAS_KEYS = 1 << 8, 1 << 9  # flags of a LowCardinality column
_BASIC_DISCRIMINATORS = 0
_NULL_VARIANT = 255
_SHARED_VARIANT = "SharedVariant"
_DYNAMIC_V1, _DYNAMIC_V2 = 1, 2
_JSON_V1, _JSON_AS_STRING, _JSON_V2 = 0, 1, 2
_FLATTENED = 3  # of either


class OpaqueError(Exception):
    """Only ClickHouse can tell where the column ends, as with the states of aggregate functions."""


class Layout(abc.ABC):
    """How one block holds a column."""

    @abc.abstractmethod
    async def skip(self, reader: Reader, rows: int) -> None: ...

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        raise OpaqueError("a type that no side query has")


@dataclass(frozen=True)
class _Fixed(Layout):
    width: int
    decode: Callable[[bytes], Any] | None = None

    async def skip(self, reader: Reader, rows: int) -> None:
        await reader.skip(self.width * rows)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        if not self.decode:
            return await super().values(reader, rows)
        return [self.decode(await reader.take(self.width)) for _ in range(rows)]


class _Strings(Layout):
    async def skip(self, reader: Reader, rows: int) -> None:
        await reader.skip_strings(rows)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        return [decoded(await reader.string(MAX_TEXT, "a string")) for _ in range(rows)]


@dataclass(frozen=True)
class _Nullable(Layout):
    inner: Layout

    async def skip(self, reader: Reader, rows: int) -> None:
        await reader.skip(rows)
        await self.inner.skip(reader, rows)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        nulls = await reader.take(rows)
        values = await self.inner.values(reader, rows)
        return [None if is_null else each for is_null, each in zip(nulls, values, strict=True)]


@dataclass(frozen=True)
class _Array(Layout):
    inner: Layout

    async def skip(self, reader: Reader, rows: int) -> None:
        if rows:
            await reader.skip(8 * (rows - 1))
            elements = within(await reader.uint64(), MAX_ROWS, "a column of arrays")
            await self.inner.skip(reader, elements)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        offsets = [0, *[await reader.uint64() for _ in range(rows)]]
        elements = await self.inner.values(reader, offsets[-1])
        return [elements[offsets[row] : offsets[row + 1]] for row in range(rows)]


@dataclass(frozen=True)
class _Tuple(Layout):
    elements: Sequence[Layout]

    async def skip(self, reader: Reader, rows: int) -> None:
        for element in self.elements:
            await element.skip(reader, rows)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        columns = [await element.values(reader, rows) for element in self.elements]
        return [list(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class _LowCardinality(Layout):
    keys: Layout
    is_nullable: bool  # then the first key stands for NULL

    async def skip(self, reader: Reader, rows: int) -> None:
        if rows:
            width, keys = await self._head(reader)
            await self.keys.skip(reader, keys)
            await self._check_rows(reader, rows)
            await reader.skip(width * rows)

    async def values(self, reader: Reader, rows: int) -> list[Any]:
        if not rows:
            return []
        width, count = await self._head(reader)
        keys = await self.keys.values(reader, count)
        if self.is_nullable:
            keys[0] = None
        await self._check_rows(reader, rows)
        return [keys[index] for index in _unsigned(await reader.take(width * rows), width)]

    async def _head(self, reader: Reader) -> tuple[int, int]:
        """The width of an index, and the number of keys."""
        flags = await reader.uint64()
        width = 1 << (flags & 0xFF)
        if flags & _HAS_GLOBAL_DICTIONARY or not flags & _HAS_KEYS or width not in _UNSIGNED:
            raise OpaqueError("a LowCardinality column with an unusual dictionary")
        return width, within(await reader.uint64(), MAX_ROWS, "a dictionary")

    async def _check_rows(self, reader: Reader, rows: int) -> None:
        if await reader.uint64() != rows:
            raise OpaqueError("a LowCardinality column with several dictionaries")


@dataclass(frozen=True)
class _Variant(Layout):
    variants: Sequence[Layout]
    null: int  # the discriminator that stands for NULL

    async def skip(self, reader: Reader, rows: int) -> None:
        counts = await self._counts(reader, rows)
        if any(each >= len(self.variants) and each != self.null for each in counts):
            raise WireError("a discriminator names no variant")
        for number, variant in enumerate(self.variants):
            await variant.skip(reader, counts[number])

    async def _counts(self, reader: Reader, rows: int) -> Counter[int]:
        width = 1 if self.null <= 0xFF else 2
        counts: Counter[int] = Counter()
        while rows:
            now = min(rows, 2**16)
            counts.update(_unsigned(await reader.take(now * width), width))
            rows -= now
        return counts


def _unsigned(data: bytes, width: int) -> Sequence[int]:
    return struct.unpack(f"<{len(data) // width}{_UNSIGNED[width]}", data)


def _integers(bits: int, signed: bool) -> Layout:
    return _Fixed(bits // 8, functools.partial(int.from_bytes, byteorder="little", signed=signed))


_STRINGS = _Strings()
_PLAIN: dict[str, Layout] = {
    **{name: _Fixed(width) for name, width in _WIDTHS.items()},
    **{f"Int{bits}": _integers(bits, True) for bits in (8, 16, 32, 64, 128, 256)},
    **{f"UInt{bits}": _integers(bits, False) for bits in (8, 16, 32, 64, 128, 256)},
    "Float32": _Fixed(4, lambda raw: struct.unpack("<f", raw)[0]),
    "Float64": _Fixed(8, lambda raw: struct.unpack("<d", raw)[0]),
    "Bool": _Fixed(1, any),
    "Nothing": _Fixed(1, lambda _: None),
    "String": _STRINGS,
}


async def read_layout(reader: Reader, type_name: bytes) -> Layout:
    """Read what precedes the values of a column that has rows. Raises OpaqueError."""
    if plain := _PLAIN.get(decoded(type_name.partition(b"(")[0])):
        return plain
    try:
        return await _layout(reader, _parsed(decoded(type_name)), 0)
    except (ValueError, IndexError, RecursionError):
        raise OpaqueError("a type whose name cannot be read") from None


def _parsed(type_name: str) -> Type:
    steps = (1 if each == "(" else -1 for each in _BRACKETS.findall(type_name) if each)
    depth = within(max(itertools.accumulate(steps), default=0), _MAX_DEPTH, "the nesting of a type")
    if depth * len(type_name) > _MAX_PARSING:
        raise OpaqueError("a type whose name is both long and deep")
    return parse_type(type_name)


async def _layout(reader: Reader, kind: Type, depth: int) -> Layout:
    depth = within(depth, _MAX_DEPTH, "the nesting of a type") + 1
    if plain := _PLAIN.get(kind.name) or _of_one_width(kind):
        return plain
    match kind.name, kind.args:
        case "LowCardinality", [keys]:
            await reader.skip(8)  # the version
            return _LowCardinality(await _layout(reader, keys.core, depth), keys.nullable)
        case "Nullable", [inner]:
            return _Nullable(await _layout(reader, inner, depth))
        case "Array" | "SimpleAggregateFunction", [inner]:
            layout = await _layout(reader, inner, depth)
            return _Array(layout) if kind.name == "Array" else layout
        case "Tuple", []:
            return _Fixed(1)
        case "Tuple", elements:
            return _Tuple(await _layouts(reader, elements, depth))
        case "Map" | "Nested", [_, *_] as elements:
            return _Array(_Tuple(await _layouts(reader, elements, depth)))
        case "Variant", _:
            return await _variant(reader, kind.parameters, depth)
        case "Dynamic", _:
            return await _dynamic(reader, depth)
        case "JSON", _:
            return await _json(reader, kind, depth)
        case _, [] if kind.name != "LowCardinality" and kind.plain is not kind:
            return await _layout(reader, kind.plain, depth)  # a geometry
    raise OpaqueError(f"a column of the type {kind.name[:40]}")


async def _layouts(reader: Reader, kinds: Sequence[Type], depth: int) -> list[Layout]:
    return [await _layout(reader, kind, depth) for kind in kinds]


def _of_one_width(kind: Type) -> Layout | None:
    if _INTERVAL.fullmatch(kind.name):
        return _Fixed(8)
    match kind.name, [int(each) if _NUMBER.fullmatch(each) else each for each in kind.parameters]:
        case "FixedString", [int(size)]:
            return _Fixed(within(size, MAX_VALUE, "a FixedString"))
        case "Decimal", [int(digits), *_]:
            return next((_Fixed(width) for most, width in _DECIMAL_WIDTHS if digits <= most), None)
        case "QBit", [str(element), int(dimensions)] if element in _FLOAT_BITS:
            plane = -(-dimensions // 8)  # it holds one bit of each dimension
            return _Fixed(within(_FLOAT_BITS[element] * plane, MAX_VALUE, "a QBit"))
    return None


async def _variant(reader: Reader, type_names: Sequence[str], depth: int) -> Layout:
    if await reader.uint64() != _BASIC_DISCRIMINATORS:
        raise OpaqueError("a Variant column with compact discriminators")
    kinds = [
        Type("String") if name == _SHARED_VARIANT else _parsed(name)
        for name in sorted(type_names, key=encoded)
    ]
    return _Variant(await _layouts(reader, kinds, depth), _NULL_VARIANT)


async def _dynamic(reader: Reader, depth: int) -> Layout:
    version = await reader.uint64()
    if version not in (_DYNAMIC_V1, _DYNAMIC_V2, _FLATTENED):
        raise OpaqueError(f"a Dynamic column of version {version}")
    if version == _DYNAMIC_V1:
        await reader.varint()  # how many types it may have
    count = await reader.length(MAX_ITEMS - 1, "the list of a Dynamic column's types")
    names, room = [], MAX_TYPE
    for _ in range(count):
        name = await reader.string(room, "the types of a Dynamic column")
        names.append(decoded(name))
        room -= len(name)
    if version == _FLATTENED:
        return _Variant(await _layouts(reader, [_parsed(name) for name in names], depth), count)
    return await _variant(reader, [*names, _SHARED_VARIANT], depth)


async def _json(reader: Reader, kind: Type, depth: int) -> Layout:
    version = await reader.uint64()
    if version == _JSON_AS_STRING:
        return _STRINGS
    if version not in (_JSON_V1, _JSON_V2, _FLATTENED):
        raise OpaqueError(f"a JSON column of version {version}")
    if version == _JSON_V1:
        await reader.varint()  # how many paths it may have
    count = await reader.length(MAX_ITEMS, "the list of a JSON column's paths")
    await reader.skip_strings(count)
    parts = await _layouts(reader, [*_typed_paths(kind), *[Type("Dynamic")] * count], depth)
    if version != _FLATTENED:
        parts.append(_Array(_Tuple([_STRINGS, _STRINGS])))  # the paths without a column
    return _Tuple(parts)


def _typed_paths(kind: Type) -> list[Type]:
    """The types that a JSON type declares, in the order of their paths."""
    types = {}
    for parameter in kind.parameters:
        first, *rest = tokens_of(parameter)
        if first.key == "SKIP" or not rest or rest[0].key == "=":
            continue
        path = unquote(first.text)
        while len(rest) > 2 and rest[0].key == ".":
            path, rest = f"{path}.{unquote(rest[1].text)}", rest[2:]
        types[encoded(path)] = _parsed(parameter[rest[0].start :])
    return [types[path] for path in sorted(types)]
