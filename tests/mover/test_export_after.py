"""With export_after the lake is the whole table, and the hot table serves what it still has."""

import pyarrow.compute as pc
import pytest
from pyiceberg.exceptions import NoSuchTableError

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import DAYS, slow
from tests.statements.served import COLUMNS, serving
from tests.support.proxy import run

RECENT = (
    "SELECT today() - number % 150, number, number % 9, toString(number % 7) FROM numbers(1500)"
)
AHEAD = {"keep_hot": "40 days", "export_after": "1 hour"}
MONTHLY = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"


def make(tiering, engine="MergeTree", **options):
    defaults = {"cluster": "", "in_place": True, "table_keys": AHEAD, "start": "2020-01-01"}
    return tiering(columns=COLUMNS, engine=f"{engine} {MONTHLY}", **defaults | options).fill(RECENT)


def until_the_lake_is_whole(table):
    def is_whole():
        try:
            rows = table.iceberg().scan().to_arrow()
        except NoSuchTableError:
            return False
        expected = table.sql(f"SELECT count(), sum(v) FROM {table.plain}", final="1")
        return f"{len(rows)}\t{pc.sum(rows['v'])}\n" == expected

    wait_until(is_whole, "the export", 120)


@pytest.mark.parametrize(
    "engine", slow("MergeTree", "ReplacingMergeTree(v)", "SummingMergeTree(v)")
)
def test_rows_reach_the_lake_at_once_and_leave_the_disk_after_keep_hot(tiering, engine):
    table = make(tiering, engine)
    parts = f"FROM system.parts WHERE active AND table = '{table.stem}_local'"
    oldest = f"SELECT today() - min(min_date) {parts}"
    with serving(table, move_interval="1s") as served:
        until_the_lake_is_whole(table)
        exported = set(table.data_files())
        wait_until(lambda: int(table.sql(oldest)) < 72, "the trim", 120)
        assert set(table.data_files()) == exported

        table.insert(
            "(today(), 0, 50, 'again'), (today() - 3, 5000, 1, 'late'), "
            "(today() - 41, 41, 50, 'again'), (today() - 140, 140, 50, 'again')"
        )
        served.assert_right()
        table.assert_right()
        until_the_lake_is_whole(table)
        served.run("DELETE FROM $T WHERE id % 5 = 0 AND day > today() - 9")
        until_the_lake_is_whole(table)
        served.assert_right()

        last_month = "SELECT count(), sum(v) FROM {} WHERE day > today() - 40 SETTINGS final = 1"
        reply = served.ask(last_month.format("$T"))
        assert reply.text == table.sql(last_month.format(table.plain))
        assert reply.headers["x-hybrid-segments"] == "hot"
        assert served.proxy.metric("hybridproxy_lake_lag_seconds") == 0
        assert "Lake lags 0.0 h" in served.proxy.admin.request(path="/").text
    table.move("2020-01-01")
    assert table.rows(f"{table.local} SETTINGS final = 1") == table.rows(
        f"{table.plain} SETTINGS final = 1"
    )


@pytest.mark.slow
def test_a_partition_that_is_dropped_by_hand_is_served_by_the_lake_once_that_is_chosen(tiering):
    table = make(tiering)
    with serving(table) as served:
        wait_until(lambda: "exported ahead" in served.proxy.log.read_text(), "the export", 120)
    partition = table.sql("SELECT toYYYYMM(today())").strip()
    table.sql(f"ALTER TABLE {table.local} DROP PARTITION {partition}")
    table.run("resolve", "--keep", "cold")
    table.assert_right()
    table.trim()
    table.assert_right()
    assert table.sql(f"SELECT count() > 0 FROM {table.local}") == "1\n"


def exported_twice(tiering):
    """The lake has April up to the 20th, in two turns, and serves none of it."""
    table = tiering(cluster="", in_place=True)
    table.fill(f"SELECT * FROM ({DAYS}) AS days(day, id, note) WHERE day < '2025-04-20'")
    table.move("2025-02-01")
    table.trim()
    table.export_ahead("2025-04-10")
    table.export_ahead("2025-04-20")
    return table


@pytest.mark.slow
def test_a_turn_reads_the_values_of_new_rows_alone_and_still_finds_late_ones(tiering):
    table = exported_twice(tiering)
    table.sql(f"SYSTEM STOP MERGES {table.local}")
    table.insert("('2025-04-20', 5000, 'new')")
    since = table.sql("SELECT now64(6)").strip()
    assert table.export_ahead("2025-04-21").rows == 1
    table.trim()
    table.flush_log()
    logged = f"FROM system.query_log WHERE query_start_time_microseconds > '{since}'"
    of_values = f"has(columns, '{table.local}.note')"
    assert table.sql(f"SELECT max(read_rows) {logged} AND {of_values}") == "1\n"

    table.insert("('2025-04-02', 5001, 'late'), ('2025-04-21', 5002, 'new')")
    outcome = table.export_ahead("2025-04-22")
    assert (outcome.rows, outcome.late_rows) == (1, 1)
    assert len(table.iceberg().scan().to_arrow()) == 1093
    table.move("2025-04-15")
    table.assert_right()


@pytest.mark.slow
def test_a_change_that_leaves_no_trace_is_found_before_the_lake_serves_its_rows(tiering):
    table, other = exported_twice(tiering), tiering(cluster="")
    table.sql(f"ALTER TABLE {table.plain} UPDATE note = 'x' WHERE id = 950", mutations_sync="1")
    table.sql(f"INSERT INTO {other.local} SELECT * FROM {table.plain}")
    swap = f"ALTER TABLE {table.local} REPLACE PARTITION 202504 FROM {other.local}"
    table.sql(swap, log_queries="0")
    table.export_ahead("2025-04-21")
    table.assert_right()
    assert "exported rows were changed" in table.move("2025-03-01", fails=True)
    table.run("resolve", "--keep", "hot")
    table.move("2025-04-21")
    table.assert_right()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"in_place": False}, "tiered in place"),
        ({"engine": "MergeTree ORDER BY id"}, "partitioned"),
    ],
)
def test_check_names_a_table_that_it_cannot_work_for(tiering, options, why):
    table = tiering(**{"cluster": "", "in_place": True, "table_keys": AHEAD} | options)
    assert why in run("check", "--config", table.path).stderr
