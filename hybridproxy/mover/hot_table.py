"""The MergeTree table behind a segment, and whether its rows can be moved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import Topology, topology_of
from hybridproxy.errors import UnmovableError
from hybridproxy.model import Column, TableName
from hybridproxy.sql.engines import is_merge_tree, is_replicated, merging_mode
from hybridproxy.sql.lexer import tokenize, unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.table_functions import TableFunction
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.predicates import columns_in

_REFUSED = {
    "Collapsing": "a later row could no longer cancel one that has moved",
    "VersionedCollapsing": "a later row could no longer cancel one that has moved",
    "Coalescing": "a later row could no longer fill in one that has moved",
    "Graphite": "rows that have moved would no longer be rolled up",
}


@dataclass(frozen=True)
class HotTable:
    table: TableName  # reading it gives each shard's rows once
    topology: Topology
    columns: tuple[Column, ...]  # the stored ones
    engine: str
    engine_arguments: tuple[str, ...]
    partition_key: tuple[str, ...]
    pruning_key: tuple[str, ...]  # the elements of it whose values survive as text
    sorting_key: tuple[str, ...]
    time_column: str  # by which Iceberg is best partitioned; empty if there is none
    has_ttl: bool
    row_bytes: int  # on average, uncompressed
    stored_row_bytes: int

    @property
    def local(self) -> TableName:
        return self.topology.local

    @property
    def replicated(self) -> bool:
        return is_replicated(self.engine)

    @property
    def merges(self) -> str:
        """Replacing, Summing and so on; empty if merges change no row."""
        return merging_mode(self.engine)

    @property
    def version(self) -> str:
        return self.engine_arguments[0] if self.engine_arguments else ""

    @property
    def is_void(self) -> str:
        """True of a row that FINAL still shows and a merge removes: one whose sums are all 0."""
        if self.merges != "Summing":
            return "0"
        keys = columns_in(" ".join(self.sorting_key + self.partition_key))
        named = columns_in(" ".join(self.engine_arguments))
        zeros = [
            f"ifNull({identifier(column.name)} = 0, 1)"
            for column in self.columns
            if parse_type(column.type).core.is_number
            and (column.name in named if named else column.name not in keys)
        ]
        return " AND ".join(zeros) or "0"

    @property
    def names(self) -> str:
        return ", ".join(identifier(column.name) for column in self.columns)

    @property
    def partition_id(self) -> str:
        """What `_partition_id` would be, for a row anywhere."""
        return f"partitionID({', '.join(self.partition_key)})" if self.partition_key else "'all'"


async def describe(
    clickhouse: ClickHouse, table: TableName, columns: Sequence[Column], predicate: str
) -> HotTable:
    """Raises if moving rows out of the table could change an answer."""
    stored = tuple(column for column in columns if column.default_kind != "ALIAS")
    topology = await topology_of(clickhouse, table)
    local = topology.local
    select = f"""
        SELECT engine, engine_full, partition_key, sorting_key, timezone() AS zone, kinds, sizes
        FROM system.tables AS t,
            (SELECT groupArray([name, type]) AS kinds FROM system.columns
             WHERE {local.condition("table")} AND default_kind NOT IN ('ALIAS', 'EPHEMERAL')) AS c,
            (SELECT [sum(rows), sum(data_uncompressed_bytes), sum(data_compressed_bytes)] AS sizes
             FROM system.parts WHERE {local.condition("table")} AND active) AS p
        WHERE {local.condition()}"""
    shards = await clickhouse.rows(topology.on_every_shard(select), EXACT)
    if not shards or not is_merge_tree(shards[0][0]):
        raise UnmovableError(
            table, "it is neither a MergeTree table nor a Distributed table over one"
        )
    engine, engine_full, partition_text, sorting_text, *_ = shards[0]
    if len({(shard[0], shard[2], shard[3]) for shard in shards}) > 1:
        raise UnmovableError(table, f"its shards disagree on the engine or the keys of {local}")
    types = {column.name: column.type for column in stored}
    for shard in shards:
        if unlike := sorted(dict(dict(shard[5]).items() ^ types.items())):
            raise UnmovableError(
                table, f"{local} and the hybrid table differ in {', '.join(unlike)}"
            )
    partition_key, sorting_key = _elements(partition_text), _elements(sorting_text)
    if len({shard[4] for shard in shards}) > 1 and any(
        "DateTime" in types[name] for name in _columns_in(partition_text, stored)
    ):
        raise UnmovableError(table, "its shards cut partitions in different time zones")

    cores = {name: parse_type(kind).core for name, kind in types.items()}
    times = [name for name, core in cores.items() if core.is_date or core.is_time]
    named = [*_columns_in(predicate, stored), *_columns_in(partition_text, stored)]
    rows, raw, compressed = map(sum, zip(*(shard[6] for shard in shards), strict=True))
    arguments = TableFunction.parse(engine_full).arguments
    source = HotTable(
        table=table,
        topology=topology,
        columns=stored,
        engine=engine,
        engine_arguments=arguments[2:] if is_replicated(engine) else arguments,
        partition_key=partition_key,
        pruning_key=await _pruning_key(clickhouse, table, partition_key),
        sorting_key=sorting_key,
        time_column=next((name for name in named if name in times), ""),
        has_ttl=any(token.key == "TTL" for token in tokenize(engine_full)),
        row_bytes=raw // max(rows, 1) + 1,
        stored_row_bytes=compressed // max(rows, 1) + 1,
    )
    _check_merges(source, predicate, columns)
    return source


def _check_merges(source: HotTable, predicate: str, columns: Sequence[Column]) -> None:
    if not source.merges:
        return
    if why := _REFUSED.get(source.merges):
        raise UnmovableError(source.table, f"it is a {source.engine}, and {why}")
    if source.merges == "Replacing" and len(source.engine_arguments) > 1:
        why = "a later row could no longer delete one that has moved"
        raise UnmovableError(source.table, f"it is a {source.engine} with is_deleted, and {why}")
    # Rows that merge with each other must stay on one side, and within one partition.
    bare = {unquote(element) for element in source.sorting_key}
    deciding = [predicate, *(key for key in source.partition_key if key not in source.sorting_key)]
    for name in _columns_in(" ".join(deciding), columns):
        if name not in bare:
            raise UnmovableError(
                source.table,
                f"it is a {source.engine} whose ORDER BY lacks {name}, so rows that merge into "
                "one could end up in different segments or partitions",
            )


async def _pruning_key(
    clickhouse: ClickHouse, table: TableName, key: tuple[str, ...]
) -> tuple[str, ...]:
    if not key:
        return ()
    described = await clickhouse.rows(f"DESCRIBE (SELECT {', '.join(key)} FROM {table.sql})")
    return tuple(
        element
        for element, (_, kind, *_) in zip(key, described, strict=True)
        if re.fullmatch(r"U?Int\d+|Date|Date32", kind)
    )


def _elements(key: str) -> tuple[str, ...]:
    listed = TableFunction.parse(key if key.startswith("tuple(") else f"tuple({key})").arguments
    if len(listed) == 1 and key.startswith("(") and TableFunction.parse(f"f{key}").sql == f"f{key}":
        return _elements(key[1:-1])
    return tuple(element.removesuffix(" DESC") for element in listed)


def _columns_in(expression: str, columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns if column.name in columns_in(expression)]
