"""Compare two sets of rows, by a hash of each row that is the same wherever it is stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.model import Checksum, Column
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type

_STABLE_STATE = re.compile(
    r"(avg(Weighted)?|sum|count|min|max|any(Last)?|arg(Min|Max)|groupBit(And|Or|Xor)|corr(Stable)?"
    r"|(var|stddev|covar|skew|kurt)(Pop|Samp)(Stable)?)(If)?"
)

# Parts never change, so an equal stamp means equal rows.
PARTS_STAMP = "hex(cityHash64(count(), sum(cityHash64(_part))))"


def row_hash(columns: Iterable[Column]) -> str:
    """A UInt64, never NULL, over columns that have the hybrid table's types."""
    parts = [_hashable(column) for column in columns if column.default_kind != "ALIAS"]
    return f"cityHash64({', '.join(parts)})"


def _hashable(column: Column) -> str:
    name, kind = identifier(column.name), parse_type(column.type)
    core = kind.core
    if core.name == "AggregateFunction":
        return _state(name, core.parameters)
    if kind.is_opaque:
        return f"ifNull(toJSONString({name}), '')"
    if core.is_container:
        simple = all(inner.name in ("Array", "Map", "String") for inner in core.walk())
        return name if simple else f"formatRow('RowBinary', {name})"
    if kind.nullable:
        return f"ifNull(cityHash64({name}), 1)"
    return name


def _state(name: str, parameters: tuple[str, ...]) -> str:
    function = next(part for part in parameters if not part.isdigit())
    if _STABLE_STATE.fullmatch(function):
        return f"CAST({name}, 'String')"
    # Equal states of the others can differ in bytes: a hash table is written as it grew.
    value = f"finalizeAggregation({name})"
    value = f"arraySort({value})" if function.startswith("groupUniqArray") else value
    return f"formatRow('RowBinary', {value})"


async def checksums(
    clickhouse: ClickHouse,
    hashed: str,
    rows: str,
    group: str = "0",
    settings: Mapping[str, str] = EXACT,
) -> dict[str, Checksum]:
    """For each value of `group`. `rows` begins with FROM."""
    found = await clickhouse.rows(
        f"SELECT toString({group}) AS _hp_group, count(), sum({hashed}) {rows} GROUP BY _hp_group",
        settings,
    )
    return {name: Checksum(count, total) for name, count, total in found}


class RowDifference(NamedTuple):
    only_left: int
    only_right: int
    only_right_at_shared_keys: int  # at values of the key where the left has rows too
    left_checksum: int  # of the rows that only the left has
    right_checksum: int


async def difference(
    clickhouse: ClickHouse,
    hashed: str,
    key: str,
    left: str,
    right: str,
    settings: Mapping[str, str] = EXACT,
) -> RowDifference:
    """Two equal rows count as two. `left` and `right` begin with FROM."""
    select = f"SELECT {key} AS _hp_key, {hashed} AS _hp_hash"
    [counts] = await clickhouse.rows(
        "SELECT sum(_hp_left), sum(_hp_right), sumIf(_hp_right, _hp_shared),"
        " sum(_hp_left_sum), sum(_hp_right_sum) FROM ("
        " SELECT sum(greatest(l - r, 0)) AS _hp_left, sum(greatest(r - l, 0)) AS _hp_right,"
        " sum(toUInt64(greatest(l - r, 0)) * _hp_hash) AS _hp_left_sum,"
        " sum(toUInt64(greatest(r - l, 0)) * _hp_hash) AS _hp_right_sum,"
        " sum(l) > 0 AS _hp_shared FROM ("
        "  SELECT _hp_key, _hp_hash, countIf(_hp_side = 0) AS l, countIf(_hp_side = 1) AS r"
        f"  FROM ({select}, 0 AS _hp_side {left} UNION ALL {select}, 1 AS _hp_side {right})"
        "  GROUP BY _hp_key, _hp_hash) GROUP BY _hp_key)",
        {**settings, "max_bytes_before_external_group_by": str(2**29)},
    )
    return RowDifference(*counts)
