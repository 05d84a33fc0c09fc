"""Rows that keep arriving below the watermark stop neither a move nor a trim."""

import shutil

import pytest

from hybridproxy.embedded.node import wait_until
from hybridproxy.errors import HybridError
from hybridproxy.mover.move import back
from hybridproxy.mover.trim.session import TrimSession
from tests.mover.tiering import DAYS, STEADY
from tests.support.background import repeating
from tests.support.proxy import proxy

pytestmark = pytest.mark.slow

KEYS = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"


def trickle(table, fresh_keys=True):
    """Its rows fall into every month, on each shard."""

    def write(number):
        row = number * 310 % 1200
        key = 10_000 + number if fresh_keys else row
        day = f"toDate('2025-01-01') + {row // 10}"
        table.insert(f"({day}, {key}, 'late {number}')", shard=row % 2 % len(table.shards))

    return repeating(write, 0.1)


def first_rows_left(table):
    old = "day < '2025-03-15' AND note NOT LIKE 'late%'"
    return int(table.sql(f"SELECT count() FROM {table.hot} WHERE {old}"))


@pytest.mark.parametrize(
    ("engine", "cluster"),
    [
        (f"MergeTree {KEYS}", "main"),
        ("MergeTree ORDER BY id", ""),
        (f"ReplacingMergeTree {KEYS}", ""),
    ],
    ids=["shards", "one_partition", "replacing"],
)
def test_a_move_and_a_trim_finish_under_a_trickle(tiering, engine, cluster):
    table = tiering(engine=engine, cluster=cluster).fill()
    with trickle(table, fresh_keys=engine.startswith("MergeTree")):
        table.move("2025-03-15")
        table.trim()
    assert first_rows_left(table) == 0
    table.assert_right()
    table.move("2025-03-15")
    table.trim()
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-03-15\n"
    table.assert_right()


def test_without_offsets_the_watermark_still_advances(tiering):
    engine = f"MergeTree {KEYS} SETTINGS enable_block_number_column = 0"
    table = tiering(cluster="", engine=engine).fill()
    with trickle(table):
        assert "moved from 2025-01-01 to 2025-03-15" in table.move("2025-03-15")
    table.assert_right()
    table.move("2025-03-15")
    table.trim()
    assert first_rows_left(table) == 0
    table.assert_right()


def test_a_late_twin_that_merged_into_an_exported_part_outlasts_the_trim(tiering):
    table = tiering(cluster="").fill()
    assert "would set enable_block_number_column = 1" in table.move("2025-03-01", "--dry-run")
    table.move("2025-03-01")
    table.insert("('2025-01-01', 3, '3')")
    table.sql(f"OPTIMIZE TABLE {table.local} FINAL")
    table.assert_right()
    assert "1 late rows stay" in table.trim()
    assert table.sql(f"SELECT id FROM {table.hot} WHERE day < '2025-03-01'") == "3\n"
    table.assert_right()


def test_rows_that_got_new_numbers_are_not_taken_for_late_ones(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-03-01")
    table.sql(f"ALTER TABLE {table.local} DETACH PARTITION 202502")
    table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION 202502")
    table.insert("('2025-02-02', 5000, 'late')")
    table.assert_right()
    assert "1 late rows carried" in table.move("2025-03-01")
    table.trim()
    table.assert_right()


def test_without_offsets_a_late_addend_is_not_hidden_by_a_trim(tiering, monkeypatch):
    engine = f"SummingMergeTree {KEYS} SETTINGS enable_block_number_column = 0"
    table = tiering(cluster="", engine=engine).fill()
    table.move("2025-03-01")
    announce, replies = TrimSession.announce, []

    async def then_insert(self):
        await announce(self)
        if not replies:
            table.insert("('2025-02-02', 5000, 'late')")
            for month in (1, 2):
                count = f"SELECT count() FROM {table.view} WHERE toMonth(day) = {month}"
                replies.append(table.nodes[0].request(count).text)

    monkeypatch.setattr(TrimSession, "announce", then_insert)
    table.trim()
    assert replies[0] == "310\n"
    assert "in conflict" in replies[1]
    table.assert_right()


def test_late_rows_that_equal_trimmed_ones_are_just_rows(tiering):
    table = tiering(cluster="", in_place=True).fill()
    table.move("2025-03-01")
    table.trim()
    table.fill(f"{DAYS} WHERE number < 310")
    table.assert_right()
    assert "310 late rows carried" in table.move("2025-03-01")
    table.assert_right()


@pytest.mark.parametrize("engine", ["MergeTree", "SummingMergeTree"])
def test_twins_that_were_carried_over_are_no_restore_after_an_attachment(tiering, engine):
    keys = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
    table = tiering(cluster="", in_place=True, engine=f"{engine} {keys}").fill()
    table.move("2025-03-01")
    table.trim()
    table.fill(f"{DAYS} WHERE number < 5")
    table.move("2025-03-01")
    table.sql(f"CREATE TABLE {table.local}_backup AS {table.local}")
    table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION 202504 FROM {table.local}_backup")
    table.alter("DELETE WHERE id = 9000")
    table.insert("('2025-01-01', 9001, 'late')")
    table.flush_log()
    table.publish()
    table.assert_right()
    table.fill(f"{DAYS} WHERE number = 7")  # after the attachment, this twin may be a restored row
    assert "hybridproxy resolve" in table.nodes[0].request(f"SELECT sum(id) FROM {table.view}").text


@pytest.mark.parametrize("in_place", [False, True])
def test_the_log_tells_of_a_restore_of_one_row(tiering, in_place):
    table = tiering(cluster="", in_place=in_place).fill()
    table.sql(f"CREATE TABLE {table.local}_backup AS {table.local}")
    table.sql(f"INSERT INTO {table.local}_backup SELECT * FROM {table.local} WHERE id = 400")
    table.move("2025-03-01")
    table.trim()
    with proxy({**table.config(), **STEADY}, table.folder) as hybrid:
        table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION ALL FROM {table.local}_backup")
        table.flush_log()
        assert "hybridproxy resolve" in hybrid.request(f"SELECT sum(id) FROM {table.name}").text
    assert "equal rows that were trimmed" in table.move("2025-03-01", fails=True)
    table.run("resolve", "--keep", "both")
    table.assert_right()


def trim_the_first_shard(table, monkeypatch):
    """Of its rows before January 15. The trim then fails."""
    alter = TrimSession.alter

    async def on_the_first_shard(self, server, commands):
        if server.shard == 2:
            raise HybridError("The shard is down.")
        await alter(self, server, commands)

    table.move("2025-01-15")
    with monkeypatch.context() as patch:
        patch.setattr(TrimSession, "alter", on_the_first_shard)
        table.trim(fails=True)
    wait_until(lambda: table.sql(f"SELECT min(id) FROM {table.local}") == "140\n", "the mutation")
    table.assert_right()


def test_a_replacing_trim_that_reached_one_shard_is_finished_under_late_rows(tiering, monkeypatch):
    table = tiering(engine=f"ReplacingMergeTree {KEYS}").fill()
    trim_the_first_shard(table, monkeypatch)
    table.insert("('2025-01-01', 2, 'late')", shard=0)
    table.insert("('2025-01-01', 3, 'late')", shard=1)
    table.assert_right()
    assert "2 late rows carried" in table.move("2025-01-15")
    table.assert_right()
    table.trim()
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-01-15\n"
    table.assert_right()


def test_a_restore_after_a_trim_that_reached_one_shard_doubles_nothing(table, monkeypatch):
    table.sql(f"CREATE TABLE {table.local}_backup CLONE AS {table.local}")
    trim_the_first_shard(table, monkeypatch)
    table.sql(f"ALTER TABLE {table.local} REPLACE PARTITION 202501 FROM {table.local}_backup")
    table.flush_log()
    table.publish()
    assert "hybridproxy resolve" in table.nodes[0].request(f"SELECT sum(id) FROM {table.view}").text


def test_block_numbers_tell_of_a_disk_that_has_gone_back(tiering, tmp_path):
    table = tiering(cluster="").fill()
    table.move("2025-03-01")
    path = table.sql(f"SELECT data_paths[1] FROM system.tables WHERE name = '{table.stem}_local'")
    folder = table.folder / path.strip()
    shutil.copytree(folder, tmp_path / "snapshot")
    table.trim()
    table.sql(f"DETACH TABLE {table.local} SYNC")
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "snapshot", folder)
    table.sql(f"ATTACH TABLE {table.local}")
    assert "hybridproxy resolve" in table.nodes[0].request(f"SELECT sum(id) FROM {table.view}").text
    assert "equal rows that were trimmed" in table.move("2025-03-01", fails=True)
    table.run("resolve", "--keep", "both")
    table.assert_right()


def test_a_twin_that_arrives_during_a_move_back_is_not_taken_for_a_copy(tiering, monkeypatch):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    table.trim()
    lacking = back._lacking

    async def after_a_twin(*arguments):
        table.insert("('2025-01-01', 0, '0')")
        return await lacking(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(back, "_lacking", after_a_twin)
        assert "has changed during the move back" in table.move("2025-01-01", fails=True)
    table.move("2025-01-01")
    table.assert_right()
