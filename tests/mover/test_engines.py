"""Engines that change rows as they merge."""

import pytest

from tests.support.proxy import proxy

KEYS = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
NUMBERS = "day Date, id UInt64, n Int64"
ROWS = "SELECT toDate('2025-01-01') + intDiv(number, 10), number, {} FROM numbers(1200)"


def unmerged(table, *values):
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    for value in values:
        table.fill(ROWS.format(value))
    table.move("2025-03-15")
    table.on_shards(f"SYSTEM START MERGES {table.local}")
    assert table.iceberg().scan().count() == 730
    table.assert_right()
    return table


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["ReplacingMergeTree(n)", pytest.param("ReplacingMergeTree", marks=pytest.mark.heavy)]
)
def test_replacing_moves_final_rows_and_later_versions_replace_them(tiering, engine):
    table = unmerged(tiering(columns=NUMBERS, engine=f"{engine} {KEYS}"), 5, 7)
    for version in (8, 3, 9):
        table.insert(
            f"('2025-01-01', 1, {version}), ('2025-03-01', 591, {version}), "
            f"('2025-02-01', {9001 + 2 * version}, 1)"
        )
        assert "late rows stay" in table.trim()
        table.assert_right()
        table.move("2025-03-15")
        table.assert_right()
        table.trim()
        assert table.hot_partitions() == [["202503", "202504"]] * 2
        table.assert_right()


@pytest.mark.slow
def test_rows_that_merge_come_back_only_to_the_shard_of_their_key(tiering):
    table = tiering(columns=NUMBERS, engine=f"ReplacingMergeTree(n) {KEYS}").fill(ROWS.format(5))
    table.move("2025-02-01")
    table.trim()
    for flags in (["--dry-run"], []):
        assert "has no sharding key" in table.move("2025-01-01", *flags, fails=True)
    table.assert_right()
    table.distribute("id")
    assert "310 rows brought back" in table.move("2025-01-01")
    table.insert(", ".join(f"('2025-01-01', {number}, 6)" for number in range(1, 10, 2)), shard=1)
    table.assert_right()


SUMMING = "SummingMergeTree(n)"
# An engine, then batches of (id, n, flag) for 2025-01-01. Ids 1 and 3 start as (5, 1).
LATE = {
    "ReplacingMergeTree(n, flag)": ["(1, 9, 1), (3, 2, 1)", "(1, 7, 0), (3, 8, 0)", "(1, 10, 0)"],
    SUMMING: ["(1, 100, 1), (3, -5, 1)", "(1, 1, 0), (3, 2, 0)", "(1, -106, 0)"],
    "CoalescingMergeTree": ["(1, NULL, 0), (3, 6, 1)", "(1, 8, 1)", "(3, NULL, 0)"],
    "CollapsingMergeTree(flag)": [
        "(1, 5, -1), (1, 6, 1), (3, 5, -1)",
        "(1, 6, -1), (1, 7, 1)",
        "(1, 7, -1), (3, 1, 1)",
    ],
    "VersionedCollapsingMergeTree(flag, n)": [
        "(1, 6, 1), (1, 5, -1)",
        "(3, 5, -1)",
        "(1, 6, -1), (1, 7, 1)",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    sorted(LATE),
    ids=lambda engine: engine.partition("Merge")[0],
)
def test_final_is_right_while_late_rows_wait_move_and_are_trimmed(tiering, nodes, engine):
    replaces = engine.startswith("Replacing")
    number = "Nullable(Int64)" if "Coalescing" in engine else "UInt32" if replaces else "Int64"
    table = tiering(
        columns=f"day Date, id UInt64, n {number}, flag {'UInt8' if replaces else 'Int8'}",
        engine=f"{engine} {KEYS}",
        cluster="",
    ).fill(ROWS.format(f"5, {int(not replaces)}"))
    final = "SELECT * FROM {} FINAL WHERE id < 5 AND n != 0 ORDER BY ALL"

    def check(hybrid):
        expected = table.sql(final.format(table.plain))
        assert hybrid.sql(final.format(table.name)) == expected
        for setting in "01":
            assert table.sql(final.format(table.name), final=setting) == expected

    with proxy(table.config(), table.folder) as hybrid:
        table.move("2025-03-15")
        table.on_shards(f"SYSTEM STOP MERGES {table.local}")
        for batch in LATE[engine][:2]:
            table.insert(batch.replace("(", "('2025-04-01', "))
        check(hybrid)
        table.on_shards(f"SYSTEM START MERGES {table.local}")
        for batch, trims in zip(LATE[engine], (True, False, True), strict=True):
            table.insert(batch.replace("(", "('2025-01-01', "))
            check(hybrid)
            table.move("2025-03-15")
            check(hybrid)
            if trims:
                table.trim()
                check(hybrid)
    assert table.hot_partitions() == [["202503", "202504"]]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["MergeTree", "SummingMergeTree(n)"])
def test_a_callers_settings_neither_hide_nor_double_a_late_row(tiering, engine):
    table = tiering(
        columns="at DateTime, id UInt64, n Int64",
        engine=f"{engine} PARTITION BY toDate(at) ORDER BY (toDate(at), id)",
        key="at",
        cluster="",
    ).fill("SELECT toDateTime('2025-01-01 00:10:00') + number * 86400, 1, 5 FROM numbers(4)")
    table.move("2025-01-02")
    table.trim()
    table.move("2025-01-04")
    table.insert("('2025-01-01 00:10:00', 1, 1), ('2025-01-03 00:10:00', 1, 1)")
    query = "SELECT count(), sum(n) FROM {} SETTINGS {}"
    expected = table.sql(query.format(table.plain, "final = 1"))
    for setting in [
        "session_timezone = 'UTC'",
        "aggregate_functions_null_for_empty = 1",
        "empty_result_for_aggregation_by_empty_set = 1",
        "prefer_column_name_to_alias = 1",
        "enable_global_with_statement = 0",
    ]:
        assert table.sql(query.format(table.name, setting)) == expected, setting


@pytest.mark.slow
def test_a_range_whose_rows_may_all_have_cancelled_is_a_conflict(tiering):
    table = tiering(columns=NUMBERS, engine=f"SummingMergeTree {KEYS}", cluster="").fill(
        ROWS.format(5)
    )
    table.move("2025-03-01")
    table.fill(ROWS.format(-5) + " WHERE number < 310")
    for each in (table.local, table.plain):
        table.sql(f"OPTIMIZE TABLE {each} FINAL")
    assert "hybridproxy resolve" in table.nodes[0].request(f"SELECT sum(n) FROM {table.name}").text
    assert table.sql(f"SELECT sum(n) FROM {table.name} WHERE day >= '2025-02-01'") == "4450\n"
    assert "later rows cancelled them" in table.move("2025-03-01", fails=True)
    table.run("resolve", "--keep", "hot")
    table.assert_right()


@pytest.mark.slow
def test_aggregate_states_move_as_binary_and_still_merge(tiering):
    states = {
        "u": ("uniq, UInt64", "uniqState", "number + {}"),
        "e": ("uniqExact, UInt64", "uniqExactState", "number * {}"),
        "a": ("avg, UInt64", "avgState", "toUInt64(5)"),
        "q": ("quantiles(0.5), UInt64", "quantilesState(0.5)", "number + {}"),
    }
    columns = ", ".join(f"{name} AggregateFunction({s[0]})" for name, s in states.items())
    table = tiering(
        columns=f"day Date, id UInt64, {columns}, m SimpleAggregateFunction(max, UInt8)",
        engine=f"AggregatingMergeTree {KEYS}",
    )
    values = ", ".join(f"initializeAggregation('{s[1]}', {s[2]})" for s in states.values())
    answers = "toMonth(day), uniqMerge(u), uniqExactMerge(e), quantilesMerge(0.5)(q), max(m)"

    def check():
        hybrid, plain = (
            table.rows(f"{name} GROUP BY 1", f"{answers}, hex(avgMergeState(a))")
            for name in (table.name, table.plain)
        )
        assert hybrid == plain

    for salt in ("1", "2", "3"):  # the last are late rows
        table.fill(ROWS.format(f"{values}, {{}}".replace("{}", salt)))
        if salt != "1":
            table.move("2025-03-15")
            check()
    table.trim()
    check()
    field = table.iceberg().schema().find_field("u")
    assert (str(field.field_type), field.doc) == (
        "binary",
        "ClickHouse AggregateFunction(1, uniq, UInt64)",
    )


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ("ReplacingMergeTree PARTITION BY toYYYYMM(day) ORDER BY id", "ORDER BY lacks day"),
        ("SummingMergeTree ORDER BY (toYear(day), id)", "cuts through a value of its ORDER BY"),
    ],
)
def test_what_would_merge_across_the_watermark_is_refused(tiering, engine, reason):
    table = tiering(columns="day Date, id UInt64, sign Int8, gone UInt8", engine=engine, cluster="")
    table.fill(ROWS.format("1, 0"))
    assert reason in table.move("2025-03-01", fails=True)
    assert not table.open_catalog().table_exists(f"lake.{table.stem}")
    table.assert_right()
