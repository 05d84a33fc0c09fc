"""A year of generated web events, in types that Iceberg lacks: UInt64, Enum, DateTime."""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.embedded.node import EmbeddedNode

_SCHEMA = """
CREATE TABLE {table}
(
    event_date Date,
    event_time DateTime,
    user_id UInt64,
    session_id UUID,
    country LowCardinality(String),
    device Enum8('desktop' = 1, 'mobile' = 2, 'tablet' = 3),
    url String,
    status UInt16,
    duration_ms UInt32,
    revenue Decimal(18, 2),
    score Nullable(Float64),
    tags Array(String),
    props Map(String, String),
    PROJECTION daily
    (
        SELECT event_date, country, device, count(), sum(revenue), sum(duration_ms)
        GROUP BY event_date, country, device
    )
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(event_date)
ORDER BY (event_time, user_id)
"""

_EVENTS = """(
SELECT
    toDate(event_time) AS event_date,
    toDateTime('2025-01-01 00:00:00') + intDiv(number * 31536000, {rows}) AS event_time,
    cityHash64(intHash32(number) % intDiv({rows}, 24), 'user') AS user_id,
    reinterpretAsUUID(sipHash128(intDiv(number, 7))) AS session_id,
    ['US', 'US', 'US', 'DE', 'DE', 'FR', 'GB', 'JP', 'BR', 'IN', 'CI', '']
        [1 + cityHash64(number, 1) % 12] AS country,
    ['desktop', 'mobile', 'mobile', 'tablet'][1 + cityHash64(number, 2) % 4] AS device,
    concat(
        ['/p/', '/p/', '/search?q=', '/café/'][1 + cityHash64(number, 3) % 4],
        toString(intDiv(100000, 1 + cityHash64(number, 4) % 100000) + cityHash64(number, 5) % 500)
    ) AS url,
    [200, 200, 200, 200, 200, 301, 404, 500][1 + cityHash64(number, 6) % 8] AS status,
    if(number % 9973 = 0, 4000000000, cityHash64(number, 7) % 5000) AS duration_ms,
    if(cityHash64(number, 8) % 5 = 0, toDecimal64(cityHash64(number, 9) % 50000, 2) / 100, 0)
        AS revenue,
    if(cityHash64(number, 10) % 4 = 0, NULL, cityHash64(number, 11) % 4096 / 64) AS score,
    arraySlice(
        ['promo', 'new', 'app', 'email'], 1 + cityHash64(number, 12) % 4, cityHash64(number, 13) % 3
    ) AS tags,
    if(
        number % 3 = 0,
        map(),
        map('plan', ['free', 'pro'][1 + cityHash64(number, 14) % 2], 'ab', toString(number % 4))
    ) AS props
FROM numbers({rows})
)"""


def events(rows: int) -> str:
    """A subquery with the same rows on any node, spread evenly over 2025.

    event_time is unique, and user_id covers all of UInt64.
    """
    return _EVENTS.format(rows=rows)


def load_mergetree(nodes: Sequence[EmbeddedNode], table: str, rows: int, where: str = "1") -> None:
    """Create the table on each node, and share the rows out among them."""
    for index, node in enumerate(nodes):
        node.sql(_SCHEMA.format(table=table))
        node.sql(
            f"INSERT INTO {table} SELECT * FROM {events(rows)} "
            f"WHERE ({where}) AND intHash32(user_id) % {len(nodes)} = {index}"
        )


def load_sharded(nodes: Sequence[EmbeddedNode], name: str, rows: int, where: str = "1") -> None:
    """db.NAME_local on every shard, and the Distributed table db.NAME on the first."""
    load_mergetree(nodes, f"db.{name}_local", rows, where)
    nodes[0].sql(
        f"CREATE TABLE db.{name} AS db.{name}_local "
        f"ENGINE = Distributed(main, db, {name}_local, intHash32(user_id))"
    )
