"""What an engine that merges rows does to those of one sorting key, as SQL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.model import Column, EngineKeys, TableName
from hybridproxy.sql.engines import merging_mode
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.handover import FIRST_BLOCK
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.substitution import in_server_zone

# With a caller's other values a merge would fail, as it does if `readonly` forbids these.
USUAL_SETTINGS = (
    "empty_result_for_aggregation_by_empty_set = 0, aggregate_functions_null_for_empty = 0, "
    "enable_global_with_statement = 1"
)


def without_final(select: str, table: TableName) -> str:
    """The caller's `final` would hide the very rows and parts that tell of a change."""
    message = (
        f"{table} cannot show late rows to an account that has both "
        "final = 1 and readonly = 1. Give it readonly = 2"
    )
    honoured = f"throwIf(getSetting('final'), {literal(message)}) = 0"
    return f"SELECT * FROM ({select}) WHERE {honoured} SETTINGS final = 0"


def key_elements(key: str) -> tuple[str, ...]:
    """Of a partition key or a sorting key, as system.tables spells it."""
    listed = TableFunction.parse(key if key.startswith("tuple(") else f"tuple({key})").arguments
    if len(listed) == 1 and key.startswith("(") and TableFunction.parse(f"f{key}").sql == f"f{key}":
        return key_elements(key[1:-1])
    return tuple(element.removesuffix(" DESC") for element in listed)


@dataclass(frozen=True)
class Merging:
    mode: str  # Replacing, Summing and so on; empty if merges change no row
    arguments: tuple[str, ...]  # the engine's, without those of replication
    columns: tuple[Column, ...]  # the stored ones
    sorting_key: tuple[str, ...]
    partition_key: tuple[str, ...]
    zone: str  # the server's

    @classmethod
    def of(cls, keys: EngineKeys, columns: Sequence[Column], zone: str) -> Merging:
        return cls(
            mode=merging_mode(keys.engine),
            arguments=keys.engine_arguments,
            columns=tuple(column for column in columns if column.default_kind != "ALIAS"),
            sorting_key=key_elements(keys.sorting_key),
            partition_key=key_elements(keys.partition_key),
            zone=zone,
        )

    @property
    def engine(self) -> str:
        """With its arguments, and without replication."""
        return f"{self.mode}MergeTree({', '.join(self.arguments)})"

    @property
    def replaces(self) -> bool:
        """Merging a row twice does no harm."""
        return self.mode == "Replacing"

    @property
    def adds(self) -> bool:
        """A later row changes the earlier one, so each must be merged exactly once."""
        return bool(self.mode) and not self.replaces

    @property
    def cancels(self) -> bool:
        """A merge may leave nothing of a key."""
        return self.mode in ("Summing", "Collapsing", "VersionedCollapsing")

    @property
    def version(self) -> str:
        return self.arguments[0] if self.replaces and self.arguments else "0"

    @property
    def hidden(self) -> str:
        """True of a row that a merge keeps, for the sake of other rows, and FINAL hides."""
        if self.replaces and len(self.arguments) > 1:
            return f"{self.arguments[1]} != 0"
        return f"{self.arguments[0]} < 0" if self.mode == "Collapsing" else ""

    @property
    def names(self) -> str:
        return ", ".join(identifier(column.name) for column in self.columns)

    @property
    def key(self) -> str:
        """Tells sorting keys apart."""
        return f"hex(sipHash128(formatRow('RowBinary', {self._key_values})))"

    @property
    def key_hash(self) -> str:
        """A UInt64, never NULL, that is much quicker to compute for each row than `key`."""
        types = {column.name: parse_type(column.type) for column in self.columns}
        values = []
        for element in self.sorting_key:
            value = element if unquote(element) in types else self.in_server_zone(element)
            if any(types[name].nullable for name in columns_in(element) & types.keys()):
                value = f"ifNull(cityHash64({value}), 1)"
            values.append(value)
        return f"cityHash64({', '.join(values) or 0})"

    @property
    def _key_values(self) -> str:
        return self.in_server_zone(", ".join(self.sorting_key)) or "0"

    def in_server_zone(self, key: str) -> str:
        return in_server_zone(key, self.columns, self.zone)

    def as_final_has_it(self, select: str) -> str:
        """Without the `hidden` rows, for a caller who has the setting `final`."""
        if not self.hidden:
            return select
        return f"SELECT * FROM ({select}) WHERE NOT (getSetting('final') AND {self.hidden})"

    def stored_rows(self, table: str, where: str, parts: str = "") -> str:
        """FROM and WHERE, for the rows that a full merge of the table would keep.

        `parts` picks the rows that take part in that merge, and `where` picks from its result.
        """
        conditions = f"PREWHERE ({parts}) WHERE ({where})" if parts else f"WHERE ({where})"
        final = f"FROM {table}{' FINAL' if self.mode else ''} {conditions}"
        if not self.hidden:
            return final
        raw, key = f"FROM {table} {conditions}", self.key
        shown = f"SELECT {key} {final} AND {key} GLOBAL IN (SELECT {key} {raw} AND {self.hidden})"
        if self.replaces:
            kept = f"{key} GLOBAL NOT IN ({shown})"
            order = f"{self.version} DESC, {FIRST_BLOCK} DESC, _part_offset DESC"
        else:  # the first cancel row stays, unless states outnumber them or the last row cancels
            sign = self.arguments[0]
            kept = (
                f"{key} GLOBAL IN (SELECT {key} AS _hp_key {raw} GROUP BY _hp_key HAVING "
                f"sum({sign}) < 0 OR (sum({sign}) = 0 AND "
                f"argMax({sign}, ({FIRST_BLOCK}, _part_offset)) > 0))"
            )
            order = f"{FIRST_BLOCK}, _part_offset"
        select = f"SELECT {self.names}, _partition_id"
        return (
            f"FROM ({select} {final} UNION ALL {select} {raw} AND {self.hidden} AND {kept} "
            f"ORDER BY {order} LIMIT 1 BY {key}) WHERE 1"
        )

    def merged(self, rows: str) -> str:
        """A SELECT of what merging `rows` gives. They are merged already within each `_hp_level`,
        and a higher level is newer. It serves queries until a mover has had ClickHouse merge."""
        key, names = self._key_values, self.names
        if self.replaces:
            order = f"{self.version} DESC, _hp_level DESC" if self.arguments else "_hp_level DESC"
            return f"SELECT {names} FROM ({rows}) ORDER BY {order} LIMIT 1 BY {self.key}"
        if self.mode.endswith("Collapsing"):
            sign = self.arguments[0]
            place = f"(_hp_level, {sign})"
            counted = (
                f"SELECT {names}, {sign} AS _hp_sign, sum({sign}) OVER (PARTITION BY {key}) AS "
                f"_hp_sum, argMax({sign}, {place}) OVER (PARTITION BY {key}) AS _hp_last, "
                f"row_number() OVER (PARTITION BY {key}, {sign} ORDER BY -{sign} * _hp_level) "
                f"AS _hp_place FROM ({rows})"
            )
            kept = "_hp_place = 1 AND (_hp_sum * _hp_sign > 0 OR (_hp_sum = 0 AND _hp_last > 0))"
            if self.mode == "VersionedCollapsing":
                kept = "_hp_place <= _hp_sum * _hp_sign"
            return f"SELECT {names} FROM ({counted}) WHERE {kept}"
        values = [
            f"CAST({self._combined(column)}, {literal(column.type)}) AS _hp_{number}"
            for number, column in enumerate(self.columns)
        ]
        sums = [f"_hp_{n}" for n, column in enumerate(self.columns) if self._is_summed(column)]
        states = any(
            "AggregateFunction" in column.type or self._map_of(column) for column in self.columns
        )
        zeros = " AND ".join(f"ifNull({each} = 0, 1)" for each in sums)
        having = f" HAVING count() = 1 OR NOT ({zeros})" if sums and not states else ""
        outer = ", ".join(f"_hp_{n} AS {identifier(c.name)}" for n, c in enumerate(self.columns))
        grouped = f"SELECT {', '.join(values)} FROM ({rows}) GROUP BY {self.key}{having}"
        return f"SELECT {outer} FROM ({grouped})"

    def _is_free(self, column: Column) -> bool:
        """Whether the engine may combine its values."""
        named = columns_in(" ".join(self.arguments))
        if named and column.name not in named and column.name.partition(".")[0] not in named:
            return False
        return column.name not in columns_in(" ".join(self.sorting_key + self.partition_key))

    def _is_summed(self, column: Column) -> bool:
        kind = parse_type(column.type)
        plain = kind.name != "SimpleAggregateFunction" and kind.core.is_number
        return self.mode == "Summing" and plain and self._is_free(column)

    def _map_of(self, column: Column) -> list[str]:
        """The arrays of a Nested column named ...Map, whose first is the key of the others."""
        parent = column.name.partition(".")[0]
        if self.mode != "Summing" or not parent.endswith("Map") or not self._is_free(column):
            return []
        return [each.name for each in self.columns if each.name.startswith(f"{parent}.")]

    def _combined(self, column: Column) -> str:
        name, kind = identifier(column.name), parse_type(column.type)
        ordered = (
            f"arrayMap(row -> row.2, arraySort(row -> row.1, groupArray((_hp_level, {name}))))"
        )
        if kind.name in ("AggregateFunction", "SimpleAggregateFunction"):
            function, bracket, parameters = next(
                each for each in kind.parameters if not each.isdigit()
            ).partition("(")
            suffix = "MergeState" if kind.name == "AggregateFunction" else ""
            return f"arrayReduce({literal(function + suffix + bracket + parameters)}, {ordered})"
        if self._is_summed(column):
            return f"sumWithOverflow({name})"
        if len(arrays := self._map_of(column)) > 1:
            summed = f"sumMapWithOverflow({', '.join(map(identifier, arrays))})"
            return f"tupleElement({summed}, {arrays.index(column.name) + 1})"
        if self.mode == "Coalescing" and self._is_free(column):
            return f"argMax({name}, _hp_level)"
        return f"tupleElement(argMin(tuple({name}), _hp_level), 1)"
