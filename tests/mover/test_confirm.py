"""A mutation that crosses a move is found, also if the move dies just after it has published."""

import time

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.mover.move import run
from hybridproxy.tables.publish import publisher
from hybridproxy.tables.publish.publisher import Publisher
from tests.mover.test_mutations import after

CROSSING = "DELETE WHERE id % 10 = 1"


class DeathError(Exception):
    pass


def die_after_publishing(table, monkeypatch, before_the_switch):
    switch = Publisher._publish

    async def publish(self, build, old, new, *rest, **options):
        if old and old.layout() != new.layout():
            before_the_switch()
            await switch(self, build, old, new, *rest, **options)
            raise DeathError
        return await switch(self, build, old, new, *rest, **options)

    with monkeypatch.context() as patch, pytest.raises(DeathError):
        patch.setattr(Publisher, "_publish", publish)
        table.move("2025-02-01")


@pytest.mark.slow
def test_a_dead_move_is_undone_if_a_mutation_had_crossed_it(tiering, monkeypatch):
    table = tiering(cluster="").fill()

    def mutate():
        table.alter(CROSSING)
        # One that comes within a second of the switch would be a conflict instead.
        sent = time.time()
        wait_until(lambda: time.time() > sent + 2, "the clock")

    die_after_publishing(table, monkeypatch, mutate)
    said = table.trim()
    assert "hot_from is back at 2025-01-01" in said
    assert "freed nothing" in said
    table.assert_right()
    table.move("2025-02-01")
    assert "freed 1 partitions" in table.trim()
    table.assert_right()


@pytest.mark.slow
def test_a_mutation_during_the_verification_is_found_before_the_switch(tiering, monkeypatch):
    table = tiering(cluster="").fill()
    after(monkeypatch, publisher, "verify", lambda: table.alter(CROSSING))
    monkeypatch.delattr(run, "undo")
    assert table.move("2025-02-01").count("Verifying and publishing") == 2
    table.assert_right()


@pytest.mark.slow
def test_a_dead_move_stands_otherwise(tiering, monkeypatch):
    table = tiering(cluster="").fill()
    table.alter(CROSSING)
    die_after_publishing(table, monkeypatch, lambda: None)
    assert "freed 1 partitions" in table.trim()
    table.assert_right()
