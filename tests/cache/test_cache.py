"""Remembered cold results are as exact and as fresh as computed ones. The tests run in order."""

import datetime
import itertools
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from hybridproxy.embedded.node import wait_until
from tests.answers.compare import same_answer
from tests.support import stack
from tests.support.proxy import proxy, run
from tests.support.query_log import flush_log

ROLLUP = "SELECT country, count(), uniq(user_id) FROM db.events GROUP BY 1 ORDER BY 1"
_unique = itertools.count(1000)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    with stack.tiered(tmp_path_factory.mktemp("cache"), 24_000) as started:
        yield started


@pytest.fixture(scope="module")
def cached(lake):
    with proxy(lake.config(managed=True), lake.folder) as started:
        wait_until(lambda: outcome(lake, started, unseen()) == "miss", "the snapshot")
        yield started


def outcome(lake, cached, sql, **options):
    return same_answer(lake.oracle, cached, sql, **options).headers["x-hybrid-cache"]


def kept(lake, cached, sql, **options):
    """The first outcome but "off", which holds while the last look at the catalog is too old."""
    found = []

    def is_on():
        found.append(outcome(lake, cached, sql, **options))
        return found[-1] != "off"

    wait_until(is_on, "the snapshot", 30)
    return found[-1]


def unseen(where="1"):
    return ROLLUP.replace("GROUP", f"WHERE status != {next(_unique)} AND {where} GROUP")


def cold_rows_read(lake, query_id):
    flush_log(lake.initiator)
    return int(
        lake.initiator.sql(
            f"SELECT sum(read_rows) FROM system.query_log WHERE query_id LIKE '{query_id}%' "
            "AND type = 'QueryFinish' AND query LIKE '%FORMAT Native%'"
        )
    )


def warm(lake, cached, sql, **options):
    wait_until(lambda: outcome(lake, cached, sql, **options) == "hit", "a hit", 30)


@pytest.mark.parametrize(
    "sql",
    [
        ROLLUP,
        "SELECT min(event_time), avg(score) FROM db.events WHERE event_date < '2025-03-09'",
        "SELECT * FROM db.events ORDER BY duration_ms DESC, event_time LIMIT 5",
        "SELECT DISTINCT device, tags FROM db.events ORDER BY ALL",
        "SELECT min(url) FROM db.events WHERE status = 999",
    ],
)
@pytest.mark.parametrize("login", [{}, {"user": "bi", "password": "bi"}], ids=["default", "bi"])
def test_the_second_run_hits(lake, cached, sql, login):
    assert [kept(lake, cached, sql, **login) for _ in range(2)] == ["miss", "hit"]
    assert outcome(lake, cached, sql, headers={"Cache-Control": "no-cache"}, **login) == "off"


@pytest.mark.parametrize(
    "where",
    [
        "rand() >= 0",
        "country IN (SELECT code FROM db.countries)",
        "length(url) < toYear(now())",
    ],
)
def test_what_may_change_by_itself_is_not_remembered(lake, cached, where):
    assert outcome(lake, cached, unseen(where)) == "off"


def test_parameters_settings_and_zones_have_their_own_entries(lake, cached):
    sql = "SELECT min(event_time), count(DISTINCT url) FROM db.events"
    sql += " WHERE status = {s:UInt16} AND event_time < '2025-03-01 05:00:00'"
    sql += " AND event_date < '2025-07-01'"
    variants = [
        {"param_s": "200"},
        {"param_s": "500"},
        {"param_s": "200", "count_distinct_implementation": "uniqHLL12"},
        {"param_s": "200", "session_timezone": "Asia/Tokyo"},
    ]
    for wanted in ("miss", "hit"):
        assert [kept(lake, cached, sql, **each) for each in variants] == [wanted] * 4


def test_a_time_keeps_the_servers_zone_under_another_session_zone(lake, cached):
    sql = "SELECT toString(event_time) FROM db.events ORDER BY user_id, event_time LIMIT 40"
    assert outcome(lake, cached, sql, session_timezone="Asia/Tokyo") == "off"


def test_hot_rows_are_always_live(lake, cached):
    kept(lake, cached, ROLLUP)
    row = "(event_date, country) VALUES ('2025-12-01', 'NZ')"
    lake.oracle.sql(f"INSERT INTO db.events {row}")
    lake.shards[1].sql(f"INSERT INTO db.events_hot_local {row}")
    assert kept(lake, cached, ROLLUP) == "hit"


def test_a_sliding_window_computes_only_its_edge(lake, cached):
    sql = unseen("event_time >= toDateTime('$START')")
    starts = ["2025-02-10 00:00:00", "2025-02-10 00:01:00", "2025-03-10 00:00:00"]
    found = [
        kept(lake, cached, sql.replace("$START", start), query_id=f"slide{number}")
        for number, start in enumerate(starts)
    ]
    assert found == ["miss", "partial", "partial"]
    month = lake.rows // 11
    assert max(cold_rows_read(lake, f"slide{n}") for n in (1, 2)) < month
    assert cold_rows_read(lake, "slide0") > 4 * month


def test_a_bound_that_the_segment_predicate_implies_changes_nothing(lake, cached):
    sql = unseen("event_date >= '2024-01-01' AND event_date < '$END'")
    found = [kept(lake, cached, sql.replace("$END", end)) for end in ("2025-11-01", "2025-11-02")]
    assert found == ["miss", "hit"]


def test_a_window_by_the_clock_keeps_its_middle(lake, cached):
    days = (datetime.date.today() - datetime.date(2025, 2, 10)).days
    sql = unseen(f"event_date >= today() - {days}")
    assert [kept(lake, cached, sql) for _ in range(2)] == ["miss", "partial"]


def test_misses_that_arrive_together_compute_once(lake, cached):
    sql = unseen()
    with ThreadPoolExecutor(6) as pool:
        answers = set(pool.map(lambda n: cached.sql(sql, query_id=f"together{n}"), range(6)))
    assert answers == {lake.oracle.sql(sql)}
    assert 0 < cold_rows_read(lake, "together") < lake.rows * 0.6


def test_memory_is_bounded_and_a_large_partial_is_tried_once(lake):
    config = lake.config(managed=True, cache={"max_size": "64KB"})
    with proxy(config, lake.folder) as small:
        wait_until(
            lambda: outcome(lake, small, unseen("status = 500 AND device = 3")) == "miss",
            "the snapshot",
        )
        for _ in range(12):
            assert kept(lake, small, unseen("status = 500 AND device = 3")) == "miss"
        assert 0 < small.metric("hybridproxy_cache_size_bytes") <= 64 * 1024
        large = "SELECT event_time, count() FROM db.events GROUP BY 1 ORDER BY 2, 1 LIMIT 1"
        assert [outcome(lake, small, large, query_id=f"large{n}") for n in (0, 1)] == ["off"] * 2
    assert cold_rows_read(lake, "large1") == 0


@pytest.mark.parametrize("login", [{}, {"user": "bi", "password": "bi"}], ids=["default", "bi"])
def test_a_bulky_partial_is_packed_lightly(lake, cached, login):
    sql = "SELECT session_id, url, count() FROM db.events GROUP BY 1, 2 ORDER BY 3, 1, 2 LIMIT 3"
    warm(lake, cached, sql, **login)
    query_id = f"bulky{next(_unique)}"
    assert kept(lake, cached, sql, query_id=query_id, **login) == "hit"
    flush_log(lake.initiator)
    assert "LZ4" in lake.initiator.sql(
        f"SELECT query FROM system.query_log WHERE query_id = '{query_id}'"
    )


def test_a_row_policy_takes_effect_at_once_and_for_its_user_alone(lake, cached):
    tenant = {"user": "tenant", "password": "tenant"}
    assert [kept(lake, cached, ROLLUP, **tenant) for _ in range(2)] == ["miss", "hit"]
    stack.change_accounts(lake, cached, "country = 'DE'", "country = 'FR'")
    assert same_answer(lake.oracle, cached, ROLLUP, **tenant).text.count("\nFR\t") == 1
    warm(lake, cached, ROLLUP, **tenant)
    warm(lake, cached, ROLLUP)


_GRANT = "ON db.*</query></grants><profile>"


@pytest.mark.parametrize(
    ("user", "old", "new", "code"),
    [
        ("bi", _GRANT, _GRANT.replace("*", "countries"), "497"),
        ("tenant", "<password>tenant<", "<password>new<", "516"),
    ],
    ids=["rights", "password"],
)
def test_each_hit_is_checked_by_clickhouse(lake, cached, user, old, new, code):
    sql, login = unseen("event_date < '2025-07-01'"), {"user": user, "password": user}
    warm(lake, cached, sql, **login)
    stack.change_accounts(lake, cached, old, new)
    assert cached.request(sql, login).headers["x-clickhouse-exception-code"] == code


def test_another_writers_commit_is_seen(lake, cached):
    table = lake.open_catalog().load_table("lake.events")
    rows = table.scan(row_filter="event_date = '2025-03-03'").to_arrow()
    table.append(pa.Table.from_pylist(rows.to_pylist(), schema=table.schema().as_arrow()))
    lake.oracle.sql("INSERT INTO db.events SELECT * FROM db.events WHERE event_date = '2025-03-03'")
    expected = lake.oracle.sql(ROLLUP)
    wait_until(lambda: cached.sql(ROLLUP) == expected, "the commit", 30)
    warm(lake, cached, ROLLUP)


def move_august(lake, cached):
    moved = run("move", "db.events", "hot_from", "2025-09-01", "--config", cached.config)
    assert moved.returncode == 0, moved.stderr
    august = "SELECT max(url) FROM db.events WHERE event_date = '2025-08-15'"
    wait_until(lambda: outcome(lake, cached, august) != "off", "the new watermark", 30)


@pytest.mark.slow
def test_after_a_move_only_the_new_slices_are_computed(lake, cached):
    warm(lake, cached, ROLLUP)
    move_august(lake, cached)
    outcomes = (outcome(lake, cached, ROLLUP, query_id=f"moved-{n}") for n in range(30))
    assert next(each for each in outcomes if each != "off") == "partial"
    assert 0 < cold_rows_read(lake, "moved") < lake.rows / 5


@pytest.mark.slow
def test_the_latest_rows_include_a_late_one(lake, cached):
    move_august(lake, cached)  # only a lake that movers fill has late rows

    def segments(limit):
        sql = f"SELECT url AS event_date FROM db.events ORDER BY event_time DESC LIMIT {limit}"
        return same_answer(lake.oracle, cached, sql).headers["x-hybrid-segments"]

    wait_until(lambda: [segments("5"), segments("3, 5")] == ["hot", "hot"], "the snapshot", 30)
    late = "(event_date, event_time, url) VALUES ('2025-03-03', '2026-02-02 00:00:00', 'late')"
    lake.shards[1].sql(f"INSERT INTO db.events_hot_local {late}", async_insert="0")
    lake.oracle.sql(f"INSERT INTO db.events {late}", async_insert="0")
    assert [segments("5"), segments("3, 5")] == ["hot,cold,cold-late"] * 2


def test_an_added_column_takes_effect_at_once(lake, cached):
    sql = "SELECT * FROM db.events ORDER BY duration_ms DESC, event_time LIMIT 5"
    outcome(lake, cached, sql)
    added = "ADD COLUMN source String DEFAULT 'web'"
    lake.oracle.sql(f"ALTER TABLE db.events {added}")
    for node in lake.shards:
        node.sql(f"ALTER TABLE db.events_hot_local {added}")
    cached.sql(f"ALTER TABLE db.events_hot {added}")
    assert "\tweb\n" in same_answer(lake.oracle, cached, sql).text
