"""A dry run prints the steps that a real run takes, and changes nothing."""

import pytest

from tests.mover.mortal import Mortal


def state(table):
    tables = f"SELECT create_table_query FROM system.tables WHERE name LIKE '{table.stem}%'"
    return table.sql(f"{tables} ORDER BY name"), table.rows(table.hot), sorted(table.stored_files())


def planned(table, *words):
    before = state(table), table.iceberg().metadata_location
    said = table.run(*words, "--dry-run").splitlines()
    assert (state(table), table.iceberg().metadata_location) == before
    return [line.removeprefix("Plan: ") for line in said if line.startswith("Plan: ")]


@pytest.mark.slow
def test_each_command_takes_the_steps_that_its_dry_run_printed(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-01-15")
    for words, one_step in [
        (("move", "hot_from", "2025-03-01"), "Handing over 450 rows of 2 partitions"),
        (("maintain",), "Compacting"),
        (("trim",), "Trimming"),
        (("delete", "--where", "id % 400 = 7"), "Deleting from 2 files"),
        (("move", "hot_from", "2025-01-01"), "Bringing 2 partitions back"),
        (("remove",), "Dropping"),
    ]:
        steps = planned(table, *words)
        assert any(step.startswith(one_step) for step in steps), steps
        said = iter(table.run(*words).splitlines())
        assert all(step in said for step in steps), steps  # and in that order


@pytest.mark.slow
def test_a_dry_run_names_unfinished_work_and_leaves_it(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    Mortal(table, "delete", "--where", "id = 7", at="preview").wait()
    assert any("Taking it up" in step for step in planned(table, "maintain"))
