"""What a plain table can do and a view cannot."""

import pytest

from tests.answers.compare import difference, route, same_answer
from tests.support.proxy import proxy

_DAY = "toDate('2025-01-01') + number % 360"
# name -> the columns, the engine, the rows, and how the cold ones are stored
TABLES = {
    "versions": (
        "day Date, key UInt64, version UInt8",
        "ReplacingMergeTree(version) ORDER BY (day, key) SAMPLE BY key",
        f"SELECT {_DAY}, cityHash64(number), $ROUND FROM numbers(2000)",
        "day, key::Decimal(20, 0) AS key, toInt32(version) AS version FROM db.versions FINAL",
    ),
    "computed": (
        "time DateTime, n UInt8, day Date MATERIALIZED toDate(time), twice UInt16 ALIAS n * 2",
        "MergeTree ORDER BY time",
        f"SELECT toDateTime({_DAY}) + number, number % 9 FROM numbers(2000)",
        "toDateTime64(time, 6, 'UTC') AS time, toInt32(n) AS n, day FROM db.computed",
    ),
    "states": (
        "day Date, users AggregateFunction(uniq, UInt64), top SimpleAggregateFunction(max, Int64), "
        "slow AggregateFunction(quantilesExact(0.5, 0.9), UInt64)",
        "AggregatingMergeTree ORDER BY day",
        f"SELECT {_DAY} AS day, uniqState(number * $ROUND), max(number), "
        "quantilesExactState(0.5, 0.9)(number) FROM numbers(3000) GROUP BY day",
        "day, CAST(users, 'String') AS users, toInt64(top) AS top, CAST(slow, 'String') AS slow "
        "FROM db.states FINAL SETTINGS output_format_parquet_string_as_string = 0",
    ),
}


@pytest.fixture(scope="module")
def served(tiered):
    tables = {}
    for name, (columns, engine, rows, stored) in TABLES.items():
        for node in (tiered.oracle, *tiered.shards):
            table = f"db.{name}" if node is tiered.oracle else f"db.{name}_local"
            node.sql(f"CREATE TABLE {table} ({columns}) ENGINE = {engine}")
            node.sql(f"SYSTEM STOP MERGES {table}")
            for number in "12" * (node is not tiered.initiator):  # all on the far shard
                node.sql(f"INSERT INTO {table} {rows.replace('$ROUND', number)}")
        tiered.initiator.sql(
            f"CREATE TABLE db.{name}_hot AS db.{name}_local "
            f"ENGINE = Distributed(main, db, {name}_local, 1)"
        )
        tiered.write_iceberg(name, f"SELECT {stored.replace(f'db.{name}', f'db.{name}_hot')}")
        cold = {"catalog": "lake", "table": f"lake.{name}"}
        tables[f"db.{name}"] = {
            "watermarks": {"w": "2025-07-01"},
            "segments": [
                {"name": "hot", "source": f"db.{name}_hot", "where": "day >= {w}"},
                {"name": "cold", "iceberg": cold, "where": "day < {w}"},
            ],
        }
    with proxy(tiered.config() | {"tables": tables}, tiered.folder) as started:
        yield started


@pytest.mark.parametrize(
    ("sql", "plan"),
    [
        ("SELECT count(), sum(version) FROM db.versions FINAL", "pushdown"),
        ("SELECT * FROM db.versions AS v FINAL WHERE key % 100 = 0", "union"),
        ("SELECT count() FROM db.versions FINAL WHERE day > '2025-08-01'", "single"),
        ("SELECT count(), sum(version) FROM db.versions SETTINGS final = 1", "pushdown"),
        ("SELECT count(), sum(key) FROM db.versions FINAL SAMPLE 0.25", "pushdown"),
        ("SELECT key, _sample_factor FROM db.versions FINAL SAMPLE 1/20 OFFSET 1/3", "union"),
        ("SELECT * FROM db.computed WHERE n = 3", "union"),
        ("SELECT *, twice, day FROM db.computed WHERE n = 3", "union"),
        ("SELECT COLUMNS('^t'), c.* FROM db.computed AS c WHERE twice = 6", "union"),
        ("SELECT * FROM db.computed ORDER BY twice, time LIMIT 3", "pushdown"),
        ("SELECT twice, max(day) FROM db.computed GROUP BY twice", "pushdown"),
        ("SELECT count() FROM db.computed WHERE time >= toDateTime(1751328000)", "single"),
        ("SELECT * FROM db.computed SETTINGS asterisk_include_alias_columns = 1", "union"),
        ("SELECT _table, _database, * FROM db.computed WHERE n = 3", "union"),
        (
            "SELECT uniqMerge(users), max(top), quantilesExactMerge(0.5, 0.9)(slow) FROM db.states",
            "pushdown",
        ),
        ("SELECT toYYYYMM(day) AS m, uniqMerge(users) FROM db.states GROUP BY m", "pushdown"),
        ("SELECT uniqMergeIf(users, top > 2900) FROM db.states", "union"),
        ("SELECT day, finalizeAggregation(users), top FROM db.states FINAL", "union"),
    ],
)
def test_reads(tiered, served, sql, plan):
    for _ in range(2):  # the second time from the cache, where that applies
        assert route(same_answer(tiered.oracle, served, sql, ordered=False))[0] == plan


@pytest.mark.parametrize(
    "where",
    [
        "EXISTS (SELECT 1 FROM db.near AS r WHERE r.code = e.country)",
        "country = ANY (SELECT code FROM db.near)",
        "country != ALL (SELECT code FROM db.near)",
        "country NOT IN db.near",
    ],
)
def test_subqueries_on_a_table_that_only_the_initiator_has(tiered, hybrid, where):
    for node in (tiered.initiator, tiered.oracle):
        node.sql("CREATE TABLE IF NOT EXISTS db.near ENGINE = Memory AS SELECT 'DE' AS code")
    same_answer(tiered.oracle, hybrid, f"SELECT count() FROM db.events AS e WHERE {where}")


@pytest.mark.parametrize("modifier", ["FINAL", "SAMPLE 0.5"])
def test_a_modifier_that_the_plain_table_refuses_is_refused(tiered, served, modifier):
    expected, actual = (
        e.request(f"SELECT count() FROM db.computed {modifier} WHERE day < '2025-02-01'")
        for e in (tiered.oracle, served)
    )
    assert expected.status != 200
    assert difference(expected, actual) is None


def test_the_view_answers_final_and_refuses_sample(tiered, served):
    sql, doubt = "SELECT count() FROM db.versions FINAL", {"enable_global_with_statement": "0"}
    assert route(same_answer(tiered.oracle, served, sql, **doubt))[0] == "view"
    assert served.request(f"{sql} SAMPLE 0.5", doubt).status == 501


def test_virtual_columns_tell_the_segment(served):
    sql = (
        "SELECT _segment, max(_shard_num), max(_part != '') FROM db.computed GROUP BY 1 ORDER BY 1"
    )
    assert served.sql(sql) == "cold\t0\t0\nhot\t2\t1\n"


def test_an_insert_reaches_the_first_segment_and_its_materialized_views(tiered, served):
    far = tiered.shards[1]
    far.sql("CREATE MATERIALIZED VIEW db.seen ENGINE = Memory AS SELECT n FROM db.computed_local")
    for endpoint in (tiered.oracle, served):
        now = {"distributed_foreground_insert": "1"}
        endpoint.sql("INSERT INTO db.computed FORMAT CSV\n2025-12-31 00:00:00,77\n", **now)
        endpoint.sql(
            "INSERT INTO TABLE computed (time, n) VALUES (1767139200, 78)", database="db", **now
        )
        endpoint.sql("INSERT INTO db.computed SELECT max(time), 79 FROM db.computed", **now)
    assert far.sql("SELECT n FROM db.seen ORDER BY n") == "77\n78\n79\n"
    same_answer(tiered.oracle, served, "SELECT * FROM db.computed WHERE n > 70 ORDER BY n")


def test_a_copy_is_planned_but_a_stored_view_is_not(tiered, hybrid):
    query = "SELECT device, count() FROM db.events WHERE event_date > '2025-09-01' GROUP BY 1"
    for endpoint in (tiered.oracle, hybrid):
        copied = endpoint.request(f"CREATE TABLE db.copied ENGINE = Memory AS {query}")
        endpoint.sql("CREATE TABLE db.alike AS db.events ENGINE = Memory")
        endpoint.sql(f"CREATE VIEW db.stored AS {query}")
    assert "Give the copy an ENGINE" in hybrid.request("CREATE TABLE db.twin AS db.events").text
    assert route(copied) == ("single", "hot")
    same_answer(tiered.oracle, hybrid, "SELECT * FROM db.copied ORDER BY 1")
    same_answer(tiered.oracle, hybrid, "DESCRIBE db.alike")
    assert "events_hot" not in hybrid.sql("SHOW CREATE db.stored")


def test_explain_shows_the_plan_that_would_run(hybrid):
    plan = hybrid.sql("EXPLAIN SELECT url FROM db.events PREWHERE event_date > '2025-09-01'")
    assert "events_hot_local" in plan
    assert "ObjectStorage" not in plan


@pytest.mark.parametrize(
    "sql",
    [
        "ALTER TABLE db.events DELETE WHERE 1",
        "DELETE FROM db.events WHERE 1",
        "DROP TABLE IF EXISTS db.countries_gone, `db`.`events`",
        "DROP VIEW db.events",
        "TRUNCATE db.events",
        "RENAME TABLE db.events TO db.other",
        "CREATE OR REPLACE TABLE db.events (x UInt8) ENGINE = Memory",
    ],
)
def test_what_cannot_work_says_what_to_do(hybrid, sql):
    reply = hybrid.request(sql)
    assert (reply.status, reply.headers["x-clickhouse-exception-code"]) == (501, "48")
    verb = "delete" if "DELETE" in sql or "TRUNCATE" in sql else "remove"
    assert f"hybridproxy {verb} db.events" in reply.text
    assert hybrid.sql("SELECT count() FROM db.events") == "120000\n"


@pytest.mark.parametrize(
    ("where", "segments"),
    [
        ("1", "hot"),
        ("event_date <= '2025-07-01' AND status = 500", "hot,cold"),
        ("toMonth(event_date) = 3", "hot,cold"),
    ],
)
@pytest.mark.parametrize(
    "params", [{}, {"send_progress_in_http_headers": "1"}, {"session_id": "s"}]
)
def test_the_latest_rows_skip_the_lake_when_hot_fills_the_limit(
    tiered, hybrid, where, segments, params
):
    sql = f"SELECT url FROM db.events WHERE {where} ORDER BY event_date DESC, event_time"
    for text in (f"{sql} LIMIT 90", f"{sql} LIMIT 80, 10", f"SELECT * FROM ({sql} LIMIT 90)"):
        assert route(same_answer(tiered.oracle, hybrid, text, **params))[1] == segments


@pytest.mark.slow
def test_a_long_list_is_planned_and_a_longer_statement_is_not(tiered, hybrid):
    def counting(values):
        return f"SELECT count() FROM db.events WHERE duration_ms IN ({', '.join(['7'] * values)})"

    assert route(same_answer(tiered.oracle, hybrid, counting(30_000)))[0] == "pushdown"
    longer = same_answer(tiered.oracle, hybrid, counting(100_000), max_query_size="1000000")
    assert route(longer)[0] == "view"
