"""Refuse predicates that overlap or leave a gap.

Any ClickHouse predicate is allowed, so ClickHouse judges them: over made-up rows that combine every
constant in the predicates, its neighbours, NULL, and a spread of other values. For one Date column
that is every date. Otherwise it finds the mistakes that people make, and is not a proof.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.dates import parse_moment
from hybridproxy.model import Column
from hybridproxy.sql.casts import exactly, explicit_type, zero
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.predicates import columns_in

_MADE_UP_ROWS = 200_000
_REAL_ROWS = 100_000
_DAY = 86_400
_CALM = {**QUIET, "max_threads": "1", "max_query_size": str(2**24)}


async def check_coverage(clickhouse: ClickHouse, definition: Definition, first: str) -> None:
    """`first` reads the first segment, whose own rows stand in where made-up ones cannot."""
    predicates = definition.predicates()
    keys = key_columns(definition, predicates.values())
    names = ", ".join(identifier(column.name) for column in keys) or "1"
    real = f"SELECT {names} FROM {first} LIMIT {_REAL_ROWS}"
    try:
        await _judge(clickhouse, definition, keys, _made_up(definition, predicates.values()))
        if not any(parse_type(column.type).core.is_container for column in keys):
            return
    except ClickHouseError:
        pass  # a predicate may fail on values that the table never holds
    await _judge(clickhouse, definition, keys, real)


async def can_match(clickhouse: ClickHouse, definition: Definition, predicate: str) -> bool:
    rows = _made_up(definition, [predicate])
    try:
        return bool(
            await clickhouse.rows(f"SELECT 1 FROM ({rows}) WHERE {predicate} LIMIT 1", _CALM)
        )
    except ClickHouseError:
        return True


def key_columns(definition: Definition, predicates: Iterable[str]) -> list[Column]:
    named = set().union(*map(columns_in, predicates))
    return [column for column in definition.columns if column.name in named]


def key_tuple(definition: Definition, predicate: str) -> str:
    """Tells apart the values that the predicate compares with the watermarks."""
    names = [identifier(column.name) for column in key_columns(definition, [predicate])]
    return f"tuple({', '.join([*names, '0'])})"


async def _judge(
    clickhouse: ClickHouse, definition: Definition, keys: Sequence[Column], rows: str
) -> None:
    predicates = definition.predicates()
    matches = ", ".join(f"if({predicate}, 1, 0)" for predicate in predicates.values())
    values = ", ".join(f"ifNull(toString({identifier(c.name)}), 'NULL')" for c in keys)
    found = await clickhouse.rows(
        f"SELECT [{matches}] AS _matches, [{values}] FROM ({rows}) "
        f"WHERE arraySum(_matches) {'>' if definition.allow_gaps else '!='} 1 LIMIT 1",
        _CALM,
    )
    if not found:
        return
    matched, example = found[0]
    row = " and ".join(f"{c.name} = {v or repr(v)}" for c, v in zip(keys, example, strict=True))
    row = f"A row with {row}" if row else "Every row"
    if both := list(itertools.compress(predicates, matched)):
        problem = f"segments {' and '.join(both)} overlap. {row} would be served by each of them."
        raise TableError(
            definition.name, problem, "segments", list(predicates).index(both[1]), "where"
        )
    hint = ""
    if "NULL" in example:
        hint = " NULL is neither < nor >= anything: add OR ... IS NULL to one."
    raise TableError(
        definition.name,
        f"the segments leave a gap. {row} would be served by none of them.{hint} "
        "If that is meant, set allow_gaps: true.",
        "segments",
    )


def _made_up(definition: Definition, predicates: Collection[str]) -> str:
    keys = key_columns(definition, predicates)
    derived = {
        key.name: expression
        for key in keys
        if (expression := definition.derived.get(key.name))
        and any(other.name in columns_in(expression) for other in keys if other != key)
    }
    room = int(_MADE_UP_ROWS ** (1 / max(len(keys) - len(derived), 1)))
    constants = _constants(predicates)
    free = [key for key in keys if key.name not in derived]
    joins = "".join(
        f" ARRAY JOIN {_values(key, constants, room, definition.timezone)} AS _value{number}"
        for number, key in enumerate(free)
    )
    values = {key.name: f"_value{number}" for number, key in enumerate(free)} | derived
    items = (
        f"{exactly(values[key.name], key.type, definition.timezone)} AS {identifier(key.name)}"
        for key in keys
    )
    return f"SELECT {', '.join(items) or '1'} FROM system.one{joins} LIMIT {25 * _MADE_UP_ROWS}"


def _constants(predicates: Iterable[str]) -> list[str]:
    tokens = [token for predicate in predicates for token in tokens_of(predicate)]
    tokens += [item for t in tokens if t.kind == "list" for item in tokens_of(t.text[1:-1])]
    texts = (unquote(token.text) for token in tokens if token.kind in ("string", "number"))
    return list(dict.fromkeys(texts))


def _values(column: Column, constants: Sequence[str], room: int, timezone: str) -> str:
    """An array of the column's type: the values that matter most, and about `room` others."""
    kind = parse_type(column.type)
    core, name = kind.core, explicit_type(str(kind.core), timezone)
    if core.is_date or core.is_time:
        values = _moments(core, constants, room, name)
    elif core.is_enum:
        members = ", ".join(tokens_of(member)[0].text for member in core.parameters)
        values = f"CAST([{members}], {literal(f'Array({name})')})"
    elif core.is_container:
        values = f"[{zero(name)}]"
    else:
        texts = ", ".join(map(literal, _texts(core, constants)))
        values = (
            f"arrayMap(v -> assumeNotNull(v), arrayFilter(v -> isNotNull(v), "
            f"arrayMap(t -> accurateCastOrNull(t, {literal(name)}), "
            f"arrayConcat([{texts}], {_spread(core, min(room, 4096))}))))"
        )
        values = f"arrayPushBack({values}, {zero(name)})"
    return f"arrayPushBack({values}, NULL)" if kind.nullable else values


def _moments(kind: Type, constants: Sequence[str], room: int, name: str) -> str:
    anchors = {int(text) for text in constants if re.fullmatch(r"\d{9,10}", text)}
    for text in constants:
        with contextlib.suppress(ValueError):
            if moment := parse_moment(text):
                anchors.add(int(moment.when.replace(tzinfo=UTC).timestamp()))
    if kind.is_date:
        near = sorted({second // _DAY + step for second in anchors for step in (-1, 0, 1)})
        days = f"arrayConcat({near}, range(0, 65536, {65536 // room + 1}))"
        return f"arrayMap(d -> CAST(toDate32(0) + d, {literal(name)}), {days})"
    # A local midnight can fall on any quarter of an hour.
    steps = range(-15 * 3600, 39 * 3600 + 1, 900 if room > 1000 else 3600)
    seconds = sorted({second + step for second in anchors for step in steps})
    written = ", ".join(map(literal, ["", *constants]))
    points = (
        f"arrayConcat(arrayMap(s -> toDateTime64(toDecimal64(s, 0), {kind.scale}, 'UTC'), "
        f"arrayConcat({seconds}, range(0, 4000000000, {_DAY * (140_000 // room + 1)}))), "
        f"arrayMap(t -> toDateTime64OrZero(t, {kind.scale}, 'UTC'), [{written}]))"
    )
    tick = f"toDecimal128('1e-{kind.scale}', {kind.scale})"
    return (
        f"arrayMap(s -> CAST(toDateTime64(s, {kind.scale}), {literal(name)}), "
        f"arrayFlatten(arrayMap(s -> [s - {tick}, s, "
        f"s + {tick}], arrayMap(p -> toDecimal128(p, {kind.scale}), {points}))))"
    )


def _texts(kind: Type, constants: Sequence[str]) -> list[str]:
    if not kind.is_number:
        plain = [*constants, *(re.sub("[%_^$]", "", text) for text in constants)]
        return ["", "~", *plain, *(f"{text}0" for text in plain), *(text[:-1] for text in plain)]
    whole = [int(found[0]) for text in constants if (found := re.match(r"-?\d+", text))]
    near = [
        str(sign * number + step) for number in whole for sign in (1, -1) for step in (-1, 0, 1)
    ]
    between = [] if kind.is_integer else [f"{text}.5" for text in near]
    return ["-1", *constants, *near, *between, *(["nan"] if kind.is_float else [])]


def _spread(kind: Type, count: int) -> str:
    """Further values as text, for predicates on remainders and hashes."""
    if kind.name == "UUID":
        value = "reinterpretAsUUID(sipHash128(n))"
    elif kind.name in ("IPv4", "IPv6"):
        value = "toIPv4(intHash32(n))"
    elif kind.is_number:
        value = "if(n % 4 = 3, bitShiftRight(intHash64(n), n % 61), toUInt64(n - intDiv(n, 4)))"
    else:
        value = "concat(char(48 + n % 75), toString(n))"
    return f"arrayMap(n -> toString({value}), range({count}))"
