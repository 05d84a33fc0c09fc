"""Which tables are tiered is a fact in ClickHouse, whatever the file says."""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.ddl.marks import MARK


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


async def find_tables_of(clickhouse: ClickHouse, uuids: Collection[str]) -> dict[str, TableName]:
    """The name of each of these tables that has one."""
    if not uuids:
        return {}
    rows = await clickhouse.rows(
        "SELECT database, name, toString(uuid) AS id FROM system.tables "
        f"WHERE {among('id', uuids)} ORDER BY database, name",
        PROMPT,
    )
    return {uuid: TableName(database, name) for database, name, uuid in rows}
