"""A table of request logs, with the indexes and the projection that such a table has."""

import contextlib
import subprocess
import sys

from benchmarks.peers import scratch
from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import KEEPER, Tiering
from tests.support.proxy import COMMAND

COLUMNS = """time DateTime64(3), tenant UInt64, request_id String, host LowCardinality(String),
    method Enum8('GET' = 1, 'POST' = 2, 'DELETE' = 3), status UInt16, micros UInt32, path String,
    labels Map(LowCardinality(String), String),
    INDEX requests request_id TYPE bloom_filter(0.001) GRANULARITY 1,
    PROJECTION hourly (SELECT toStartOfHour(time), host, count(), sum(micros), max(micros)
        GROUP BY toStartOfHour(time), host)"""
ENGINE = "MergeTree PARTITION BY toYYYYMM(time) ORDER BY (tenant, time)"
QUERIES = {
    "count": "SELECT count() FROM $T",
    "by projection": "SELECT host, count(), max(micros) FROM $T GROUP BY host ORDER BY host",
    "by status": "SELECT method, status, count() FROM $T GROUP BY ALL ORDER BY ALL",
    "by day": "SELECT toDate(time), countIf(status >= 500) FROM $T GROUP BY 1 ORDER BY 1",
    "top paths": "SELECT path, count() AS n FROM $T GROUP BY path ORDER BY n DESC, path LIMIT 10",
    "one tenant": "SELECT status, sum(micros) FROM $T WHERE tenant = intHash64(17) "
    "GROUP BY status ORDER BY status",
    "one request": "SELECT * FROM $T WHERE request_id = lower(hex(sipHash128(toUInt64(4711))))",
    "one hour": "SELECT count(), uniqExact(path) FROM $T "
    "WHERE time >= '2025-02-03 10:00:00' AND time < '2025-02-03 11:00:00'",
    "slowest": "SELECT * FROM $T ORDER BY micros DESC, time, request_id LIMIT 5",
    "latest": "SELECT * FROM $T ORDER BY time DESC, request_id LIMIT 20",
}


def rows(count, days=181):
    """Spread evenly over so many days from 2025-01-01."""
    return f"""SELECT
        fromUnixTimestamp64Milli(toInt64(1735689600000 + number * {days * 86_400_000 // count})),
        intHash64(cityHash64(number, 1) % 500), lower(hex(sipHash128(number))),
        'web-' || toString(cityHash64(number, 2) % 24), [1, 1, 1, 2, 2, 3][1 + number % 6],
        [200, 200, 200, 200, 204, 304, 404, 503][1 + cityHash64(number, 3) % 8],
        intDiv(90000000, 1 + cityHash64(number, 4) % 90000) + cityHash64(number, 5) % 999,
        '/api/items/' || toString(intDiv(50000, 1 + cityHash64(number, 6) % 50000)),
        map('region', ['eu', 'us', 'ap'][1 + number % 3])
        FROM numbers({count})"""


@contextlib.contextmanager
def server(extra_config=""):
    with scratch() as folder:
        [node] = shards(folder, 1, users=KEEPER)
        node.extra_config = extra_config
        with running([node]):
            node.sql("CREATE DATABASE db")
            yield node


def loaded(node, stem, count, days=181, engine=ENGINE, **options):
    """A hybrid table that is all hot, and a plain one with the same rows."""
    print(f"Loading {count:,} rows ...", file=sys.stderr)
    table = Tiering([node], stem, COLUMNS, engine, cluster="", key="time", **options).create()
    table.fill(rows(count, days))
    for each in (table.local, table.plain):
        node.sql(f"OPTIMIZE TABLE {each} FINAL")
    return table


def asking(endpoint, query, table, headers=None, settings=()):
    """A contender. ClickHouse would otherwise remember which granules matched last time."""
    statement = query.replace("$T", table)
    settings = {"use_query_condition_cache": "0", **dict(settings)}
    return lambda _=None: endpoint.request(statement, settings, headers).text


def peak_memory(words):
    """Of a command, in bytes. A child's peak starts at its parent's size, so a small process
    stands in between."""
    command = [sys.executable, "-S", "-c", _PEAK, *COMMAND, *map(str, words)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""
