"""Kills, pauses, rivals and outages, under readers and a writer."""

import itertools
import signal
from datetime import date, timedelta

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.tables.publish.publisher import Publisher
from tests.mover.mortal import Mortal
from tests.mover.tiering import DAYS
from tests.support.proxy import proxy

ALL = ["202501", "202502", "202503", "202504"]
BY_DAY = "MergeTree PARTITION BY day ORDER BY id"


def day(number):
    return str(date(2025, 1, 1) + timedelta(number))


def assert_tidy(table):
    table.assert_right()
    assert not list(
        table.folder.glob(f"warehouse/*/{table.stem}/metadata/00000-*-0000-4000-8000-*")
    )
    assert sorted(table.stored_files()) == sorted(table.data_files())


def break_the_lock(table):
    table.sql("KILL QUERY WHERE query_id LIKE 'hybridproxy-%' SYNC")


def paused(table, *words, at):
    mover = Mortal(table, *words, at=at, sign=signal.SIGSTOP)
    wait_until(lambda: mover.signalled or not mover.process.is_alive(), "the step")
    assert mover.signalled, mover.output
    return mover


# Killing after every step takes a quarter of an hour, so CI kills after every fifth.
STRIDES = [5, pytest.param(1, marks=pytest.mark.heavy)]


@pytest.mark.slow
@pytest.mark.parametrize("stride", STRIDES)
def test_a_move_killed_after_each_step_is_finished_by_the_next(tiering, stride):
    table = tiering().fill()
    with proxy(table.config(), table.folder) as hybrid, table.busy(hybrid):
        for step in itertools.count(1, stride):
            table.insert(f"('{day(0)}', 1, 'late')")
            mover = Mortal(table, "move", "hot_from", day(step), at=step)
            if mover.wait() == 0:
                break
            assert mover.signalled, mover.output
            table.move(day(step))
    assert step > 15
    assert_tidy(table)


@pytest.mark.slow
@pytest.mark.parametrize("stride", STRIDES)
def test_a_trim_killed_after_each_step_loses_no_row_that_equals_a_trimmed_one(tiering, stride):
    table = tiering(engine=BY_DAY).fill(DAYS.replace("1200", str(600 // stride)))
    with proxy(table.config(), table.folder) as hybrid, table.busy(hybrid):
        for days, step in enumerate(itertools.count(1, stride), 1):
            twin = f"('{day(days - 1)}', 1, 'late')"
            for shard in (0, 1):
                table.insert(twin, shard)
            table.move(day(days))
            trimmer = Mortal(table, "trim", at=step)
            if trimmer.wait() == 0:
                break
            assert trimmer.signalled, trimmer.output
            table.insert(twin)
            assert "1 late rows" in table.move(day(days))
            table.trim()
    assert step > 8
    assert_tidy(table)
    assert [partitions[0] for partitions in table.hot_partitions()] == [
        day(days).replace("-", "")
    ] * 2


@pytest.mark.slow
def test_parts_merged_away_before_the_commit(table):
    """Altinity/ClickHouse#2170"""
    table.fill()
    table.move("2025-01-01")
    with table.busy():
        assert Mortal(table, "move", "hot_from", "2025-04-01", at="preview").wait() < 0
        assert table.stored_files()
        table.on_shards(f"OPTIMIZE TABLE {table.local} FINAL")
        table.move("2025-04-01")
    assert table.iceberg().scan().count() == 1800
    assert_tidy(table)


@pytest.mark.slow
def test_two_movers_at_once(table):
    table.move("2025-01-01")
    with table.busy():
        for words in [("move", "hot_from", "2025-04-01"), ("trim",)]:
            rivals = [Mortal(table, *words) for _ in range(2)]
            assert [rival.wait() for rival in rivals] == [0, 0], [r.output for r in rivals]
    assert_tidy(table)
    assert table.hot_partitions()[1] == ALL[3:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", ["_fenced", *(pytest.param(s, marks=pytest.mark.heavy) for s in ("_close", "preview"))]
)
def test_a_paused_mover_that_lost_its_turn_commits_nothing(table, step):
    table.move("2025-02-01")
    table.insert("('2025-01-05', 1, 'late')")
    with table.busy():
        sleeper = paused(table, "move", "hot_from", "2025-02-01", at=step)
        break_the_lock(table)
        table.move("2025-03-01")
        table.trim()
        committed = table.iceberg().metadata_location
        assert sleeper.resume() == 1, sleeper.output
    assert table.iceberg().metadata_location == committed
    assert_tidy(table)


@pytest.mark.slow
def test_a_paused_trim_that_lost_its_turn_detaches_nothing(table):
    table.move("2025-03-01")
    with table.busy():
        sleeper = paused(table, "trim", at="DETACH")
        break_the_lock(table)
        table.move("2025-01-01")
        assert sleeper.resume() == 1
    assert "was changed meanwhile" in sleeper.output or "held up for too long" in sleeper.output
    assert [partitions[:4] for partitions in table.hot_partitions()] == [ALL] * 2
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "step"), [(("move", "hot_from", "2025-04-01"), "_close"), (("trim",), "DETACH")]
)
def test_a_shard_that_stops_midway(table, words, step):
    table.move("2025-03-01")
    with table.busy(errors_allowed=True):
        mover = paused(table, *words, at=step)
        table.nodes[1].stop()
        try:
            assert mover.resume() == 1
        finally:
            table.nodes[1].start()
        assert "Traceback" not in mover.output
        table.insert("('2025-01-05', 41, 'late')")
        table.move("2025-04-01")
        table.trim()
    assert_tidy(table)
    assert table.hot_partitions()[1] == ALL[3:]


@pytest.mark.slow
def test_a_row_that_arrives_between_verifying_and_publishing_is_carried_over(table, monkeypatch):
    publish = Publisher.set_watermark

    async def insert_first(*arguments, **options):
        table.insert("('2025-01-05', 41, '41')")
        return await publish(*arguments, **options)

    monkeypatch.setattr(Publisher, "set_watermark", insert_first)
    assert "1 late rows carried over" in table.move("2025-03-01")
    table.assert_right()
    monkeypatch.undo()
    table.run("trim")
    table.assert_right()
    assert_tidy(table)
