"""`keep_local`: cold rows are read from local columns, or found through local tables."""

from urllib.parse import urlencode

import pytest
from click.testing import CliRunner

from hybridproxy.cli import main
from hybridproxy.embedded.node import wait_until
from hybridproxy.mover.delete import erase
from hybridproxy.mover.maintain import local
from hybridproxy.tables.predicates import upper_bound
from tests.mover.test_late_queries import ask, tables_read
from tests.mover.tiering import STEADY
from tests.support.proxy import proxy
from tests.tables.published import published

COLUMNS = """at DateTime, service LowCardinality(String), level Enum8('info' = 1, 'error' = 2),
    micros UInt32, trace UUID, body String, attrs Map(LowCardinality(String), String),
    INDEX traces trace TYPE bloom_filter, INDEX words body TYPE tokenbf_v1(4096, 2, 0),
    INDEX labels mapValues(attrs) TYPE bloom_filter"""
ENGINE = "MergeTree PARTITION BY toYYYYMM(at) ORDER BY (service, at)"
ROWS = """SELECT toDateTime('2025-01-01') + number * 170, 's' || toString(number % 3),
    1 + (number % 7 = 0), cityHash64(number) % 9000,
    reinterpretAsUUID(sipHash128(intDiv(number, 40))),
    multiIf(number = 77, 'a dead_lock: 7', number = 20001, 'édead lock', '') || ' ' ||
    replaceRegexpAll(hex(SHA512(toString(number))), '^|$', 'é'),
    map('zone', if(number = 30000, 'mars', 'earth')) FROM numbers(60000)"""
TRACE = "reinterpretAsUUID(sipHash128(toUInt64(500)))"
BY_LEVEL = "SELECT level, count(), max(micros) FROM $T GROUP BY level ORDER BY level"
WORD = "SELECT at, body FROM $T WHERE hasToken(body, 'lock') ORDER BY at"
LOCAL = [
    BY_LEVEL,
    "SELECT DISTINCT service FROM $T ORDER BY service FORMAT TSVWithNamesAndTypes",
    "SELECT toDate(at), count() FROM $T WHERE at > '2025-01-20' GROUP BY 1 ORDER BY 1 "
    "SETTINGS session_timezone = 'UTC'",
    "SELECT at, micros FROM $T WHERE at < '2025-01-02' AND micros < 99 ORDER BY ALL",
    "SELECT max(micros) OVER () FROM $T WHERE level = 'error' LIMIT 1",
    "SELECT count() FROM (SELECT * FROM $T) WHERE micros > 5",
    "SELECT count() FROM $T AS t JOIN numbers(9) AS n ON t.micros = n.number",
]
LOCATED = [
    WORD,
    "SELECT count() FROM $T WHERE hasToken(body, 'dead') AND hasToken(body, '7')",
    "SELECT count() FROM $T WHERE hasAnyTokens(body, 'dead nothing')",
    "SELECT at FROM $T WHERE body LIKE '%d lock %' ORDER BY at",
    "SELECT at FROM $T WHERE hasToken(body, 'nothing')",
    f"SELECT * FROM $T WHERE trace = {TRACE} ORDER BY at FORMAT TSVWithNamesAndTypes",
    f"SELECT max(body) FROM $T WHERE trace IN (toString({TRACE}), toString(toUUIDOrZero('')))",
    "SELECT body FROM $T WHERE attrs['zone'] = 'mars'",
    "SELECT * FROM $T ORDER BY micros DESC, at, body LIMIT 2, 3",
    "SELECT * FROM $T WHERE level = 'error' ORDER BY micros, body LIMIT 3",
    "SELECT body FROM $T ORDER BY micros DESC, service, toDate(at) LIMIT 1",
]
# No term of these is certain.
IN_THE_LAKE = [
    "SELECT count() FROM $T WHERE body LIKE '%ead_loc%'",
    "SELECT count() FROM $T WHERE hasToken(body, 'édead')",
    "SELECT count() FROM $T WHERE NOT hasToken(body, 'lock')",
    "SELECT count() FROM $T WHERE hasToken(body, 'lock') OR micros = 7",
    "SELECT count() FROM $T WHERE attrs['none'] = ''",
    "SELECT attrs['zone'] AS z, count() FROM $T GROUP BY z ORDER BY z FORMAT TSVWithNamesAndTypes",
]


def logs(tiering, **options):
    table = tiering(columns=COLUMNS, engine=ENGINE, key="at", cluster="", **options).fill(ROWS)
    assert "Warning" not in table.move("2025-03-15")
    return table


def explained(table, hybrid, query):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    sql = urlencode({"sql": query.replace("$T", table.name)})
    return hybrid.admin.request(sql, headers=form).text


def reads_locally(table, hybrid, query=BY_LEVEL):
    reply = hybrid.request(query.replace("$T", table.name), headers={"Cache-Control": "no-cache"})
    assert reply.text == table.sql(query.replace("$T", table.plain)), query
    read = tables_read(table, reply)
    return "__local__" in read and "__source" not in read


def current(table, kind):
    return [each for each in published(table).segments[1].derived_tables if each.kind == kind]


def local_table(table):
    [found] = current(table, "local")
    return str(found.table)


@pytest.mark.slow
def test_narrow_columns_are_read_locally_and_other_rows_are_found_locally(tiering):
    table = logs(tiering, in_place=True)
    sizes = "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table"
    moved = int(table.sql(f"{sizes} = '{table.stem}_local'")) * 73 / 118
    assert 0 < int(table.sql(f"{sizes} LIKE '{table.stem}%cold%'")) <= 0.1 * moved
    assert "body" not in current(table, "local")[0].keys
    with proxy(table.config() | STEADY, table.folder) as hybrid:
        wait_until(lambda: reads_locally(table, hybrid), "the definition")
        for query in LOCAL:
            assert reads_locally(table, hybrid, query), query
        for query in LOCATED + IN_THE_LAKE:
            for _ in ("computed", "remembered"):
                assert ask(table, hybrid, query).headers["x-hybrid-plan"] != "view", query
            assert ("only the pages" in explained(table, hybrid, query)) == (query in LOCATED), (
                query
            )
        table.insert("('2025-01-05', 's9', 'error', 99999, generateUUIDv4(), 'lock', {})")
        assert reads_locally(table, hybrid)
        ask(table, hybrid, WORD)


@pytest.mark.slow
def test_they_follow_each_change_and_losing_them_costs_only_speed(tiering, monkeypatch):
    monkeypatch.setattr(erase, "_PARTS_SECONDS", 0)  # the hot table's old parts do not matter here
    table = logs(tiering)
    first, config = local_table(table), table.config() | STEADY
    # What has been read once is not read again, and whole months are linked.
    table.move("2025-04-01")
    table.flush_log()
    filled = table.sql(
        "SELECT sum(written_rows) FROM system.query_log WHERE query_kind = 'Insert' "
        f"AND has(tables, '{local_table(table)}')"
    )
    assert filled == table.sql(
        f"SELECT count() FROM {table.plain} WHERE at >= '2025-03-15' AND at < '2025-04-01'"
    )
    table.run("delete", "--where", "micros = 17 AND at < '2025-02-01'", "--erase")
    table.sql(f"DELETE FROM {table.plain} WHERE micros = 17 AND at < '2025-02-01'")
    left = table.sql(f"SHOW TABLES FROM db LIKE '{table.stem}__cold__local%'").split()
    assert [f"db.{name}" for name in left] == [local_table(table)] != [first]
    with proxy(config, table.folder) as hybrid:
        wait_until(lambda: reads_locally(table, hybrid), "the definition")
        ask(table, hybrid, "SELECT count() FROM $T WHERE micros = 17")
        table.sql(f"ALTER TABLE {local_table(table)} DROP PARTITION 202502")
        for each in current(table, "locator"):
            table.sql(f"TRUNCATE TABLE {each.table}")
        for query in (BY_LEVEL, WORD):
            ask(table, hybrid, query)
        assert not reads_locally(table, hybrid)
        table.run("maintain")
        wait_until(lambda: reads_locally(table, hybrid), "the next copy")
        for query in (BY_LEVEL, WORD):
            ask(table, hybrid, query)


@pytest.mark.slow
def test_rows_that_are_exported_ahead_leave_them_alone_until_the_lake_serves_one(tiering):
    table = logs(tiering, in_place=True)
    first = local_table(table)
    table.insert("('2025-03-15 00:00:00', 's9', 'error', 99998, generateUUIDv4(), 'lock', {})")
    assert table.export_ahead("2025-04-10").rows
    assert local_table(table) == first
    table.insert("('2025-03-14 23:59:59', 's9', 'error', 99999, generateUUIDv4(), 'lock', {})")
    assert table.export_ahead("2025-04-10").late_rows == 1
    assert table.sql(f"SELECT count() FROM {local_table(table)} WHERE service = 's9'") == "1\n"
    table.move("2025-03-20")
    with proxy(table.config() | STEADY, table.folder) as hybrid:
        wait_until(lambda: reads_locally(table, hybrid), "the definition")
        ask(table, hybrid, WORD)


@pytest.mark.parametrize(
    ("predicate", "bound"),
    [
        ("`at` < {w}", ("at", "w")),
        ("at <= {w}", None),
        ("{w} < at", None),
        ("toDate(at) < {w}", None),
        ("at < {w} OR level = 1", None),
    ],
)
def test_only_a_plain_bound_on_a_column_rules_a_file_out(predicate, bound):
    assert upper_bound(predicate) == bound


@pytest.mark.slow
def test_the_choice_follows_the_file_the_real_sizes_and_the_query_log(tiering, monkeypatch):
    rows = "SELECT toDate('2025-01-01') + number % 90, {} FROM numbers(30000)"
    table = tiering(
        columns="day Date, a UInt64, b UInt64, c UInt64",
        engine="MergeTree PARTITION BY toYYYYMM(day) ORDER BY day",
        cluster="",
        table_keys={"keep_local": "50%"},
    ).fill(rows.format(", ".join(f"cityHash64(number, {n})" for n in range(3))))

    def columns():
        return [list(each.keys) for each in current(table, "local")]

    assert "would be freed net" in table.move("2025-04-01", "--dry-run")
    with monkeypatch.context() as patch:  # all columns seem to fit
        patch.setattr(local, "bytes_by_field", lambda *_: {})
        table.move("2025-04-01")
    [[_, other]] = columns()
    wanted = "b" if other == "c" else "c"
    for _ in range(12):
        table.sql(f"SELECT sum({wanted}) FROM {table.hot}")
    table.flush_log()
    table.trim()
    assert columns() == [["day", other]]
    table.run("maintain")
    assert columns() == [["day", wanted]]
    status = CliRunner().invoke(main, ["status", "--config", str(table.path)]).output
    assert f"Local columns: day, {wanted}" in status
    assert "is freed net" in status
    table.table_keys = {"keep_local": "50%", "local_columns": [other, "typo"]}
    assert "of local_columns, typo cannot be kept" in table.with_files().run("maintain")
    assert columns() == [["day", other]]
    table.table_keys = {"keep_local": "0"}
    table.with_files().run("maintain")
    assert columns() == []
    table.assert_right()


@pytest.mark.slow
def test_final_hides_the_same_rows_in_local_columns_and_beside_late_rows(tiering):
    table = tiering(
        columns="day Date, id UInt64, n UInt32, gone UInt8",
        engine="ReplacingMergeTree(n, gone) PARTITION BY toYYYYMM(day) ORDER BY (day, id)",
        cluster="",
        table_keys={"keep_local": "1MB"},
    ).fill(
        "SELECT toDate('2025-01-01') + number % 120, number, 5, number % 9 = 0 FROM numbers(999)"
    )
    table.move("2025-03-15")
    table.trim()
    total = "SELECT count(), sum(n) FROM $T"
    with proxy(table.config() | STEADY, table.folder) as hybrid:
        wait_until(lambda: reads_locally(table, hybrid, total), "the definition")
        table.insert("('2025-01-02', 1, 6, 1), ('2025-01-03', 2, 7, 0), ('2025-01-04', 3, 4, 0)")
        for query in (f"{total} FINAL", f"{total} SETTINGS final = 1"):
            assert reads_locally(table, hybrid, query), query
