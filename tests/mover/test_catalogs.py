"""What catalogs and other engines get from us, and what happens when a catalog stands still."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from hybridproxy.iceberg import catalog
from hybridproxy.model import TableName
from hybridproxy.mover.schedule import scheduler
from tests.mover.tiering import DAYS


def test_a_catalog_that_never_answers_is_given_up_each_time(monkeypatch):
    monkeypatch.setattr(catalog, "CALL_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        config = SimpleNamespace(catalogs={"silent": {"type": "rest", "uri": uri}})
        for _ in range(2):  # the first must not leave the second waiting behind it
            with pytest.raises(TimeoutError, match="no answer"):
                catalog.open_catalog(config, "silent")


def test_a_turn_that_is_stuck_delays_no_other_table(monkeypatch):
    monkeypatch.setattr(scheduler, "_ALONE_SECONDS", 0.01)
    stuck, other, started = TableName("db", "stuck"), TableName("db", "other"), []
    table = SimpleNamespace(
        keep_hot="1 day", export_after=None, keep_total=None, keep_snapshots=None, has_upkeep=True
    )
    tables = {stuck: table, other: table}
    config = SimpleNamespace(hybrid_tables=tables, move_interval=0, may_move_at=lambda *_: True)

    class Scheduler(scheduler.Scheduler):
        async def _work_of(self, name):
            return object()

        async def _follow_job(self, name):
            started.append(name)
            if name == stuck:
                await asyncio.Event().wait()
            if started.count(other) == 2:
                self.task.cancel()
            return {"done": True}

    async def run():
        turns = Scheduler(SimpleNamespace(config=config, tables=tables, vacant=()), lambda: False)
        turns.task = asyncio.create_task(turns.run())
        await asyncio.wait([turns.task], timeout=60)

    asyncio.run(run())
    assert started == [stuck, other, other]


@pytest.mark.slow
def test_a_compaction_is_a_replace_unless_it_changes_what_other_engines_read(tiering):
    table = tiering(cluster="").fill()

    def after(*words):
        table.run(*words)
        table.assert_right()
        snapshots = table.iceberg().snapshots()
        changes = [each.summary for each in snapshots if each.summary["added-data-files"]]
        return changes[-1].operation.value

    table.move("2025-01-05")
    table.move("2025-01-10")
    assert after("maintain") == "replace"
    table.sql(f"ALTER TABLE {table.plain} DELETE WHERE id = 3", mutations_sync="1")
    assert after("delete", "--where", "id = 3") == "overwrite"


@pytest.mark.slow
def test_a_trim_of_many_partitions_takes_no_more_steps_than_one_of_few(tiering):
    def statements_and_commits(days):
        table = tiering(cluster="", engine="MergeTree PARTITION BY day ORDER BY id")
        table.fill(DAYS.replace("1200", str(10 * days)))
        table.move("2026-01-01")
        asked = "SELECT value FROM system.events WHERE event = 'InitialQuery'"
        statements, commits = int(table.sql(asked)), len(table.iceberg().metadata.metadata_log)
        table.trim()
        statements = int(table.sql(asked)) - statements
        assert table.hot_partitions() == [[]]
        return statements, len(table.iceberg().metadata.metadata_log) - commits

    few, many = statements_and_commits(3), statements_and_commits(99)
    assert many[1] == few[1]
    assert many[0] < 1.5 * few[0]
