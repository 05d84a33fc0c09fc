"""No export overtakes a mutation, and a mover's own is done only when it is listed so."""

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.mover.mutation import OwnMutation
from hybridproxy.mover.transfer import Batch
from hybridproxy.tables.publish import publisher
from tests.mover.tiering import impatient

slow = pytest.mark.slow
MONTHLY = "MergeTree PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
PATCHABLE = f"{MONTHLY} SETTINGS enable_block_number_column = 1, enable_block_offset_column = 1"
DELETE = "ALTER TABLE {} DELETE WHERE id % 10 = 1"
UPDATE = "UPDATE {} SET note = 'changed' WHERE id % 10 = 1"


def queue(table, statement):
    """On the last shard, which has the odd ids."""
    table.shards[-1].sql(statement.format(table.local), lightweight_deletes_sync="0")
    table.sql(statement.format(table.plain), mutations_sync="1")


def drain(table):
    table.on_shards(f"SYSTEM START MERGES {table.local}")
    left = f"SELECT 1 FROM system.mutations WHERE table = '{table.stem}_local' AND NOT is_done"
    wait_until(lambda: not any(node.sql(left) for node in table.shards), "the mutations")


def after(monkeypatch, owner, name, action):
    """Do something once, just after a step."""
    original = getattr(owner, name)

    async def hooked(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        result = await original(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(owner, name, hooked)


@pytest.mark.parametrize(
    "statement", [DELETE, pytest.param("DELETE FROM {} WHERE id % 10 = 1", marks=slow)]
)
def test_a_move_waits_for_a_mutation_that_another_shard_has_queued(table, statement):
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    queue(table, statement)
    with impatient():
        said = table.move("2025-03-01", fails=True)
    assert f"for mutation mutation_5.txt of {table.local}" in said
    assert not table.stored_files()
    drain(table)
    table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "step", "statement"),
    [
        (Batch, "add", DELETE),
        (publisher, "verify", DELETE),
        (publisher, "verify", UPDATE),
    ],
)
def test_a_change_that_crosses_the_move_is_not_undone(tiering, monkeypatch, owner, step, statement):
    table = tiering(engine=PATCHABLE, cluster="").fill()
    after(monkeypatch, owner, step, lambda: queue(table, statement))
    table.move("2025-02-01")
    table.assert_right()
    assert "freed 1 partitions" in table.trim()
    table.assert_right()


@slow
def test_a_mutation_of_other_rows_does_not_hold_the_move_up(tiering, monkeypatch):
    table = tiering(cluster="").fill()
    recent = "ALTER TABLE {} DELETE WHERE id = 1100"
    after(monkeypatch, publisher, "verify", lambda: queue(table, recent))
    assert table.move("2025-02-01").count("Verifying and publishing") == 1


@slow
def test_a_late_row_is_not_carried_past_its_delete(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    table.trim()
    table.insert("('2025-01-05', 7001, 'late')")
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    queue(table, "ALTER TABLE {} DELETE WHERE id = 7001")
    with impatient():
        assert "for mutation" in table.move("2025-02-01", fails=True)
    drain(table)
    table.move("2025-02-01")
    table.assert_right()


@slow
def test_a_trim_whose_mutation_stands_still_or_is_killed_says_so(tiering, monkeypatch):
    engine = "MergeTree ORDER BY id SETTINGS enable_block_number_column = 0"
    table = tiering(engine=engine, cluster="").fill()
    table.move("2025-02-01")
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    with impatient():
        assert "It stays in ClickHouse's queue" in table.trim(fails=True)
    kill = f"KILL MUTATION WHERE table = '{table.stem}_local'"
    after(monkeypatch, OwnMutation, "_unfinished", lambda: table.sql(kill))
    assert "before it was seen to be done" in table.trim(fails=True)
    table.assert_right()
    drain(table)
    table.trim()
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-02-01\n"
    table.assert_right()
