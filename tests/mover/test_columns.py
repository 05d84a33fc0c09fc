"""Cold rows follow the hot table's columns, its TTL and its indexes."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.mortal import Mortal
from tests.support.proxy import proxy, run
from tests.tables.published import is_collected

COLUMNS = "day Date, id UInt64, n Int32, kind Enum8('a' = 1, 'b' = 2), at DateTime"
ROWS = """SELECT toDate('2025-01-01') + number, number, number - 9, 1 + number % 2,
    number * 9999 FROM numbers(120)"""


@pytest.fixture
def table(tiering):
    table = tiering(columns=COLUMNS).fill(ROWS)
    table.move("2025-02-01")
    table.trim()
    table.move("2025-03-01")
    return table


def wait_for_answer(table, endpoint, query):
    """Until a change has been followed, the view may name a column that is gone, and fail."""
    query += " FORMAT TSVWithNamesAndTypes"
    expected = table.sql(query.format(table.plain))
    wait_until(lambda: endpoint.request(query.format(table.name)).text == expected, query, 30)


@pytest.mark.slow
def test_changes_are_followed_by_a_running_proxy_and_then_by_the_lake(table):
    with proxy(table.config(), table.folder) as hybrid:
        for changes in [
            ["RENAME COLUMN n TO was", "ADD COLUMN n Int32 DEFAULT 4"],
            ["MODIFY COLUMN kind Enum8('first' = 1, 'b' = 2, 'c' = 3)", "MODIFY COLUMN was String"],
            ["MATERIALIZE COLUMN n"],
            ["MODIFY COLUMN at Date", "MODIFY COLUMN at DateTime"],
            ["MODIFY COLUMN n Int32 DEFAULT 5", "MODIFY COLUMN at String"],
            ["DROP COLUMN at", "ADD COLUMN at String"],
        ]:
            for change in changes:
                table.alter(change)
            wait_for_answer(table, table.nodes[0], "SELECT * FROM {} ORDER BY id")
            wait_for_answer(
                table, hybrid, "SELECT kind, sum(cityHash64(*)) FROM {} GROUP BY 1 ORDER BY 1"
            )
    table.move("2025-04-01")
    table.trim()
    table.assert_right()
    stored = table.iceberg().scan(row_filter="day = '2025-01-01'").to_arrow().to_pylist()[0]
    assert (stored["was"], stored["kind"], stored["n"]) == ("-9", "first", 4)


@pytest.fixture
def single(tiering):
    table = tiering(columns=f"{COLUMNS}, x Float64", cluster="")
    table.fill(ROWS.replace(" FROM", ", 1 / (number + 3) FROM")).move("2025-03-01")
    return table


def publish(table):
    """As a proxy would. No file is rewritten."""
    table.move("2025-03-01", "--force")


@pytest.mark.slow
def test_narrowed_and_materialized_values_stay_as_in_the_plain_table(single):
    table = single
    table.alter("MODIFY COLUMN x FLOAT")
    table.alter("MODIFY COLUMN x Float64")
    table.alter("ADD COLUMN third Float64 DEFAULT n / 3")
    table.alter("ADD COLUMN label String MATERIALIZED concat('n', toString(n))")
    table.alter("MATERIALIZE COLUMN third, MATERIALIZE COLUMN label")
    publish(table)
    for change in [
        "MODIFY COLUMN third REMOVE DEFAULT",
        "MODIFY COLUMN third Float32",
        "MODIFY COLUMN third Float64",
        "RENAME COLUMN n TO amount",
        "MODIFY COLUMN label MATERIALIZED toString(id)",
    ]:
        table.alter(change)
    publish(table)
    table.assert_right("*, label")
    table.move("2025-04-01")  # it writes the values, so their source may go
    table.alter("DROP COLUMN amount")
    table.alter("MATERIALIZE COLUMN label")
    publish(table)
    table.assert_right("*, label")
    stored = table.iceberg().scan(row_filter="day = '2025-01-01'").to_arrow().to_pylist()[0]
    assert (stored["third"], stored["x"]) == (-3, pytest.approx(0.33333334, abs=1e-8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_seen", "last"),
    [
        (False, "MODIFY COLUMN twice DEFAULT 7"),
        (False, "MODIFY COLUMN twice REMOVE DEFAULT"),
        (True, "MODIFY COLUMN x Float32"),
    ],
)
def test_materialized_values_that_cannot_be_told_fail_only_their_readers(single, is_seen, last):
    table = single
    table.trim()
    table.alter("ADD COLUMN twice Float64 DEFAULT x * 2")
    table.alter("MATERIALIZE COLUMN twice")
    if is_seen:
        publish(table)
    table.alter(last)
    assert "column twice was materialized" in table.move("2025-03-01", fails=True)
    reply = table.nodes[0].request(f"SELECT sum(twice) FROM {table.name}")
    assert reply.status != 200 and f"hybridproxy resolve {table.name}" in reply.text
    table.assert_right("* EXCEPT twice")
    hot = "WHERE day >= '2025-03-01'"
    assert table.rows(f"{table.name} {hot}") == table.rows(f"{table.plain} {hot}")
    table.run("resolve", "--keep", "hot")
    table.move("2025-04-01")
    table.assert_right("* EXCEPT twice")


@pytest.mark.slow
@pytest.mark.parametrize("materializes", [0, 1], ids=["before", "after"])
def test_hot_rows_tell_which_expression_was_materialized(single, materializes):
    table, changes = single, ["MODIFY COLUMN twice DEFAULT 7"]
    table.alter("ADD COLUMN twice Float64 DEFAULT x * 2")
    publish(table)
    changes.insert(materializes, "MATERIALIZE COLUMN twice")
    for change in changes:
        table.alter(change)
    publish(table)
    table.assert_right()


@pytest.mark.slow
def test_a_column_that_is_added_again_as_it_was_is_no_conflict_before_a_trim(table):
    table.alter("DROP COLUMN n")
    table.alter("ADD COLUMN n Int32 AFTER id")
    table.insert("('2025-02-09', 900, 3, 'a', 0)")
    assert "1 late rows carried over" in table.move("2025-03-01")
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_columns_that_swap_names_while_no_proxy_runs(table):
    for change in ("n TO other", "at TO n", "other TO at"):
        table.alter(f"RENAME COLUMN {change}")
    table.move("2025-04-01")
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize("step", ["CREATE TABLE", "CREATE VIEW", "CREATE OR REPLACE VIEW"])
@pytest.mark.parametrize(
    "renames", [["n TO other"], ["n TO other", "at TO n", "other TO at"]], ids=["one", "swapped"]
)
def test_a_kill_as_the_lake_takes_new_names_leaves_the_view_right(tiering, renames, step):
    table = tiering(columns=COLUMNS, cluster="").fill(ROWS)
    table.move("2025-02-01")
    for change in renames:
        table.alter(f"RENAME COLUMN {change}")
    table.publish()
    assert Mortal(table, "move", "hot_from", "2025-02-01", at=step).wait() < 0
    table.assert_right()
    table.run("maintain")
    table.assert_right()
    wait_until(lambda: is_collected(table), "the collector")


@pytest.mark.slow
def test_a_field_that_is_renamed_in_iceberg_is_still_the_columns(table):
    with table.iceberg().update_schema() as update:
        update.rename_column("n", "theirs")
    table.move("2025-04-01")
    table.trim()
    table.assert_right()
    assert "theirs" in table.iceberg().schema().column_names


@pytest.mark.slow
def test_a_rename_that_left_no_trace_is_held_by_name(tiering):
    table = tiering(columns=COLUMNS, cluster="").fill(ROWS)
    table.move("2025-03-01")
    table.trim()
    table.sql(f"ALTER TABLE {table.plain} RENAME COLUMN n TO amount")
    table.sql(f"CREATE OR REPLACE TABLE {table.local} AS {table.plain}")
    table.sql(f"INSERT INTO {table.local} SELECT * FROM {table.plain} WHERE day >= '2025-03-01'")
    assert "column n is gone and amount is new" in table.move("2025-03-01", fails=True)
    assert (
        "hybridproxy resolve"
        in table.nodes[0].request(f"SELECT sum(amount) FROM {table.name}").text
    )
    assert "it was a rename: n to amount" in table.run("resolve", "--keep", "cold")
    table.move("2025-04-01")
    table.assert_right()


@pytest.mark.parametrize(
    ("columns", "ttl", "remedy"),
    [
        ("", "TTL day + INTERVAL 30 DAY", "REMOVE TTL"),
        (
            "",
            "TTL day + INTERVAL 9 DAY GROUP BY day SET id = max(id), note = any(note)",
            "REMOVE TTL",
        ),
        (", x UInt8 TTL day + INTERVAL 1 DAY", "", "MODIFY COLUMN x REMOVE TTL"),
        ("", "TTL day + INTERVAL 1 DAY RECOMPRESS CODEC(ZSTD(3)), day + INTERVAL 1 YEAR", ""),
    ],
)
def test_a_ttl_that_comes_before_the_move_fails_the_check(tiering, columns, ttl, remedy):
    table = tiering(
        columns=f"day Date, id UInt64, note String{columns}",
        engine=f"MergeTree ORDER BY day {ttl}",
        cluster="",
        table_keys={"keep_hot": "30 days", "keep_total": "30 days" if remedy else "1 year"},
    )
    checked = run("check", "--config", table.path)
    assert checked.returncode == bool(remedy), checked.stderr
    assert (f"ALTER TABLE {table.local} {remedy}" in checked.stderr) == bool(remedy)


@pytest.mark.slow
def test_token_functions_match_cold_rows_as_the_text_index_does(tiering):
    indexes = (
        "INDEX a note TYPE text(tokenizer = splitByNonAlpha, preprocessor = lower(note)), "
        "INDEX b path TYPE text(tokenizer = splitByString(['/']))"
    )
    table = tiering(columns=f"day Date, id UInt64, note String, path String, {indexes}", cluster="")
    table.fill(
        "SELECT toDate('2025-01-01') + number, number, 'Pump STALLED', 'a b/c' FROM numbers(90)"
    )
    table.move("2025-03-01")
    with proxy(table.config(), table.folder) as hybrid:
        for test in (
            "hasToken(note, 'Stalled')",
            "hasAnyTokens(note, ['STALLED'])",
            "NOT hasAllTokens(e.note, 'stalled PUMP')",
            "hasAnyTokens(path, 'a')",
            "hasAllTokens(path, ['a b'])",
        ):
            for query in (f"count() FROM {{}} e WHERE {test}", f"countIf({test}) FROM {{}} e"):
                query = f"SELECT {query} FORMAT TSVWithNames"
                assert hybrid.sql(query.format(table.name)) == table.sql(query.format(table.plain))
