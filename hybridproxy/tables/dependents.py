"""The objects through which a query can read a table without naming it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import Dependent, HybridTable, TableName
from hybridproxy.sql.mentions import mentions, mentions_besides_inserts

_KINDS = {
    "View": "view",
    "MaterializedView": "materialized view",
    "Dictionary": "dictionary",
    **{name: f"{name} table" for name in ("Merge", "Distributed", "Buffer", "Alias", "Proxy")},
}
_STORING = ("materialized view", "dictionary")
# For a query on system.tables.
READER_ENGINES = (
    f"(engine IN {tuple(_KINDS)} "
    "AND database NOT IN ('system', 'information_schema', 'INFORMATION_SCHEMA'))"
)


@dataclass(frozen=True)
class Reader:
    name: TableName  # a function has no database
    kind: str
    text: str  # the part of its definition that can name a table
    select: str = ""  # of a plain view, which can stand in for its name

    @property
    def is_fed_by_inserts(self) -> bool:
        return self.kind == "materialized view" and not self.text.startswith("REFRESH ")

    def reads(self, table: TableName) -> bool:
        find = mentions_besides_inserts if self.is_fed_by_inserts else mentions
        return bool(find(self.text, table, self.name.database or table.database))


async def read_readers(clickhouse: ClickHouse) -> list[Reader]:
    return [*await read_reading_tables(clickhouse), *await read_reading_functions(clickhouse)]


async def read_reading_tables(clickhouse: ClickHouse) -> list[Reader]:
    """Without the proxy's own objects, which are known to be right."""
    others = (
        f"FROM system.tables WHERE {READER_ENGINES} AND NOT startsWith(comment, 'hybridproxy {{')"
    )
    # Only a filter on the name keeps ClickHouse from printing our own views, which are long.
    rows = await clickhouse.rows(
        "SELECT database, name, engine, engine_full, as_select, create_table_query "
        f"{others} AND name IN (SELECT name {others})",
        QUIET,
    )
    found = []
    for database, name, engine, engine_full, select, created in rows:
        refreshes = engine == "MaterializedView" and " REFRESH " in created.removesuffix(select)
        # A dictionary's source and a table function's arguments follow the list of columns.
        text = select or engine_full or re.split(r" SOURCE\(|\) AS ", created, maxsplit=1)[-1]
        found.append(
            Reader(
                TableName(database, name),
                _KINDS[engine],
                f"REFRESH {text}" if refreshes else text,
                select if engine == "View" else "",
            )
        )
    return found


async def read_reading_functions(clickhouse: ClickHouse) -> list[Reader]:
    """It is slow, since ClickHouse goes through all of its own functions."""
    found = []
    with contextlib.suppress(ClickHouseError):
        functions = "SELECT name, create_query FROM system.functions WHERE create_query != ''"
        for name, text in await clickhouse.rows(functions, QUIET):
            if "SELECT" in text:
                found.append(Reader(TableName("", name), "function", text))
    return found


def dependents_of(
    tables: Collection[TableName], readers: Sequence[Reader]
) -> dict[TableName, Reader]:
    """At any depth. What reads a materialized view reads the rows that the view has stored."""
    found: dict[TableName, Reader] = {}
    reached: Iterable[TableName] = tables
    while more := {
        reader.name: reader
        for table in reached
        for reader in readers
        if reader.name not in found and reader.name not in tables and reader.reads(table)
    }:
        found |= more
        reached = [n for n, r in more.items() if r.kind not in _STORING]
    return found


def dependents_in_place(
    tables: Iterable[HybridTable], readers: Sequence[Reader]
) -> dict[TableName, Dependent]:
    """Those that read a table in place when they are queried. Others store what they have read."""
    found = {}
    for table in tables:
        if not table.in_place:
            continue
        names = {table.name, *table.hot_tables}
        for local in names - {table.name}:
            found[local] = Dependent(table.name, "the table of one shard")
        for name, reader in dependents_of(names, readers).items():
            if reader.kind not in _STORING:
                found[name] = Dependent(table.name, f"a {reader.kind}", reader.select)
    return found
