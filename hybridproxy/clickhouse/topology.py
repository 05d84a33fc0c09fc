"""Where a table's rows are stored, looking through Distributed, cluster() and remote()."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.model import EngineKeys, SkipIndex, TableName
from hybridproxy.sql.engines import is_replicated, merging_mode
from hybridproxy.sql.lexer import Token, tokens_of, unquote
from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import split_arguments

_HERE = "system.tables"


class TableEngine(NamedTuple):
    """As system.tables has it. Empty if the table is not there."""

    engine: str = ""
    engine_full: str = ""
    sampling_key: str = ""
    sorting_key: str = ""
    partition_key: str = ""
    create_table_query: str = ""

    @property
    def keys(self) -> EngineKeys:
        return EngineKeys(
            engine=self.engine,
            engine_arguments=self._arguments,
            sorting_key=self.sorting_key,
            partition_key=self.partition_key,
            sampling_key=self.sampling_key,
        )

    @property
    def _arguments(self) -> tuple[str, ...]:
        """Of a MergeTree engine, without those of replication."""
        if not merging_mode(self.engine):
            return ()
        given = TableFunction.parse(self.engine_full).arguments
        return given[2:] if is_replicated(self.engine) else given

    @property
    def elements(self) -> list[list[Token]]:
        """The columns, indexes and projections that the CREATE statement lists."""
        tokens, depth = tokens_of(self.create_table_query), 0
        start = next((at for at, token in enumerate(tokens) if token.key == "("), len(tokens))
        for end, token in enumerate(tokens[start:], start):
            if not (depth := depth + (token.key == "(") - (token.key == ")")):
                return split_arguments(tokens[start + 1 : end])
        return []

    @property
    def projections(self) -> dict[str, str]:
        """The query of each, by name."""
        text, found = self.create_table_query, {}
        if "PROJECTION " not in text:
            return {}
        for item in self.elements:
            if item[0].text == "PROJECTION" and item[2].key == "(" and item[3].key == "SELECT":
                query = text[item[3].start : item[-1].start]
                found[unquote(item[1].text)] = query.partition(") WITH SETTINGS")[0]
        return found

    @property
    def skip_indexes(self) -> tuple[SkipIndex, ...]:
        """From the CREATE statement, since system.data_skipping_indices needs a grant."""
        text, found = self.create_table_query, []
        if " INDEX " not in text:
            return ()
        for item in self.elements:
            words = {token.text: at for at, token in enumerate(item) if token.kind == "word"}
            if item[0].text == "INDEX" and {"TYPE", "GRANULARITY"} <= words.keys():
                kind, end = words["TYPE"], words["GRANULARITY"]
                expression = text[item[2].start : item[kind - 1].end]
                full = text[item[kind + 1].start : item[end - 1].end]
                found.append(SkipIndex(unquote(item[1].text), full, expression))
        return tuple(found)


@dataclass(frozen=True)
class Topology:
    local: TableName  # the table that stores the rows on each server
    cluster: str = ""  # of those servers; empty for this one, and for remote()
    system_tables: str = field(default=_HERE, repr=False)  # reads theirs; may hold a password

    @property
    def remote(self) -> bool:
        return self.system_tables != _HERE

    def on_every_server(self, select: str) -> str:
        if not self.cluster:
            return select
        return f"SELECT * FROM clusterAllReplicas({literal(self.cluster)}, view({select}))"

    def on_every_shard(self, select: str) -> str:
        if not self.cluster:
            return select
        return f"SELECT * FROM cluster({literal(self.cluster)}, view({select}))"

    async def engine(self, clickhouse: ClickHouse) -> TableEngine:
        places = [self.system_tables]
        if self.cluster:
            # A twin on this server needs no further grant, and no shard to be up.
            places.insert(0, _HERE)
        for place in places:
            try:
                if (found := await engine_of(clickhouse, self.local, place)).engine:
                    return found
            except ClickHouseError as error:
                if not is_denied(error):
                    raise
        return TableEngine()


async def engine_of(clickhouse: ClickHouse, table: TableName, place: str = _HERE) -> TableEngine:
    columns = ", ".join(TableEngine._fields)
    rows = await clickhouse.rows(
        f"SELECT {columns} FROM {place} WHERE {table.condition()} LIMIT 1", QUIET
    )
    return TableEngine(*rows[0]) if rows else TableEngine()


async def topology_of(
    clickhouse: ClickHouse, table: TableName, function: TableFunction | None = None
) -> Topology:
    """`function` is the table function that `table` keeps, if it keeps one."""
    if not function and (found := await engine_of(clickhouse, table)).engine == "Distributed":
        function = TableFunction.parse(found.engine_full)
    if not (remote := function.remote_table() if function else None):
        return Topology(table)
    local, system_tables = remote
    cluster = unquote(system_tables.arguments[0]) if system_tables.name == "cluster" else ""
    for macro in re.findall(r"\{(\w+)\}", cluster):
        value = await clickhouse.value(f"SELECT getMacro({literal(macro)})", QUIET)
        cluster = cluster.replace(f"{{{macro}}}", value)
    return Topology(local, cluster, system_tables.sql)
