"""A delete, an erasure, a retention and a move back that are killed: recorded, and taken up."""

import json

import pytest

from hybridproxy.errors import HybridError
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from tests.mover.mortal import Mortal
from tests.support.proxy import run, write_config

PERSON = "id IN (42, 1042) AND note != 'Jane Doe'"


@pytest.fixture
def table(tiering):
    """January is trimmed, February lies on both sides, and the rest is hot."""
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    table.trim()
    table.move("2025-03-01")
    return table


def kill(table, *words, at):
    mortal = Mortal(table, *words, at=at)
    mortal.wait()
    assert mortal.signalled, mortal.output


def alarms(table):
    [status] = json.loads(run("status", "--json", "--config", table.path).stdout)["tables"]
    return status["alarms"]


def leftovers(table):
    return table.sql(f"SHOW TABLES FROM db LIKE '{table.stem}%restoring%'").split()


@pytest.mark.slow
def test_any_mover_finishes_a_delete_and_spares_a_row_that_came_later(table):
    kill(table, "delete", "--where", PERSON, at="preview")
    table.sql(f"DELETE FROM {table.plain} WHERE {PERSON}")
    table.insert("('2025-01-09', 42, 'new')")
    [alarm] = alarms(table)
    assert "--finish" in alarm
    assert "Jane" not in alarm + str(table.iceberg().properties)
    table.move("2025-03-01")
    table.assert_right()
    assert alarms(table) == []
    assert not [path for path in table.stored_files() if "predicate" in path.name]


@pytest.mark.slow
def test_a_delete_that_cannot_be_finished_unasked_keeps_its_own_alarm(table):
    kill(table, "delete", "--where", PERSON, at="DELETE WHERE")
    table.insert("('2025-04-09', 1042, 'missed, or new')")
    table.run("delete", "--where", "id = 7")
    assert "Run the same command again" in table.run("delete", "--finish", fails=True)
    assert "cut short" in table.run("remove", fails=True)
    assert table.sql(f"SELECT count() FROM {table.name} WHERE {PERSON}") == "2\n"
    table.run("delete", "--where", PERSON)
    table.sql(f"DELETE FROM {table.plain} WHERE id = 7 OR {PERSON}")
    table.assert_right()
    assert alarms(table) == []

    kill(table, "delete", "--where", "id IN (SELECT 8)", at="preview")
    table.move("2025-03-01")
    assert "is given up" in table.run("delete", "--give-up")
    table.assert_right()
    assert alarms(table) == []


@pytest.mark.slow
def test_a_killed_erasure_is_finished_and_the_setting_comes_back(table):
    table.sql(f"ALTER TABLE {table.local} MODIFY SETTING old_parts_lifetime = 777")
    definition = table.sql(f"SHOW CREATE {table.local}")
    stray = f"{table.local}__restoring_0"  # as an earlier release left it
    table.sql(f"CREATE TABLE {stray} AS {table.local} COMMENT 'hybridproxy staging'")
    kill(table, "delete", "--where", PERSON, "--erase", at="old_parts_lifetime = 0")
    assert "Out of reach" in table.run("maintain")
    assert table.sql(f"SHOW CREATE {table.local}") == definition
    assert (alarms(table), leftovers(table)) == ([], [])
    assert sorted(table.stored_files()) == sorted(table.data_files())


@pytest.mark.slow
def test_a_killed_retention_goes_on_only_as_the_file_now_says(table):
    keeping = table.path
    table.table_keys = {"keep_total": "30 days"}
    table.path = deleting = write_config(table.config(), table.folder)
    table.trim()
    kill(table, "maintain", at="preview")
    table.path = keeping
    table.run("delete", "--finish")
    table.assert_right()
    table.path = deleting
    kill(table, "maintain", at="preview")
    table.move("2025-03-01")
    table.sql(f"DELETE FROM {table.plain} WHERE day < '2025-03-01'")
    table.assert_right()
    assert alarms(table) == []


@pytest.mark.slow
def test_the_staging_table_of_a_killed_move_back_is_collected(table):
    kill(table, "move", "hot_from", "2025-01-01", at="__restoring_")
    assert leftovers(table)
    table.move("2025-03-01")
    assert leftovers(table) == []
    table.assert_right()


@pytest.mark.slow
def test_a_delete_that_is_killed_at_every_step_in_turn_ends_right(table):
    for step in range(1, 100):
        where = f"id % 100 = {step}"
        mortal = Mortal(table, "delete", "--where", where, at=step)
        mortal.wait()
        table.run("delete", "--where", where)
        table.sql(f"DELETE FROM {table.plain} WHERE {where}")
        if not mortal.signalled:
            break
    table.assert_right()
    assert alarms(table) == []
    assert not [path for path in table.stored_files() if "predicate" in path.name]


def opened(**stored):
    return decode({PROPERTY: json.dumps(stored)}, "lake.events")


def test_ledgers_of_earlier_versions_open():
    move = {"at": 5.0, "watermark": "hot_from", "value": "2025-03-01", "rows": 9}
    first = opened(version=1, last_move=move)
    assert (first.watermarks, first.watermarks_at) == ({"hot_from": "2025-03-01"}, 5)
    second = opened(version=2, last_move=move, deleting=True)
    assert (second.watermarks, [each.by_hand for each in second.deletions]) == ({}, [True])
    assert decode({PROPERTY: encode(second)}, "lake.events").deletions == second.deletions
    with pytest.raises(HybridError, match="Use the hybridproxy that wrote it"):
        opened(version=99)
