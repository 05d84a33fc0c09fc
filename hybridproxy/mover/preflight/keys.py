"""Whether rows of one sorting key always agree on an expression.

ORDER BY (toDate(time), id)    toYYYYMM(time): yes    time < '2025-04-01 12:00:00': no
"""

from __future__ import annotations

import re

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.merging import Merging
from hybridproxy.tables.predicates import columns_in

_EPOCH_2024, _QUARTER_HOURS = 1_704_067_200, 3 * 366 * 96
_NEAR = "range(-4, 5)"


async def follows_from_sorting_key(
    clickhouse: ClickHouse, merging: Merging, expression: str
) -> bool:
    """ClickHouse judges it, over three years and around each constant in the expression."""
    bare = {unquote(element) for element in merging.sorting_key}
    used = [column for column in merging.columns if column.name in columns_in(expression)]
    if expression in merging.sorting_key or (used and all(c.name in bare for c in used)):
        return True
    if len(used) != 1:
        return False
    [column], names = used, {each.name for each in merging.columns}
    elements = [e for e in merging.sorting_key if columns_in(e) & names == {column.name}]
    if not elements or not (values := _values(parse_type(column.type).core, expression)):
        return False
    rows = f"SELECT CAST({values}, {literal(column.type)}) AS {identifier(column.name)}"
    return not await clickhouse.rows(
        f"SELECT 1 FROM ({rows}) GROUP BY {', '.join(elements)} "
        f"HAVING uniqExact(tuple({expression})) > 1 LIMIT 1",
        EXACT,
    )


def _values(kind: Type, expression: str) -> str:
    constants = [token.text for token in tokens_of(expression)]
    grid = f"range({_EPOCH_2024}, {_EPOCH_2024 + _QUARTER_HOURS * 900}, 900)"
    if kind.is_time or kind.is_date:
        moments = [
            f"toInt64(toDateTime64({text}, 0, 'UTC'))"
            for text in constants
            if re.match(r"'\d{4}-\d\d-\d\d", text)
            and text > "'1970-01-02"  # no row lies below those
        ]
        step = 86_400 if kind.is_date else 1
        near = "".join(f", arrayMap(n -> {at} + n * {step}, {_NEAR})" for at in moments)
        return f"toDateTime64(arrayJoin(arrayConcat(arrayMap(n -> toInt64(n), {grid}){near})), 0)"
    if kind.is_integer:
        numbers = [text for text in constants if text.isdigit() and len(text) < 19]
        near = "".join(f", arrayMap(n -> toInt64({at}) + n, {_NEAR})" for at in numbers)
        spread = "arrayMap(n -> toInt64(n * n * 9973), range(20000))"
        return f"arrayJoin(arrayConcat(arrayMap(n -> toInt64(n), {grid}), {spread}{near}))"
    return ""
