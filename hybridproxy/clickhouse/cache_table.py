"""The table in which proxies leave partial results for each other, and for their next start.

It has a database of its own, so that a grant on the hybrid table's database does not cover it.
"""

from __future__ import annotations

import base64
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, identifier, literal

TABLE = TableName("hybridproxy", "partials_v1")
_MARK = literal("hybridproxy cache")
_COLUMNS = "key String, slices UInt32, covers String, native String"
_ENGINE = (
    "MergeTree PARTITION BY toStartOfHour(at) ORDER BY key TTL at + INTERVAL 7 DAY "
    "SETTINGS index_granularity = 1, ttl_only_drop_parts = 1, old_parts_lifetime = 0"
)


class StoredPartial(NamedTuple):
    key: str
    slices: int
    covers: str  # a digest of those slices
    native: bytes


async def read(clickhouse: ClickHouse, keys: Collection[str]) -> list[StoredPartial]:
    """Aggregate states are read back only by the version that wrote them."""
    rows = await clickhouse.rows(
        f"SELECT key, slices, covers, base64Encode(native) FROM {TABLE.sql} "
        f"WHERE {among('key', keys)} AND version = version() LIMIT 1 BY key, covers",
        QUIET,
    )
    return [StoredPartial(key, n, covers, base64.b64decode(text)) for key, n, covers, text in rows]


async def write(clickhouse: ClickHouse, partials: Sequence[StoredPartial]) -> None:
    lines = "".join(
        f"{each.key}\t{each.slices}\t{each.covers}\t{base64.b64encode(each.native).decode()}\n"
        for each in partials
    )
    insert = (
        f"INSERT INTO {TABLE.sql} SELECT key, slices, covers, base64Decode(native), version(), "
        f"now() FROM input({literal(_COLUMNS)}) FORMAT TabSeparated\n{lines}"
    )
    try:
        await clickhouse.execute(insert, QUIET)
    except ClickHouseError as error:
        if error.code not in GONE:
            raise
        await _create(clickhouse)
        await clickhouse.execute(insert, QUIET)


async def evict(clickhouse: ClickHouse, max_size: int) -> None:
    """The oldest go first, an hour's worth at a time."""
    for [partition] in await clickhouse.rows(
        "SELECT partition_id FROM (SELECT partition_id, sum(sum(bytes_on_disk)) OVER "
        f"(ORDER BY partition_id DESC) AS newer FROM system.parts WHERE {TABLE.condition('table')} "
        f"AND active GROUP BY partition_id) WHERE newer > {max_size}",
        QUIET,
    ):
        await clickhouse.execute(f"ALTER TABLE {TABLE.sql} DROP PARTITION ID {literal(partition)}")


async def drop(clickhouse: ClickHouse, *, database_too: bool = False) -> None:
    """With its files. The next write creates it again."""
    database = literal(TABLE.database)
    [[has_table, is_alone]] = await clickhouse.rows(
        f"SELECT countIf(name = {literal(TABLE.name)} AND comment = {_MARK}) AS ours, "
        f"ours = count() AND {database} IN (SELECT name FROM system.databases "
        f"WHERE comment = {_MARK}) FROM system.tables WHERE database = {database}",
        QUIET,
    )
    if has_table:
        await clickhouse.execute(f"DROP TABLE IF EXISTS {TABLE.sql} SYNC")
    if database_too and is_alone:
        await clickhouse.execute(f"DROP DATABASE IF EXISTS {identifier(TABLE.database)}")


async def _create(clickhouse: ClickHouse) -> None:
    database = identifier(TABLE.database)
    await clickhouse.execute(f"CREATE DATABASE IF NOT EXISTS {database} COMMENT {_MARK}")
    await clickhouse.execute(
        f"CREATE TABLE IF NOT EXISTS {TABLE.sql} ({_COLUMNS}, version String, at DateTime) "
        f"ENGINE = {_ENGINE} COMMENT {_MARK}"
    )
