"""The MergeTree table behind a segment, and whether its rows can be moved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import TableEngine, Topology, topology_of
from hybridproxy.errors import UnmovableError
from hybridproxy.model import Column, SkipIndex, TableName, digest
from hybridproxy.mover.preflight.keys import follows_from_sorting_key
from hybridproxy.sql.engines import has_replication_log, is_merge_tree, is_replicated
from hybridproxy.sql.lexer import tokens_of
from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import parse_type
from hybridproxy.statements.partitions import key_expressions, partition_id
from hybridproxy.tables.merging import Merging
from hybridproxy.tables.offsets import SETTING, shard_sql
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.validate.checksum import row_hash

_NUMBERED = re.compile(rf"\b{SETTING} = (1|true)\b")


@dataclass(frozen=True)
class HotTable:
    table: TableName  # reading it gives each shard's rows once
    topology: Topology
    engine: TableEngine  # of the table that stores the rows
    merging: Merging
    range_key: tuple[str, ...]  # the elements of the partition key that tell ranges apart
    pruning_key: tuple[str, ...]  # those of them whose values survive as text
    time_column: str  # by which Iceberg is best partitioned; empty if there is none
    uuids: tuple[str, ...]
    has_patches: bool  # they change rows, and leave the parts' names as they are
    row_bytes: int  # on average, uncompressed
    stored_row_bytes: int
    aliases: tuple[str, ...]  # the names of its ALIAS columns
    nullable_key: bool  # an element of `range_key` may be NULL
    numbers_blocks: bool  # each row keeps its block number, on every shard
    has_replicas: bool  # or may have
    column_mutation: int = 0  # the last that dropped, renamed, cleared or filled a column
    merges_are_held: bool = False  # by this mover's trim

    @property
    def local(self) -> TableName:
        return self.topology.local

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.merging.columns

    @property
    def sorting_key(self) -> tuple[str, ...]:
        return self.merging.sorting_key

    @property
    def skip_indexes(self) -> tuple[SkipIndex, ...]:
        return self.engine.skip_indexes

    @property
    def replicated(self) -> bool:
        return is_replicated(self.engine.engine)

    @property
    def has_replication_log(self) -> bool:
        return has_replication_log(self.engine.engine)

    @property
    def may_have_offsets(self) -> bool:
        """Not where several servers each number the same rows for themselves."""
        return self.has_replication_log or not self.has_replicas

    @property
    def trims_by_offset(self) -> bool:
        return self.may_have_offsets and self.numbers_blocks

    @property
    def has_offsets(self) -> bool:
        """Where rows fold, the next merge could spoil them, unless merges are held back."""
        return self.trims_by_offset and (self.merges_are_held or not self.merging.adds)

    @property
    def shard(self) -> str:
        """The number of a row's shard."""
        return shard_sql(self.topology.remote)

    @property
    def has_ttl(self) -> bool:
        return any(token.key == "TTL" for token in tokens_of(self.engine.engine_full))

    @property
    def hash(self) -> str:
        return row_hash(self.columns)

    @property
    def hashed_columns(self) -> str:
        """Checksums that were taken under another value cannot be compared."""
        columns = [(column.type, column.default_expression) for column in self.columns]
        return digest(columns, self.column_mutation)[:8]

    @property
    def range_id(self) -> str:
        """For a row anywhere. As a rule it is what `_partition_id` would be."""
        range_id = partition_id(_as_tuple(self.range_key))
        return f"ifNull({range_id}, 'null')" if self.nullable_key else range_id

    @property
    def former_range_id(self) -> str:
        """As earlier releases spelled it. They exported only rows for which both are equal."""
        return f"partitionID({', '.join(self.range_key)})"

    @property
    def by_partition(self) -> bool:
        return self.range_key == self.merging.partition_key and not self.nullable_key

    @property
    def hot_range_id(self) -> str:
        return "_partition_id" if self.by_partition else self.range_id

    async def check_predicate(self, clickhouse: ClickHouse, predicate: str) -> None:
        """Rows that merge with each other must lie on one side of it."""
        merging = self.merging
        if merging.mode and not await follows_from_sorting_key(clickhouse, merging, predicate):
            names = ", ".join(_columns_in(predicate, self.columns)) or predicate
            in_key = set(_columns_in(" ".join(self.sorting_key), self.columns))
            raise UnmovableError(
                self.table,
                f"it is a {self.engine.engine}, and {predicate} cuts through a value of its "
                f"ORDER BY ({', '.join(self.sorting_key)}). Choose a watermark at which that "
                "changes, such as midnight for toDate()"
                if in_key.intersection(_columns_in(predicate, self.columns))
                else f"it is a {self.engine.engine} whose ORDER BY lacks {names}, so rows that "
                "merge into one could end up in different segments. Tier it by a column of its "
                "ORDER BY",
            )


def numbers_blocks(engine_full: str) -> bool:
    return bool(_NUMBERED.search(engine_full))


async def describe(
    clickhouse: ClickHouse, table: TableName, columns: Sequence[Column], predicate: str
) -> HotTable:
    """Raises if moving rows out of the table could change an answer."""
    topology = await topology_of(clickhouse, table)
    local, ours = topology.local, topology.local.condition("table")
    select = f"""
        SELECT toString(uuid) AS id, timezone() AS zone, kinds, sizes,
            {", ".join(TableEngine._fields)}
        FROM system.tables AS t,
            (SELECT groupArray([name, type]) AS kinds FROM system.columns
             WHERE {ours} AND default_kind NOT IN ('ALIAS', 'EPHEMERAL')) AS c,
            (SELECT [sum(rows), sum(data_uncompressed_bytes), sum(data_compressed_bytes),
                countIf(startsWith(partition_id, 'patch-'))] AS sizes
             FROM system.parts WHERE {ours} AND active) AS p
        WHERE {local.condition()}"""
    shards = await clickhouse.rows(topology.on_every_shard(select), EXACT)
    engines = [TableEngine(*shard[4:]) for shard in shards]
    if not shards or not is_merge_tree((engine := engines[0]).engine):
        raise UnmovableError(
            table, "it is neither a MergeTree table nor a Distributed table over one"
        )
    if len({(each.engine, each.partition_key, each.sorting_key) for each in engines}) > 1:
        raise UnmovableError(table, f"its shards disagree on the engine or the keys of {local}")
    merging = Merging.of(engine.keys, columns, zone=shards[0][1])
    if merging.mode == "Graphite":
        why = "rows that have moved would no longer be rolled up"
        raise UnmovableError(table, f"it is a {engine.engine}, and {why}")
    types = {column.name: column.type for column in merging.columns}
    for shard in shards:
        if unlike := sorted(dict(dict(shard[2]).items() ^ types.items())):
            raise UnmovableError(
                table, f"{local} and the hybrid table differ in {', '.join(unlike)}"
            )
    partitioned_by = _columns_in(engine.partition_key, merging.columns)
    if len({shard[1] for shard in shards}) > 1 and any(
        "DateTime" in types[name] for name in partitioned_by
    ):
        raise UnmovableError(table, "its shards cut partitions in different time zones")

    cores = {name: parse_type(kind).core for name, kind in types.items()}
    named = [*_columns_in(predicate, merging.columns), *partitioned_by]
    rows, raw, compressed, patches = map(sum, zip(*(shard[3] for shard in shards), strict=True))
    # FINAL merges the rows of a key across partitions, so those must be one range.
    range_key = tuple(
        [
            element
            for element in merging.partition_key
            if not merging.mode or await follows_from_sorting_key(clickhouse, merging, element)
        ]
    )
    key_types = await _types_of(clickhouse, table, range_key)
    # All rows with a NULL in the key are one range, whatever the key's other elements are.
    nullable_key = any("Nullable(" in kind for kind in key_types)
    return HotTable(
        table=table,
        topology=topology,
        engine=engine,
        merging=merging,
        range_key=range_key,
        pruning_key=tuple(
            element
            for element, kind in zip(key_expressions(_as_tuple(range_key)), key_types, strict=True)
            if re.fullmatch(r"U?Int\d+|Date|Date32", kind) and not nullable_key
        ),
        aliases=tuple(column.name for column in columns if column.default_kind == "ALIAS"),
        nullable_key=nullable_key,
        numbers_blocks=all(numbers_blocks(each.engine_full) for each in engines),
        has_replicas=is_replicated(engine.engine) or await _has_twins(clickhouse, topology),
        time_column=next((n for n in named if cores[n].is_date or cores[n].is_time), ""),
        uuids=tuple(sorted(shard[0] for shard in shards)),
        has_patches=bool(patches),
        row_bytes=raw // max(rows, 1) + 1,
        stored_row_bytes=compressed // max(rows, 1) + 1,
    )


async def _has_twins(clickhouse: ClickHouse, topology: Topology) -> bool:
    """Whether a shard has several servers. Those of remote() are not known."""
    if not topology.cluster:
        return topology.remote
    listed = f"FROM system.clusters WHERE cluster = {literal(topology.cluster)}"
    return bool(await clickhouse.value(f"SELECT max(replica_num) > 1 {listed}", EXACT))


async def _types_of(clickhouse: ClickHouse, table: TableName, key: tuple[str, ...]) -> list[str]:
    if not key:
        return []
    described = await clickhouse.rows(f"DESCRIBE (SELECT {', '.join(key)} FROM {table.sql})", EXACT)
    return [kind for _, kind, *_ in described]


def _as_tuple(key: Sequence[str]) -> str:
    return f"tuple({', '.join(key)})"


def _columns_in(expression: str, columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns if column.name in columns_in(expression)]
