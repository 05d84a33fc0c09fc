"""Rollups, file statistics, Bloom filters, and the choice of a plan by cost."""

import json
from urllib.parse import urlencode

import pyarrow.parquet as pq
import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import STEADY
from tests.support.proxy import proxy

COLUMNS = """day Date, id UInt64, note String, kind LowCardinality(String),
    INDEX notes note TYPE bloom_filter,
    PROJECTION monthly (SELECT toMonth(day) AS month, kind, sum(id), uniq(note),
    quantileExact(0.5)(id),
        max(note) GROUP BY month, kind)"""
ROWS = """SELECT toDate('2025-01-01') + number % 120, number, toString(number % 5000),
    toString(number % 3) FROM numbers(160000)"""
SYNC = {"mutations_sync": "1"}
FIRST_RUN = {"Cache-Control": "no-cache"}
NO_ROOM = {"keep_local": "1B"}  # for more than rollups
COVERED = [
    "SELECT kind, count(*), sum(id), uniq(note) FROM {} GROUP BY kind ORDER BY kind",
    "SELECT toMonth(day) + 1 AS m, quantileExact(0.5)(id) FROM {} WHERE kind != '1' GROUP BY m "
    "ORDER BY m",
    "SELECT max(note) FROM {} WHERE kind = 'none'",
    "SELECT count(), min(day), max(day) FROM {}",
]


@pytest.fixture(scope="module")
def table(tiering):
    table = tiering(columns=COLUMNS, keys=STEADY, table_keys=NO_ROOM).fill(ROWS)
    table.move("2025-03-01")
    return table


@pytest.fixture(scope="module")
def hybrid(table):
    with proxy(table.config(), table.folder) as started:
        wait_until(lambda: not reads_files(table, started, COVERED[0]), "the snapshot")
        yield started


def reads_files(table, hybrid, query):
    reply = hybrid.request(query.format(table.name), headers=FIRST_RUN)
    assert reply.text == table.sql(query.format(table.plain))
    table.flush_log()
    logged = f"query_id = '{reply.headers['x-clickhouse-query-id']}' AND type = 'QueryFinish'"
    return "__source" in table.sql(f"SELECT tables FROM system.query_log WHERE {logged}")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT kind, avg(id) FROM {} GROUP BY kind ORDER BY kind",
        "SELECT kind, quantileExact(0.9)(id) FROM {} GROUP BY kind ORDER BY kind",
        "SELECT kind, count() FROM {} WHERE day > '2025-01-20' GROUP BY kind ORDER BY kind",
        "SELECT count(), min(day) FROM {} WHERE day > '2025-01-20'",
    ],
)
def test_what_no_summary_covers_is_read(table, hybrid, query):
    assert reads_files(table, hybrid, query)


def test_a_key_that_is_written_twice_keeps_its_type(table, hybrid):
    query = (
        "SELECT kind || '!', avg(id) FROM {} "
        "GROUP BY GROUPING SETS ((kind || '!'), (kind || '!', id % 2)) "
        "ORDER BY ALL FORMAT TSVWithNamesAndTypes"
    )
    assert reads_files(table, hybrid, query)


def test_a_plan_is_chosen_by_cost(table, hybrid):
    query = f"SELECT id, note, count() FROM {table.name} GROUP BY ALL ORDER BY ALL LIMIT 1"
    assert hybrid.request(query).headers["x-hybrid-plan"] == "union"
    assert (
        "nearly every row is a group"
        in hybrid.admin.request(
            f"sql={query}", headers={"Content-Type": "application/x-www-form-urlencoded"}
        ).text
    )
    assert hybrid.request(query.replace("id, ", "")).headers["x-hybrid-plan"] == "pushdown"


@pytest.mark.parametrize(
    ("keys", "rest", "is_cut"),
    [
        ("day, note", "ORDER BY a DESC, day, note LIMIT 2, 3", True),
        ("day, note", "HAVING sum(id) % 7 = 0 ORDER BY a, day, note LIMIT 3", True),
        ("day, note", "ORDER BY a, day, note LIMIT 1 BY day LIMIT 3", False),
        ("note", "ORDER BY a DESC, note LIMIT 3", False),
        ("toYear(day), note", "ORDER BY a DESC, note LIMIT 3", False),
    ],
)
def test_a_branch_keeps_its_top_groups_only_if_they_are_whole(table, hybrid, keys, rest, is_cut):
    query = f"SELECT {keys}, avg(id) AS a FROM {{}} GROUP BY {keys} {rest}"
    for _ in ("computed", "remembered"):
        assert hybrid.request(query.format(table.name)).text == table.sql(query.format(table.plain))
    plan = hybrid.admin.request(
        urlencode({"sql": query.format(table.name)}),
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert ("ORDER BY finalizeAggregation" in plan.text) == is_cut


def test_files_have_the_tables_indexes(table):
    group = pq.ParquetFile(table.data_files()[0]).metadata.row_group(0)
    columns = {group.column(at).path_in_schema: group.column(at) for at in range(group.num_columns)}
    assert [name for name, each in columns.items() if each.bloom_filter_offset] == ["note"]
    assert all(each.has_column_index for each in columns.values())


@pytest.mark.slow
def test_summaries_follow_every_change_at_once(table, hybrid):
    def covered():
        return [not reads_files(table, hybrid, query) for query in COVERED]

    wait_until(lambda: all(covered()), "the snapshot", 10)
    table.insert("('2025-01-05', 1, 'late', '7')")
    table.move("2025-03-10")
    covered()
    table.run("delete", "--where", "id % 10 = 3 AND day < '2025-02-01'")
    table.sql(f"ALTER TABLE {table.plain} DELETE WHERE id % 10 = 3 AND day < '2025-02-01'", **SYNC)
    covered()
    table.move("2025-02-10")
    wait_until(lambda: all(covered()[:3]), "the next rollup", 10)
    table.iceberg().delete("day = '2025-01-01'")
    table.sql(f"ALTER TABLE {table.plain} DELETE WHERE day = '2025-01-01'", **SYNC)
    counted = "SELECT count() FROM {}"
    wait_until(
        lambda: table.sql(counted.format(table.name)) == table.sql(counted.format(table.plain)),
        "it",
    )
    assert not any(covered()[:3])
    table.run("maintain")
    wait_until(lambda: all(covered()[:3]), "the rollup that maintain builds", 10)


@pytest.mark.slow
def test_a_filter_that_every_file_passes_is_skipped_at_that_commit_alone(tiering):
    rows = "SELECT toDate('2025-01-01') + number % 120, number, 'a' FROM numbers(1200000)"
    table = tiering(keys={"trim_grace": "10m"}, table_keys=NO_ROOM).fill(rows)
    table.move("2025-03-01")
    query = "SELECT sum(id) FROM {}"
    with proxy(table.config() | {"cache": {"max_size": "0"}}, table.folder) as hybrid:
        wait_until(lambda: not reads_files(table, hybrid, "SELECT count() FROM {}"), "the snapshot")
        assert reads_files(table, hybrid, query)
        sent = table.sql(
            "SELECT query FROM system.query_log WHERE query LIKE '%WHERE (' || '1)%' "
            f"AND query LIKE '%{table.stem}%' LIMIT 1 FORMAT RawBLOB"
        )
        assert table.sql(sent) == table.sql(query.format(table.plain))
        # The lake gains rows that the statement's own watermark leaves to the hot table.
        table.move("2025-04-01")
        assert table.sql(sent) == table.sql(query.format(table.plain))


@pytest.mark.slow
def test_a_large_hot_table_is_scanned_without_its_predicate_until_a_row_fails_it(tiering):
    engine = "MergeTree PARTITION BY toYYYYMM(day) ORDER BY note"
    table = tiering(engine=f"{engine} SETTINGS min_bytes_for_wide_part = 0", keys=STEADY)
    table.fill("SELECT toDate('2025-03-01') + number % 28, number, 'a' FROM numbers(1500000)")
    table.insert("('2025-01-05', 1, 'cold')")
    table.move("2025-03-01")
    table.run("trim")
    query = "SELECT count(), sum(id) FROM {} WHERE id > 7 AND day >= '2025-01-02'"
    expected = table.sql(query.format(table.plain))
    with proxy(table.config(), table.folder) as hybrid:
        wait_until(lambda: not reads_files(table, hybrid, "SELECT count() FROM {}"), "the snapshot")
        reply = hybrid.request(query.format(table.name))
        assert reply.text == expected
        ids_alone = 8 * 1500000
        assert (
            int(json.loads(reply.headers["x-clickhouse-summary"])["read_bytes"]) < 1.1 * ids_alone
        )
        table.insert("('2025-01-06', 9, 'late')")
        expected = table.sql(query.format(table.plain))
        assert hybrid.request(query.format(table.name)).text == expected
        # This setting must not hide the late row from the subquery that looks for it.
        twice = f"SELECT s.* FROM ({query.format(table.name)}) AS s ARRAY JOIN [1, 2] AS each"
        assert hybrid.request(twice, {"offset": "1"}).text == expected
