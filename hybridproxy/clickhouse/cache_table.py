"""Drops the table in which earlier releases shared cold results.

It showed them to every account that could read its database.
"""

from __future__ import annotations

import logging
import weakref

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName
from hybridproxy.sql.quote import identifier, literal

log = logging.getLogger(__name__)

_TABLE = TableName("hybridproxy", "partials_v1")
_MARK = literal("hybridproxy cache")

_cleared: weakref.WeakSet[ClickHouse] = weakref.WeakSet()


async def drop_cache_table(clickhouse: ClickHouse) -> None:
    """Also its database, if that is ours and holds nothing else. It looks once for a connection."""
    if clickhouse in _cleared:
        return
    database = literal(_TABLE.database)
    [[has_table, is_alone]] = await clickhouse.rows(
        f"SELECT countIf(name = {literal(_TABLE.name)} AND comment = {_MARK}) AS ours, "
        f"ours = count() AND {database} IN (SELECT name FROM system.databases "
        f"WHERE comment = {_MARK}) FROM system.tables WHERE database = {database}",
        QUIET,
    )
    statements = []
    if has_table:
        statements.append(f"DROP TABLE IF EXISTS {_TABLE.sql} SYNC")
    if is_alone:
        statements.append(f"DROP DATABASE IF EXISTS {identifier(_TABLE.database)}")
    for statement in statements:
        try:
            await clickhouse.execute(statement)
        except ClickHouseError as error:
            log.warning(
                "An earlier release left cold results in %s on %s, which cannot be dropped: %s. "
                "Run: %s",
                *(_TABLE, clickhouse.url, brief(error), statement),
            )
            break
    _cleared.add(clickhouse)
