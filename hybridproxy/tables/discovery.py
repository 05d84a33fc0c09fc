"""Which tables are tiered is a fact in ClickHouse, whatever the file says."""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.ddl.marks import MARK
from hybridproxy.tables.dependents import Reader


async def find_owners(clickhouse: ClickHouse) -> frozenset[TableName]:
    """The hybrid tables for which a view has been published on this server, by any proxy."""
    rows = await clickhouse.rows(
        f"WITH substring(comment, {len(MARK) + 1}) AS mark "
        "SELECT DISTINCT JSONExtract(mark, if(JSONHas(mark, 'owner'), 'owner', 'name'), "
        "'Array(String)') AS owner FROM system.tables "
        f"WHERE engine = 'View' AND startsWith(comment, {literal(MARK)}) AND length(owner) = 2",
        PROMPT,
    )
    return frozenset(TableName(*owner) for [owner] in rows)


async def find_renamed(clickhouse: ClickHouse, uuids: Mapping[str, TableName]) -> list[Reader]:
    """The tables with these UUIDs. Each holds only the hot rows of the table whose name it had."""
    if not uuids:
        return []
    rows = await clickhouse.rows(
        "SELECT database, name, toString(uuid) AS id FROM system.tables "
        f"WHERE {among('id', uuids)} ORDER BY database, name",
        PROMPT,
    )
    return [
        Reader(TableName(database, name), "new name of it", f"SELECT * FROM {uuids[uuid].sql}")
        for database, name, uuid in rows
    ]
