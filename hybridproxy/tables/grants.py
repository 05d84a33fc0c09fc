"""The rights that the proxy's own account needs."""

from __future__ import annotations

import re

from hybridproxy.clickhouse import ClickHouse, ClickHouseError
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.schema import Config
from hybridproxy.model import TableName
from hybridproxy.sql.quote import readable
from hybridproxy.tables.faults import TableError, brief

_ACCESS_DENIED = 497
_READ_ONLY = 164
_NAMED = re.compile(r"necessary to have the grant (.+?)(?:\.\s|\.?$)")
_ROUTER_TABLES = ("system.row_policies", "system.functions")


def is_denied(error: Exception) -> bool:
    return isinstance(error, ClickHouseError) and error.code in (_ACCESS_DENIED, _READ_ONLY)


def _to_publish(config: Config, name: TableName) -> list[str]:
    """What only a table function needs, ClickHouse names itself."""
    table = config.hybrid_tables[name]
    sources = [parse_table_name(each.source or "", name.database) for each in table.segments]
    rights = "SELECT, CREATE VIEW, DROP VIEW"
    if not all(sources):
        rights += ", CREATE TABLE, DROP TABLE"
    grants = [f"{rights} ON {readable(name.database)}.*"]
    grants += [
        f"SELECT ON {readable(source.database)}.*"
        for source in sources
        if source and source.database != name.database
    ]
    return list(dict.fromkeys(grants))


async def check_publishing_rights(clickhouse: ClickHouse, config: Config, name: TableName) -> None:
    for grant in _to_publish(config, name):
        if not await _has(clickhouse, grant):
            raise _lacking(config, name, grant)


async def check_router_rights(clickhouse: ClickHouse) -> str:
    """What is lacking for queries to be planned, or nothing. The views work without it."""
    lacking = [
        f"\nGRANT SELECT ON {table} TO {readable(clickhouse.user)};"
        for table in _ROUTER_TABLES
        if not await _has(clickhouse, f"SELECT ON {table}")
    ]
    return f"Every query takes the slow view until you run:{''.join(lacking)}" if lacking else ""


def refusal(config: Config, name: TableName, error: ClickHouseError) -> TableError:
    user = readable(config.upstream.user)
    if error.code == _READ_ONLY:
        return TableError(
            name, f"the account {user} is read-only. Give it a profile with readonly=0."
        )
    named = _NAMED.search(brief(error))
    return _lacking(config, name, named[1]) if named else TableError(name, f"{brief(error)}.")


def _lacking(config: Config, name: TableName, grant: str) -> TableError:
    user = readable(config.upstream.user)
    usual = [*_to_publish(config, name), *(f"SELECT ON {table}" for table in _ROUTER_TABLES)]
    statements = "".join(f"\nGRANT {each} TO {user};" for each in dict.fromkeys([grant, *usual]))
    return TableError(name, f"the account {user} lacks {grant}. It needs:{statements}")


async def _has(clickhouse: ClickHouse, grant: str) -> bool:
    return bool(int(await clickhouse.execute(f"CHECK GRANT {grant}", {"log_queries": "0"})))
