"""Engines that change rows as they merge."""

import pytest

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
        assert "late rows are not in Iceberg" in table.trim(fails=True)
        table.move("2025-03-15")
        table.assert_right()
        table.trim()
        assert table.hot_partitions() == [["202503", "202504"]] * 2
        table.assert_right()


def test_summing_adds_late_rows_while_the_hot_table_has_their_key(tiering):
    table = unmerged(tiering(columns=NUMBERS, engine=f"SummingMergeTree {KEYS}"), 5, 7)
    table.insert("('2025-01-01', 1, 100), ('2025-03-01', 591, 100)")
    table.move("2025-03-15")
    table.assert_right()
    table.trim()
    table.insert("('2025-02-01', 9001, 1)")
    table.move("2025-03-15")
    table.assert_right()
    table.insert("('2025-01-01', 1, 100)")
    assert "Iceberg cannot merge them" in table.move("2025-03-15", fails=True)
    assert "202501 stays" in table.trim(fails=True)
    assert table.sql(f"SELECT n FROM {table.hot} WHERE id = 1") == "100\n"


def test_a_late_row_that_sums_to_zero_is_not_lost_in_silence(tiering):
    table = unmerged(tiering(columns=NUMBERS, engine=f"SummingMergeTree {KEYS}"), 5)
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    table.insert("('2025-01-01', 1, -5)")
    table.move("2025-03-15")
    table.on_shards(f"SYSTEM START MERGES {table.local}")
    table.insert("('2025-02-01', 311, -5)")
    table.on_shards(f"OPTIMIZE TABLE {table.local} FINAL")
    assert "summed them to zero" in table.trim(fails=True)
    assert table.hot_partitions() == [["202502", "202503", "202504"]] * 2
    table.move("2025-02-01", "--force")
    table.move("2025-03-15")
    table.assert_right("sum(n)")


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
        (f"CollapsingMergeTree(sign) {KEYS}", "cancel one that has moved"),
        (f"VersionedCollapsingMergeTree(sign, id) {KEYS}", "cancel one that has moved"),
        (f"ReplacingMergeTree(id, gone) {KEYS}", "is_deleted"),
        ("ReplacingMergeTree PARTITION BY toYYYYMM(day) ORDER BY id", "ORDER BY lacks day"),
        ("SummingMergeTree ORDER BY (toYYYYMM(day), id)", "ORDER BY lacks day"),
        ("SummingMergeTree PARTITION BY gone ORDER BY (day, id)", "ORDER BY lacks gone"),
    ],
)
def test_what_would_merge_across_the_watermark_is_refused(tiering, engine, reason):
    table = tiering(columns="day Date, id UInt64, sign Int8, gone UInt8", engine=engine, cluster="")
    table.fill(ROWS.format("1, 0"))
    assert reason in table.move("2025-03-01", fails=True)
    assert not table.open_catalog().table_exists(f"lake.{table.stem}")
    table.assert_right()
