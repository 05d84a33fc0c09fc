"""Statements on rows and partitions do to cold rows what they do to a plain table's."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.statements.served import serving, tiered

pytestmark = pytest.mark.slow

MUTATIONS = [
    "DELETE FROM $T WHERE note = '3'",
    "ALTER TABLE $T UPDATE v = v + 1, note = concat(note, '!') WHERE id % 4 = 0",
]
FURTHER_MUTATIONS = [
    "ALTER TABLE $T DELETE IN PARTITION 202502 WHERE id % 5 = 0",
    "ALTER TABLE $T UPDATE v = 5000 WHERE id = 7, DELETE WHERE v = 5000, UPDATE v = 1 WHERE id < 9",
    "ALTER TABLE $T CLEAR COLUMN note IN PARTITION 202501",
    "CREATE TABLE $O ENGINE = MergeTree ORDER BY id AS SELECT number * 13 AS id FROM numbers(99)",
    "DELETE FROM $T WHERE id IN (SELECT id FROM $O)",
    "ALTER TABLE $T DELETE WHERE id IN (SELECT max(id) FROM $T GROUP BY day)",
    "ALTER TABLE $T UPDATE v = (SELECT count() FROM $T) WHERE id % 100 = 1",
    "ALTER TABLE $T MODIFY SETTING enable_block_number_column = 1, enable_block_offset_column = 1",
    "UPDATE $T SET v = v * 2 WHERE id % 3 = 0",
    "ALTER TABLE $T DELETE WHERE day < '2025-01-15' OR toMonth(day) = 3",
]
PARTITIONS = [
    "ALTER TABLE $T DROP PARTITION 202501",
    "CREATE TABLE $O AS $T",
    "INSERT INTO $O SELECT day, id, v + 1, note FROM $T WHERE id % 2",
    "ALTER TABLE $T REPLACE PARTITION 202502 FROM $O",
    "ALTER TABLE $T REPLACE PARTITION 202503 FROM $O",
    "ALTER TABLE $T ATTACH PARTITION 202502 FROM $O",
    "ALTER TABLE $T DROP PARTITION ID '202503'",
    "TRUNCATE TABLE $T",
    "INSERT INTO $T VALUES ('2025-01-05', 1, 1, 'again')",
]
COPIES = [
    "CREATE TABLE $O CLONE AS $T",
    "ALTER TABLE $O ATTACH PARTITION 202501 FROM $T",
    "ALTER TABLE $O REPLACE PARTITION 202503 FROM $T",
    "ALTER TABLE $T MOVE PARTITION 202502 TO TABLE $O",
    "ALTER TABLE $T DETACH PARTITION 202501",
    "ALTER TABLE $T ATTACH PARTITION 202501",
    "OPTIMIZE TABLE $T PARTITION 202501 FINAL DEDUPLICATE",
]


@pytest.mark.parametrize(
    "statements",
    [MUTATIONS, FURTHER_MUTATIONS, PARTITIONS, COPIES],
    ids=["mutations", "further", "partitions", "copies"],
)
def test_each_statement_leaves_the_rows_of_a_plain_table(make, statements):
    with serving(tiered(make())) as served:
        for statement in statements:
            served.run(statement)
            served.assert_right()
            if statements is COPIES:
                served.assert_right("$O")
        served.assert_right_in_the_lake()


@pytest.mark.parametrize("engine", ["ReplacingMergeTree(v)", "SummingMergeTree(v)"])
def test_rows_that_merge(make, engine):
    table = tiered(make(engine=f"{engine} PARTITION BY toYYYYMM(day) ORDER BY (day, id)"))
    table.insert("('2025-01-01', 2, 900, 'late'), ('2025-03-02', 605, 900, 'late')")
    with serving(table) as served:
        for statement in (
            "ALTER TABLE $T UPDATE note = 'changed' WHERE id % 2 = 0",
            "DELETE FROM $T WHERE id % 5 = 0",
            "ALTER TABLE $T DROP PARTITION 202503",
        ):
            served.run(statement)
            served.assert_right()
        served.assert_right_in_the_lake()


def test_a_bad_week_is_replaced_and_no_materialized_view_fires(make):
    week = "day BETWEEN '2025-02-03' AND '2025-02-09'"
    with serving(tiered(make())) as served:
        served.run(
            "CREATE MATERIALIZED VIEW $O_fed ENGINE = Memory AS SELECT id FROM $T",
            "CREATE TABLE $O AS $T",
            f"INSERT INTO $O SELECT day, id, v + 1, note FROM $T WHERE {week}",
            f"DELETE FROM $T WHERE {week}",
            "ALTER TABLE $T ATTACH PARTITION ALL FROM $O",
        )
        served.assert_right()
        served.assert_right_in_the_lake()
        assert served.ask("SELECT count() FROM $O_fed").text == "0\n"


def test_a_hybrid_name_of_its_own_takes_statements(make):
    with serving(tiered(make(in_place=False))) as served:
        served.run(*MUTATIONS, "ALTER TABLE $T DROP PARTITION 202502")
        served.assert_right()
        latest = "DELETE FROM {0} WHERE id NOT IN (SELECT max(id) FROM {0} GROUP BY day)"
        assert served.ask(latest.format(served.table.local)).status == 200
        served.table.sql(latest.format(served.table.plain))
        served.assert_right()


def test_only_the_files_that_hold_such_rows_are_rewritten(make):
    table = tiered(make())
    with serving(table) as served:
        before = set(table.data_files())
        served.run("DELETE FROM $T WHERE id = {id:UInt64}", param_id="5")
        after = set(table.data_files())
        assert len(before - after) == len(after - before) == 1
        served.run("ALTER TABLE $T DROP PARTITION 202502", "DELETE FROM $T WHERE id = 1400")
        assert set(table.data_files()) < after
        served.assert_right()


def test_whoever_polls_system_mutations_then_sees_all_of_it(make):
    table = tiered(make())
    undone = (
        f"SELECT count() FROM system.mutations WHERE table = '{table.stem}_local' AND NOT is_done"
    )
    with serving(table) as served:
        for _ in range(2):
            statement = "ALTER TABLE $T UPDATE v = v * 2 + 1 WHERE id % 2"
            assert served.ask(statement, mutations_sync="0").status == 200
            table.sql(served.theirs(statement), mutations_sync="2")
        wait_until(lambda: served.ask(undone).text == "0\n", "the mutations")
        served.assert_right()


def test_what_clickhouse_refuses_changes_nothing(make):
    table = tiered(make())
    with serving(table) as served:
        files = table.data_files()
        for statement in (
            "ALTER TABLE $T UPDATE day = day + 1 WHERE 1",
            "ALTER TABLE $T UPDATE nothing = 1 WHERE 1",
            "DELETE FROM $T WHERE nothing",
            "ALTER TABLE $T REPLACE PARTITION 202501 FROM $O",
        ):
            ours, theirs = served.ask(statement), table.nodes[0].request(served.theirs(statement))
            assert ours.text[:9] == theirs.text[:9], ours.text
        for params in ({"readonly": "1"}, {"user": "reader", "password": "reader"}):
            assert served.ask("DELETE FROM $T WHERE 1", **params).status != 200
            assert served.ask("TRUNCATE $T", **params).status != 200
        assert table.data_files() == files
        served.assert_right()


def test_a_mutation_that_goes_round_the_proxy_is_followed_once(make):
    table = tiered(make())
    table.alter("UPDATE v = v + 1 WHERE id % 4 = 0")
    with serving(table) as served:
        served.bypass("DELETE FROM $T WHERE note = '3'")
        served.bypass("INSERT INTO $T VALUES ('2025-01-02', 4, 4, '3')")
        served.until_right()
        served.assert_right_in_the_lake()
