"""The TTLs of a MergeTree table that change its rows, and how long one lets a row live."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import TableEngine
from hybridproxy.config.amounts import Period
from hybridproxy.config.tables import TICKS_PER_SECOND
from hybridproxy.model import Column
from hybridproxy.sql.lexer import Token, tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import parse_type, split_arguments
from hybridproxy.tables.predicates import columns_in

_ACTIONS = ("DELETE", "WHERE", "GROUP", "TO", "RECOMPRESS", "SETTINGS", "PRIMARY", "COMMENT")
# Moments at every hour of the day, over two years and a leap day.
_MOMENTS = "SELECT toDateTime('2023-06-01', 'UTC') + number * 97 * 3600 AS _hp_at FROM numbers(200)"
_LONGEST_DAY = 25 * 3600


@dataclass(frozen=True)
class Ttl:
    expression: str
    column: str = ""  # whose values it resets
    groups: bool = False
    conditional: bool = False  # it has a WHERE

    @property
    def expiry(self) -> str:
        """In seconds since 1970."""
        return f"toInt64(toDateTime64({self.expression}, 0))"

    @property
    def deletes_every_row(self) -> bool:
        return not (self.column or self.groups or self.conditional)


class Lifetime(NamedTuple):
    """A TTL deletes each row when `period` has passed since the time in `column`."""

    period: Period
    column: str
    time_unit: str | None  # in which an integer column counts


def ttls_of(engine: TableEngine) -> Iterator[Ttl]:
    """Those that delete or rewrite rows. One that moves or recompresses parts does no harm."""
    text = engine.create_table_query
    for item in engine.elements:
        if rest := item[outside_brackets(item[1:], ("TTL",)) + 2 :]:
            yield Ttl(_until_action(text, rest), unquote(item[0].text))
    text = engine.engine_full
    clauses = tokens_of(text)
    clauses = clauses[outside_brackets(clauses, ("TTL",)) + 1 :]
    for item in split_arguments(clauses[: outside_brackets(clauses, ("SETTINGS", "COMMENT"))]):
        action = [token.key for token in item[outside_brackets(item, _ACTIONS) :]]
        if action[:1] not in (["TO"], ["RECOMPRESS"]):
            expression = _until_action(text, item)
            yield Ttl(expression, groups="GROUP" in action, conditional="WHERE" in action)
        if "GROUP" in action:  # the commas that follow are its own
            return


def outside_brackets(tokens: Sequence[Token], keys: Sequence[str]) -> int:
    """The place of the first of these keywords that no bracket encloses, or else the end."""
    depth = 0
    for at, token in enumerate(tokens):
        if not depth and token.text in keys:
            return at
        if token.key in ("(", "["):
            depth += 1
        elif token.key in (")", "]"):
            depth -= 1
    return len(tokens)


def _until_action(text: str, tokens: Sequence[Token]) -> str:
    return text[tokens[0].start : tokens[outside_brackets(tokens, _ACTIONS) - 1].end]


def as_time(expression: str, time_unit: str | None) -> str:
    """A date or a time as it is, and an integer since 1970 as a time."""
    if not time_unit:
        return f"({expression})"
    return f"toDateTime(intDiv({expression}, {TICKS_PER_SECOND[time_unit]}))"


async def lifetime_of(
    clickhouse: ClickHouse, ttl: Ttl, columns: Sequence[Column]
) -> Lifetime | None:
    """None unless the TTL deletes every row a fixed period after the time in one column.

    ClickHouse evaluates the expression for made-up times, so its spelling does not matter.
    """
    used = [column for column in columns if column.name in columns_in(ttl.expression)]
    if not ttl.deletes_every_row or len(used) != 1:
        return None
    [column] = used
    time_units = list(TICKS_PER_SECOND) if parse_type(column.type).core.is_integer else [None]
    for time_unit in time_units:
        if period := await _period(clickhouse, ttl, column, time_unit):
            return Lifetime(period, column.name, time_unit)
    return None


async def _period(
    clickhouse: ClickHouse, ttl: Ttl, column: Column, time_unit: str | None
) -> Period | None:
    name = identifier(column.name)
    value = f"toInt64(_hp_at) * {TICKS_PER_SECOND[time_unit]}" if time_unit else "_hp_at"
    rows = f"SELECT CAST({value}, {literal(column.type)}) AS {name} FROM ({_MOMENTS})"
    start, end = as_time(name, time_unit), f"({ttl.expression})"
    first_day, last_day = f"toDate32({start})", f"toDate32({end})"
    whole_months = f"dateDiff('month', {first_day}, {last_day})"
    try:
        [[months, days, seconds]] = await clickhouse.rows(
            "SELECT groupUniqArray("
            f"if(addMonths({first_day}, {whole_months}) = {last_day}, {whole_months}, 0)), "
            f"groupUniqArray(dateDiff('day', {first_day}, {last_day})), "
            f"groupUniqArray({ttl.expiry} - toInt64(toDateTime64({start}, 0))) FROM ({rows})",
            EXACT,
        )
    except ClickHouseError as error:
        if error.code not in NOT_ABOUT_THE_STATEMENT:  # it holds no time in this unit
            return None
        raise
    if len(months) == 1 and months[0] > 0:
        return Period(months[0], "month").simplest
    if len(days) == 1 and days[0] > 0:
        return Period(days[0], "day")
    if len(seconds) == 1 and seconds[0] > 0:
        return Period(math.ceil(seconds[0] / 3600), "hour").simplest
    return None


async def counts_from(
    clickhouse: ClickHouse, lifetime: Lifetime, key: str, time_unit: str | None, table: str
) -> bool:
    """Whether, in each row of the table, the TTL's column is within a day of the key."""
    if unquote(key) == lifetime.column:
        return time_unit == lifetime.time_unit
    one, other = (
        f"toInt64(toDateTime64({time}, 0))"
        for time in (
            as_time(key, time_unit),
            as_time(identifier(lifetime.column), lifetime.time_unit),
        )
    )
    apart = f"abs({one} - {other}) >= {_LONGEST_DAY}"
    return not await clickhouse.rows(f"SELECT 1 FROM {table} WHERE {apart} LIMIT 1", EXACT)
