"""Late rows cost a query little: it reads them from the hot table, beside rollups and the cache."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import STEADY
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
