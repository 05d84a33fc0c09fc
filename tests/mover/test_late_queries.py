"""Late rows cost a query little: it reads them from the hot table, beside rollups and the cache."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.test_segments import WithWarm, made
from tests.mover.tiering import STEADY
from tests.support.background import repeating
from tests.support.proxy import proxy

pytestmark = pytest.mark.slow

COLUMNS = """day Date, id UInt64, note String,
    PROJECTION notes (SELECT note, count(), sum(id) GROUP BY note)"""
ROWS = "SELECT toDate('2025-01-01') + number % 120, number, toString(number % 7) FROM numbers(6000)"
# One in each cold month. The first equals an exported row.
LATE = "('2025-01-01', 0, '0'), ('2025-02-10', 9001, 'late'), ('2025-03-14', 9002, '3')"
ROLLED_UP = "SELECT note, count(), sum(id) FROM $T GROUP BY note ORDER BY note"
CACHED = "SELECT toMonth(day) AS month, uniq(id) FROM $T GROUP BY month ORDER BY month"
QUERIES = [
    ROLLED_UP,
    CACHED,
    "SELECT count(), min(day), max(id) FROM $T",
    "SELECT count() FROM $T WHERE day < '2025-02-11'",
    "SELECT count() FROM $T WHERE day >= '2025-02-10'",
    "SELECT * FROM $T WHERE id IN (0, 9001) ORDER BY ALL",
    "SELECT * FROM $T ORDER BY day DESC, id DESC LIMIT 2400, 3",
    "SELECT day, id, count() AS n FROM $T GROUP BY day, id ORDER BY n DESC, day, id LIMIT 2",
    "SELECT DISTINCT note FROM $T ORDER BY note",
    "SELECT id AS _block_number, note AS _part FROM $T WHERE day = '2025-02-10' ORDER BY ALL",
    "WITH t AS (SELECT * FROM $T) SELECT count() FROM t WHERE id IN (SELECT id + 1 FROM t)",
    "SELECT count() FROM $T AS a JOIN numbers(9999) AS b ON a.id = b.number",
]


def ask(table, hybrid, query):
    reply = hybrid.request(query.replace("$T", table.name))
    assert reply.text == table.sql(query.replace("$T", table.plain)), query
    return reply


def tables_read(table, reply):
    logged = f"query_id = '{reply.headers['x-clickhouse-query-id']}' AND type = 'QueryFinish'"
    logged += f" AND query LIKE '%{table.stem}%'"  # forked proxies number their queries alike

    def look():
        table.sql("SYSTEM FLUSH LOGS")
        return table.sql(f"SELECT tables, views FROM system.query_log WHERE {logged}")

    wait_until(look, "the query log")
    return look()


def assert_cheap_and_right(table, hybrid):
    def is_rolled_up():
        read = tables_read(table, ask(table, hybrid, ROLLED_UP))
        return "__rollup__" in read and "__source" not in read and "__late" not in read

    wait_until(is_rolled_up, "the rollup")
    wait_until(lambda: ask(table, hybrid, CACHED).headers["x-hybrid-cache"] == "hit", "a hit")
    for query in QUERIES:
        assert ask(table, hybrid, query).headers["x-hybrid-plan"] != "view", query


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"cluster": "", "in_place": True}, id="in place"),
        pytest.param({"cluster": "main"}, id="two shards"),
    ],
)
def test_late_rows_leave_the_rollups_and_the_cache_in_use(tiering, layout):
    table = tiering(columns=COLUMNS, keys=STEADY, **layout).fill(ROWS)
    table.move("2025-03-15")
    with proxy(table.config(), table.folder) as hybrid:
        ask(table, hybrid, CACHED)
        table.insert(LATE)
        assert_cheap_and_right(table, hybrid)
        table.on_shards(f"OPTIMIZE TABLE {table.local} FINAL")  # into the exported rows' parts
        assert_cheap_and_right(table, hybrid)


@pytest.mark.parametrize("cluster", ["", "main"])
def test_so_they_do_after_a_trim_but_restored_rows_are_not_taken_for_late(tiering, cluster):
    table = tiering(columns=COLUMNS, keys=STEADY, cluster=cluster).fill(ROWS)
    table.move("2025-03-15")
    table.on_shards(f"CREATE TABLE {table.local}_backup CLONE AS {table.local}")
    table.trim()
    with proxy(table.config(), table.folder) as hybrid:
        table.insert(LATE)
        assert_cheap_and_right(table, hybrid)
        table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION 202502 FROM {table.local}_backup")
        table.flush_log()
        assert "conflict" in hybrid.request(CACHED.replace("$T", table.name)).text


def test_exported_rows_that_get_new_block_numbers_are_not_taken_for_late(tiering):
    table = tiering(columns=COLUMNS, keys=STEADY, cluster="").fill(ROWS)
    table.move("2025-03-15")
    with proxy(table.config(), table.folder) as hybrid:
        table.insert(LATE)
        assert_cheap_and_right(table, hybrid)
        for verb in ("DETACH", "ATTACH"):  # with no trace in the log
            table.sql(f"ALTER TABLE {table.local} {verb} PARTITION 202502", log_queries="0")
        for query in QUERIES[:3]:
            ask(table, hybrid, query)


def test_a_change_of_exported_rows_beside_late_ones_is_a_conflict_at_once(tiering):
    table = tiering(columns=COLUMNS, keys=STEADY, cluster="main").fill(ROWS)
    table.move("2025-03-15")
    with proxy(table.config(), table.folder) as hybrid:
        table.insert(LATE)
        assert_cheap_and_right(table, hybrid)
        where = f"table = '{table.stem}_local' AND active AND partition_id = '202502'"
        far = table.shards[-1]
        part = far.sql(f"SELECT argMax(name, rows) FROM system.parts WHERE {where}").strip()
        far.sql(f"ALTER TABLE {table.local} DROP PART '{part}'", log_queries="0")
        assert "conflict" in hybrid.request(CACHED.replace("$T", table.name)).text


# Each has the rows that change an exported key, that lose to one or cancel it, and that are new.
MERGING = {
    "ReplacingMergeTree(n, flag)": ("UInt32", "UInt8", "5, 0", ["6, 0", "4, 0", "7, 1", "1, 0"]),
    "SummingMergeTree(n)": ("Int64", "Int8", "5, 1", ["6, 1", "-4, 1", "7, 1", "1, 1"]),
    "CollapsingMergeTree(flag)": ("Int64", "Int8", "5, 1", ["6, 1", "5, -1", "5, -1", "1, 1"]),
    "AggregatingMergeTree": (
        "SimpleAggregateFunction(max, Int64)",
        "SimpleAggregateFunction(min, Int8)",
        "5, 1",
        ["6, 1", "4, 0", "7, 1", "1, 1"],
    ),
}
FINAL_CACHED = "SELECT kind, count(), sum(n), min(at) FROM $T FINAL GROUP BY kind ORDER BY kind"
FINAL_QUERIES = [
    FINAL_CACHED,
    "SELECT * FROM $T FINAL WHERE id IN (1, 41, 49, 81, 9001) ORDER BY ALL "
    "FORMAT TSVWithNamesAndTypes",
    "SELECT count(), sum(n) FROM $T WHERE at < '2025-02-11' SETTINGS final = 1",
    "SELECT id AS at, n AS id FROM $T AS t FINAL WHERE t.at < '2025-01-03' ORDER BY ALL LIMIT 3",
]


def merging(tiering, engine, **options):
    """January is trimmed, February in part, and the rest up to March 25 is in handover."""
    number, flag, values, _ = MERGING[engine]
    table = tiering(
        columns=f"at DateTime, id UInt64, kind LowCardinality(String), n {number}, flag {flag}",
        engine=f"{engine} PARTITION BY toYYYYMM(at) ORDER BY (toDate(at), id, kind)",
        key="at",
        **options,
    )
    at = "toDateTime('2025-01-01 00:10:00') + number * 86400"
    table.fill(f"SELECT {at}, number, toString(number % 4), {values} FROM numbers(120)")
    table.move("2025-02-15")
    table.trim()
    table.move("2025-03-25")
    return table


def add_versions(table, engine):
    keys = ["'2025-01-02 00:10:00', 1", "'2025-02-11 00:10:00', 41", "'2025-03-23 00:10:00', 81"]
    rows = zip([*keys, "'2025-02-11 00:10:00', 9001"], MERGING[engine][3], strict=True)
    table.insert(", ".join(f"({key}, '1', {values})" for key, values in rows))
    table.insert(f"('2025-02-19 00:10:00', 49, '1', {MERGING[engine][3][0]})")


def assert_merged_without_the_late_view(table, hybrid):
    wait_until(lambda: ask(table, hybrid, FINAL_CACHED).headers["x-hybrid-cache"] == "hit", "a hit")
    for query in FINAL_QUERIES:
        reply = ask(table, hybrid, query)
        assert reply.headers["x-hybrid-plan"] != "view", query
        assert "cold-late" in reply.headers["x-hybrid-segments"], query
    assert "__late" not in tables_read(table, ask(table, hybrid, FINAL_QUERIES[1]))
    ask(table, hybrid, f"{FINAL_QUERIES[1]} SETTINGS session_timezone = 'UTC'")


@pytest.mark.parametrize(
    "engine",
    [pytest.param(e, marks=pytest.mark.heavy if "Aggregating" in e else ()) for e in MERGING],
    ids=lambda engine: engine.partition("Merge")[0],
)
def test_where_rows_merge_only_the_keys_with_late_rows_leave_the_cache(tiering, engine):
    table = merging(tiering, engine, cluster="main" if "Replacing" in engine else "")
    with proxy(table.config() | STEADY, table.folder) as hybrid:
        add_versions(table, engine)
        assert_merged_without_the_late_view(table, hybrid)


def test_each_query_sees_the_last_of_a_stream_of_late_versions(tiering):
    table = merging(tiering, "ReplacingMergeTree(n, flag)", cluster="")
    total = "SELECT count(), sum(n) FROM $T FINAL WHERE id < 100"

    def add_other_key(number):
        table.insert(f"('2025-01-05 00:10:00', {1000 + number}, '1', 1, 0)")

    with proxy(table.config() | STEADY, table.folder) as hybrid, repeating(add_other_key, 0.02):
        for version in range(6, 12):
            table.insert(f"('2025-01-02 00:10:00', 1, '1', {version}, 0)")
            assert ask(table, hybrid, total).headers["x-hybrid-plan"] != "view"
        for verb in (
            "DETACH",
            "ATTACH",
        ):  # the offsets no longer tell, and the late view takes over
            table.sql(f"ALTER TABLE {table.local} {verb} PARTITION 202502", log_queries="0")
        assert "__late" in tables_read(table, ask(table, hybrid, total))


def test_a_third_segment_keeps_late_rows_cheap(nodes):
    table = made(WithWarm, nodes, columns=COLUMNS, keys=STEADY).fill(ROWS)
    table.move("2025-03-15")
    with proxy(table.config(), table.folder) as hybrid:
        table.insert_first(LATE)
        assert_cheap_and_right(table, hybrid)
        table.insert("('2025-01-09', 9003, 'warm')")
        ask(table, hybrid, ROLLED_UP)
