"""The rights that the proxy's own account needs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from hybridproxy.clickhouse.capabilities import has_grant
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, brief
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.schema import Config
from hybridproxy.config.tables import SegmentConfig
from hybridproxy.model import TableName
from hybridproxy.sql.quote import readable
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.fence.rules import ACCESS_TABLES, POLICY_RIGHTS

_NAMED = re.compile(r"necessary to have the grant (.+?)(?:\.\s|\.?$)")
_ROUTER_TABLES = ("system.row_policies", "system.functions")
# By how a table function begins. For any other, ClickHouse names the right itself.
_SOURCE_RIGHTS = {
    "cluster": "REMOTE",
    "remote": "REMOTE",
    "icebergLocal": "FILE",
    "file": "FILE",
    "icebergAzure": "AZURE",
    "iceberg": "S3",
    "s3": "S3",
    "url": "URL",
}


@contextlib.contextmanager
def naming_grants(config: Config, name: TableName) -> Iterator[None]:
    """Turns ClickHouse's denial into the grants that are needed."""
    try:
        yield
    except ClickHouseError as error:
        if error.code == Code.READONLY:
            problem = (
                f"the account {config.upstream.user} is read-only. Its profile needs readonly=0."
            )
            raise TableError(name, problem) from None
        if error.code != Code.ACCESS_DENIED:
            raise
        if named := _NAMED.search(brief(error)):
            raise _lacking(config, name, named[1]) from None
        raise TableError(name, f"{brief(error)}.") from None


async def check_publishing_rights(clickhouse: ClickHouse, config: Config, name: TableName) -> None:
    source = config.hybrid_tables[name].segments[0].source or ""
    view = name.all_rows if parse_table_name(source, name.database) == name else name
    grant = f"{_rights_beside(config, name)} ON {'.'.join(map(readable, view))}"
    if not await has_grant(clickhouse, grant):
        raise _lacking(config, name, grant)


async def check_router_rights(clickhouse: ClickHouse) -> str:
    """What is lacking for queries to be planned, or nothing. The views work without it."""
    lacking = [
        f"\nGRANT SELECT ON {table} TO {readable(clickhouse.user)};"
        for table in _ROUTER_TABLES
        if not await has_grant(clickhouse, f"SELECT ON {table}")
    ]
    return f"Every query takes the slow view until you run:{''.join(lacking)}" if lacking else ""


def _lacking(config: Config, name: TableName, grant: str) -> TableError:
    user = readable(config.upstream.user)
    grants = [
        f"{_rights_beside(config, name)} ON {readable(name.database)}.*",
        *(each for s in config.hybrid_tables[name].segments for each in _to_read(config, name, s)),
        *(f"SELECT ON {table}" for table in _ROUTER_TABLES),
    ]
    if any(segment.iceberg for segment in config.hybrid_tables[name].segments):
        grants += [f"SELECT ON {table}" for table in (*ACCESS_TABLES, "system.user_directories")]
        grants.append(f"{POLICY_RIGHTS} ON {readable(name.database)}.*")
    grants.append(grant)
    statements = "".join(f"\nGRANT {each} TO {user};" for each in dict.fromkeys(grants))
    return TableError(name, f"the account {user} lacks {grant}. It needs:{statements}")


def _rights_beside(config: Config, name: TableName) -> str:
    """In the hybrid table's database. Functions and Iceberg tables are kept as tables there."""
    segments = config.hybrid_tables[name].segments
    plain = all(parse_table_name(segment.source or "", name.database) for segment in segments)
    return "SELECT, CREATE VIEW, DROP VIEW" + ("" if plain else ", CREATE TABLE, DROP TABLE")


def _to_read(config: Config, name: TableName, segment: SegmentConfig) -> Iterator[str]:
    function = segment.source or ""
    if table := parse_table_name(function, name.database):
        if table.database != name.database:
            yield f"SELECT ON {readable(table.database)}.*"
        return
    if segment.iceberg:
        warehouse = config.catalogs[segment.iceberg.catalog].get("warehouse", "")
        function = "icebergLocal" if warehouse.startswith(("file:", "/")) else "iceberg"
    rights = [right for start, right in _SOURCE_RIGHTS.items() if function.startswith(start)]
    yield f"{', '.join([*rights[:1], 'CREATE TEMPORARY TABLE'])} ON *.*"
