"""A replica joins, freezes or lags in the midst of a command, Keeper goes, and inserts repeat."""

import contextlib
import signal

import pytest

from hybridproxy.clickhouse import watchdog
from hybridproxy.embedded.node import wait_until
from hybridproxy.mover.trim import by_offset
from hybridproxy.mover.trim.session import TrimSession
from tests.cluster.replicated import just_before
from tests.mover.tiering import impatient

pytestmark = pytest.mark.heavy
SHARDS = 1
FEBRUARY = "2025-02-01"
LATE = "VALUES ('2025-01-05', 9001, 'late')"


@pytest.mark.parametrize(
    ("owner", "step"), [(TrimSession, "announce"), (by_offset, "send_deletes")]
)
def test_a_replica_that_joins_without_block_numbers_loses_no_late_row(replicated, owner, step):
    table = replicated().fill()
    table.move(FEBRUARY)
    joiner = f"{table.local}_joiner"
    numbers = f"SELECT uniqExact(_block_number), uniqExact(_part) FROM {table.local}"

    def join_and_merge():
        table.replicate(1, joiner, "joiner")
        table.add(LATE)
        table.sync()
        table.nodes[1].sql(f"SYSTEM SYNC REPLICA {joiner}")
        with table.without("MERGES", on=0), table.without("MERGES", on=1):
            table.nodes[1].sql(f"OPTIMIZE TABLE {joiner} PARTITION 202501", alter_sync="1")
        renumbered = f"{numbers} WHERE day < '{FEBRUARY}'"
        wait_until(lambda: table.on_each(renumbered) == ["1\t1"] * 2, "the joiner's part")

    with just_before(owner, step, join_and_merge):
        assert "Replica joiner" in table.trim(fails=True)
    assert table.on_each(f"SELECT count() FROM {table.local} WHERE note = 'late'") == ["1"] * 2
    table.nodes[1].sql(f"DROP TABLE {joiner} SYNC")
    assert "the lake lacks some of the rows" in table.move(FEBRUARY, fails=True)
    table.run("resolve", "--keep", "both")
    table.trim()
    table.assert_freed_everywhere(FEBRUARY)
    table.assert_right_everywhere()


def test_a_replica_that_freezes_ends_the_command_and_frees_its_locks(replicated):
    table = replicated().fill()
    table.move(FEBRUARY)
    frozen = table.nodes[1]
    with contextlib.ExitStack() as meanwhile:

        def freeze():
            patch = meanwhile.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(watchdog, "SILENCE_SECONDS", 0.2)
            patch.setattr(watchdog, "PROBE_SECONDS", 2)
            frozen.process.send_signal(signal.SIGSTOP)
            meanwhile.callback(frozen.process.send_signal, signal.SIGCONT)

        with just_before(by_offset, "send_deletes", freeze):
            assert f"{frozen.url} does not answer" in table.trim(fails=True)
    frozen.wait_until_writable()
    table.trim()
    table.assert_freed_everywhere(FEBRUARY)
    table.assert_right_everywhere()


def test_a_trim_that_loses_keeper_is_finished_by_the_next(replicated):
    table = replicated().fill()
    table.move(FEBRUARY)
    table.add(LATE)
    table.sync()
    with contextlib.ExitStack() as meanwhile:

        def lose_keeper():
            meanwhile.enter_context(table.nodes[0].keeper.down())

        with just_before(by_offset, "_conclude", lose_keeper):
            assert "without a session in Keeper" in table.trim(fails=True)
        for words in (["move", "hot_from", "2025-03-01"], ["delete", "--where", "id = 1"]):
            assert "without a session in Keeper" in table.run(*words, fails=True)
        table.assert_right()
    for node in table.nodes:
        node.wait_until_writable()
    table.move(FEBRUARY)
    table.trim()
    table.assert_freed_everywhere(FEBRUARY)
    table.assert_right_everywhere()


def test_a_row_that_awaits_its_quorum_is_moved_only_when_it_has_it(replicated):
    table = replicated().fill()
    table.move(FEBRUARY)
    quorum = {"insert_quorum": "2", "insert_quorum_parallel": "0", "async_insert": "0"}
    insert = f"INSERT INTO {table.name} {LATE}"
    with table.without("FETCHES", on=1), impatient():
        unsure = table.nodes[0].request(insert, {**quorum, "insert_quorum_timeout": "50"})
        assert "UNKNOWN_STATUS_OF_INSERT" in unsure.text
        assert f":{table.nodes[1].tcp_port} to catch up" in table.move(FEBRUARY, fails=True)
    table.sql(f"INSERT INTO {table.plain} {LATE}", async_insert="0")
    table.move(FEBRUARY)
    table.sql(insert, **quorum)  # the client tries again, and ClickHouse drops that
    table.assert_right_everywhere()
    table.trim()
    table.assert_freed_everywhere(FEBRUARY)
    table.assert_right_everywhere()


def test_the_way_back_names_the_replica_that_it_waits_for(replicated):
    table = replicated().fill()
    table.move(FEBRUARY)
    table.trim()
    with table.without("FETCHES", on=1), impatient():
        table.add("VALUES ('2025-04-01', 7777, 'new')")
        said = table.move("2025-01-01", fails=True)
    assert f":{table.nodes[1].tcp_port} to catch up" in said
    table.assert_right_everywhere()
    table.move("2025-01-01")
    assert table.on_each(f"SELECT count() FROM {table.local}") == ["1201"] * 2


@pytest.mark.slow
def test_an_erasure_reaches_the_disk_of_every_replica(replicated):
    table = replicated().fill()
    table.move(FEBRUARY)
    table.trim()
    said = table.run("delete", "--where", "id % 7 = 0", "--erase")
    replaced = f"FROM system.parts WHERE database = '{table.stem}' AND NOT active AND rows"
    assert table.on_each(f"SELECT count() {replaced}") == ["0"] * 2, said
