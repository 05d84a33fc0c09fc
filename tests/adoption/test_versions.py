"""What differs between the releases of ClickHouse that are tested."""

import contextlib
import itertools
import re

import pytest

from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import Tiering
from tests.support.older import PACKAGES, older
from tests.support.proxy import proxy
from tests.tables.published import published

TYPES = ["Date", "DateTime", "Nullable(DateTime)", "DateTime('America/Lima')"]
TYPES += [f"DateTime64({each})" for each in ("3", "6", "9", "6, 'UTC'")]
FILTERS = [
    "at >= toDateTime64('1900-01-01', 3, 'UTC')",
    "at >= toDate32('1950-01-01')",
    "at < toDate32('2290-01-01')",
    "at >= '2025-03-01' AND at < '2025-03-02'",
    "toDate(at) = '2025-02-01'",
    "toYYYYMM(at) = 202502",
]


@contextlib.contextmanager
def newest(_, folder, timezone):
    with running(nodes := shards(folder, 1, timezone)):
        yield nodes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "version", [*(pytest.param(each, marks=pytest.mark.heavy) for each in PACKAGES), "newest"]
)
def test_time_filters(version, tmp_path):
    wrong, names = [], [f"at{number}" for number in range(len(TYPES))]
    columns = ", ".join(["id UInt64", *map(" ".join, zip(names, TYPES, strict=True))])
    rows = f"SELECT number{', time' * len(TYPES)} FROM numbers(20000)"
    rows = f"WITH toDateTime('2025-01-01') + number * 600 AS time {rows}"
    start = older if version in PACKAGES else newest
    with start(version, tmp_path / "server", "Asia/Kolkata") as node:
        node.sql("CREATE DATABASE db")
        keys = {"upstream": {"url": node.url}, "cache": {"max_size": 0}}
        engine = "MergeTree ORDER BY id"  # MergeTree's own indexes get some of these wrong
        for key in ("at0", "at1", "at7"):  # the lake is partitioned by it
            table = (
                Tiering([node], key, columns, engine, cluster="", key=key, keys=keys)
                .create()
                .fill(rows)
            )
            table.move("2025-04-01")
            with proxy(table.config(), table.folder) as hybrid:
                asked = [(node, table.plain), (node, table.name), (hybrid, table.name)]
                for name, where, zone in itertools.product(
                    names if key == "at1" else [key], FILTERS, ["", "Asia/Tokyo", "America/Lima"]
                ):
                    query = f"SELECT count(), sum(id), toTypeName(any(at)) FROM {{}} WHERE {where}"
                    query = re.sub(r"\bat\b", name, query)
                    expected, *answers = (
                        endpoint.request(query.format(each), {"session_timezone": zone}).text
                        for endpoint, each in asked
                    )
                    if answers != [expected] * 2:
                        wrong.append((key, query, zone, expected, answers))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.heavy
@pytest.mark.parametrize("version", PACKAGES)
def test_rollups_are_built_and_add_up_with_late_rows(version, tmp_path):
    columns = "day Date, id UInt64, note String, PROJECTION days (SELECT day, sum(id) GROUP BY day)"
    query = "SELECT day, sum(id) FROM {} GROUP BY day ORDER BY day"
    with older(version, tmp_path / "server") as node:
        node.sql("CREATE DATABASE db")
        keys = {"upstream": {"url": node.url}, "cache": {"max_size": 0}}
        table = Tiering([node], "t", columns, cluster="", keys=keys).create().fill()
        for watermark in ("2025-02-01", "2025-03-15"):  # the second starts from the first rollup
            assert "Warning" not in table.move(watermark)
            assert len(published(table).segments[1].derived_tables) == 1
        table.insert("('2025-01-05', 7, 'late')")
        with proxy(table.config(), table.folder) as hybrid:
            assert hybrid.sql(query.format(table.name)) == node.sql(query.format(table.plain))
