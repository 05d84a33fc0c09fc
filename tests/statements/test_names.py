"""History belongs to the table, and not to its name."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.statements.served import COLUMNS, ROWS, serving, tiered

pytestmark = pytest.mark.slow

CREATE = f"({COLUMNS}) ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY (note, day)"


def lakes(table):
    return [name for _, name in table.open_catalog().list_tables("lake")]


def test_the_usual_migration_builds_a_new_table_and_swaps_it_in(make):
    with serving(tiered(make())) as served:
        served.run(
            f"CREATE TABLE $O {CREATE}",
            "INSERT INTO $O SELECT day, id, v * 2, note FROM $T",
            "EXCHANGE TABLES $T AND $O",
        )
        served.assert_right()
        served.assert_right("$O")
        assert "900 late rows stay" in served.table.trim()
        served.run("EXCHANGE TABLES $O AND $T")
        served.assert_right()
        served.assert_right("$O")
        served.assert_right_in_the_lake()


def test_a_renamed_table_lives_on_and_a_new_one_starts_with_no_history(make):
    table = tiered(make())
    with serving(table) as served:
        served.run("RENAME TABLE $T TO $O")
        assert "UNKNOWN_TABLE" in served.ask("SELECT count() FROM $T").text
        served.run(f"CREATE TABLE $T {CREATE}", "INSERT INTO $T VALUES ('2025-01-05', 1, 1, '')")
        served.run("DELETE FROM $O WHERE id % 2", "ALTER TABLE $O ADD COLUMN x UInt8 DEFAULT 3")
        served.assert_right()
        served.assert_right("$O")
        served.assert_right_in_the_lake()
    with serving(table) as served:
        served.assert_right("$O")


def test_undrop_and_attach_bring_the_history_back(make):
    with serving(tiered(make())) as served:
        served.run("DETACH TABLE $T", "ATTACH TABLE $T")
        served.assert_right()
        served.run("DROP TABLE $T", database_atomic_wait_for_drop_and_detach_synchronously="0")
        served.run("UNDROP TABLE $T")
        served.assert_right()
        served.run(f"CREATE OR REPLACE TABLE $T {CREATE} AS SELECT * FROM $T WHERE id % 2")
        served.assert_right()
        served.assert_right_in_the_lake()


def test_the_lake_of_a_dropped_table_goes_after_keep_snapshots(make):
    table = tiered(make(table_keys={"keep_snapshots": "2s"}))
    with serving(table) as served:
        replace = f"CREATE OR REPLACE TABLE $T {CREATE} AS {ROWS}"
        served.run(replace, database_atomic_wait_for_drop_and_detach_synchronously="1")
        served.assert_right()
        table.move("2025-05-01")
        served.run("DROP TABLE $T SYNC")
        wait_until(lambda: not lakes(table), "the lakes to be deleted", 90)
        assert {path.name for path in table.stored_files()} <= {"hybridproxy-owner.parquet"}
