"""Cold rows are changed in a scratch table, by the very statement that the hot table gets."""

import asyncio
import dataclasses

import pytest

from hybridproxy.config.load import load
from hybridproxy.embedded.node import wait_until
from hybridproxy.errors import HybridError
from hybridproxy.model import Column, TableName
from hybridproxy.mover.hot_table import describe
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.rewrite import alter
from hybridproxy.mover.rewrite.alter import alter_cold_rows
from hybridproxy.mover.rewrite.like_hot import Purpose, scratch_definition, staging_definition
from hybridproxy.mover.rewrite.scratch import Session, scratch_table
from hybridproxy.mover.run import mover_run
from hybridproxy.mover.transfer import Batch
from hybridproxy.statements.marks import ACCOUNTED
from hybridproxy.statements.work import Alteration
from hybridproxy.tables.deployment import Deployment
from tests.mover.mortal import Mortal


def alter_the_lake(table, alteration):
    async def work():
        config = load(table.path)
        async with (
            Deployment(config) as deployment,
            mover_run(deployment, config.find_table(table.name), Progress()) as run,
        ):
            await recover(run)
            [pair] = run.pairs
            await alter_cold_rows(run, pair, alteration)
            await run.finish()

    asyncio.run(work())


def scratch_folders(table):
    return set(table.folder.glob("data/data/_temporary_and_external_tables/*"))


@pytest.mark.slow
def test_an_update_that_is_cut_short_reaches_each_cold_row_once(tiering, monkeypatch):
    columns = "day Date, id UInt64, note String, size UInt64 MATERIALIZED length(note)"
    table = tiering(columns=columns, cluster="").fill()
    table.move("2025-03-01")
    table.trim()
    table.move("2025-04-01")  # so March lies on both sides
    feed = f"db.{table.stem}_feed"
    table.sql(f"CREATE MATERIALIZED VIEW {feed} ENGINE = Memory AS SELECT id FROM {table.hot}")
    command = "UPDATE note = note || '!' WHERE id % 7 = 0"
    table.alter(f"{command} AND {ACCOUNTED}")
    update = Alteration(command, "id % 7 = 0", id="first")
    through_scratch, files = Batch.through_scratch, []

    def fail_at_the_second_file(batch, paths, purpose, **further):
        files.extend(paths)
        if len(files) == 2:
            raise HybridError("cut short")
        return through_scratch(batch, paths, purpose, **further)

    monkeypatch.setattr(alter, "_FILES_AT_ONCE", 1)
    monkeypatch.setattr(Batch, "through_scratch", fail_at_the_second_file)
    with pytest.raises(HybridError, match="cut short"):
        alter_the_lake(table, update)
    alter_the_lake(table, update)
    table.assert_right("*, size")
    assert "freed 1 partitions" in table.trim()
    table.assert_right("*, size")
    assert table.sql(f"SELECT count() FROM {feed}") == "0\n"


@pytest.mark.slow
def test_commands_on_partitions_mean_what_they_mean_on_the_hot_table(tiering):
    engine = "MergeTree PARTITION BY (toYYYYMM(day), id % 2) ORDER BY id"
    columns = "day Date, id UInt64, note String DEFAULT toString(day)"
    table = tiering(columns=columns, engine=engine, cluster="").fill()
    table.move("2025-03-01")
    table.trim()
    for command, where, removes in [
        ("CLEAR COLUMN note IN PARTITION (202501, 0)", "toYYYYMM(day) = 202501", False),
        ("DROP PARTITION (202502, 1)", "toYYYYMM(day) = 202502 AND id % 2 = 1", True),
    ]:
        before = set(table.data_files())
        alter_the_lake(table, Alteration(command, where, removes))
        table.sql(f"ALTER TABLE {table.plain} {command}", mutations_sync="1")
        table.assert_right()
        assert len(before - set(table.data_files())) == 1


@pytest.mark.slow
def test_a_file_whose_rows_all_go_is_not_loaded(tiering, monkeypatch):
    table = tiering(cluster="").fill()
    table.move("2025-03-01")
    table.trim()
    monkeypatch.delattr(Batch, "through_scratch")
    table.run("delete", "--where", "day < '2025-02-01'")
    table.sql(f"DELETE FROM {table.plain} WHERE day < '2025-02-01'")
    table.assert_right()


@pytest.mark.slow
def test_the_next_command_drops_the_scratch_table_of_one_that_was_killed(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    others = scratch_folders(table)
    Mortal(table, "delete", "--where", "id = 7", at="scratch").wait()
    [left] = scratch_folders(table) - others
    assert "_hp_scratch" not in table.sql("SELECT name FROM system.tables")
    assert "Dropping any scratch table" in table.run("delete", "--finish")
    wait_until(lambda: not left.exists(), "the scratch table to go", 30)  # sooner than by itself
    table.sql(f"DELETE FROM {table.plain} WHERE id = 7")
    table.assert_right()


@pytest.mark.slow
def test_rows_are_deleted_after_a_nested_column_has_gained_an_array(tiering):
    table = tiering(columns="day Date, id UInt64, n Nested(a UInt8)", cluster="")
    table.fill("SELECT toDate('2025-01-01') + number, number, [1, 2] FROM numbers(60)")
    table.move("2025-02-01")
    table.trim()
    table.alter("ADD COLUMN n.b Array(String)")
    table.publish()
    table.assert_right("day, id, n.a, n.b")
    table.run("delete", "--where", "id = 7")
    table.sql(f"DELETE FROM {table.plain} WHERE id = 7")
    table.assert_right("day, id, n.a, n.b")


@pytest.mark.parametrize("purpose", Purpose)
def test_a_scratch_table_keeps_rows_that_the_hot_table_would_not(settled, purpose):
    name = TableName("db", f"strict_{purpose.name}")
    settled.sql(
        f"CREATE TABLE {name} (day Date, id LowCardinality(UInt8), seed UInt8 EPHEMERAL 3, "
        "v UInt8 DEFAULT seed CODEC(ZSTD) TTL day + INTERVAL 1 DAY, CONSTRAINT few CHECK v < 5) "
        "ENGINE = SummingMergeTree ORDER BY (day, id) TTL day + INTERVAL 2 DAY",
        allow_suspicious_low_cardinality_types="1",
    )
    columns = [Column("day", "Date"), Column("id", "LowCardinality(UInt8)"), Column("v", "UInt8")]

    async def stored():
        async with Deployment(load(settled.path)) as deployment:
            source = await describe(deployment.clickhouse, name, columns, "1")
            session = Session(deployment.clickhouse, name.name)
            definition = scratch_definition(source, columns, {}, purpose)
            async with scratch_table(session, definition) as scratch:
                await scratch.load("day, id, v", "SELECT '2001-01-01', 1, 9 FROM numbers(2)")
                await scratch.merge()
                return await session.rows(f"SELECT v {scratch.rows}")

    assert asyncio.run(stored()) == ([[18]] if purpose is Purpose.MERGE else [[9], [9]])


def test_no_table_of_ours_joins_the_replicas_of_the_hot_one(settled):
    async def described():
        async with Deployment(load(settled.path)) as deployment:
            name = TableName(*settled.local.split("."))
            columns = [Column("day", "Date"), Column("id", "UInt64"), Column("note", "String")]
            return await describe(deployment.clickhouse, name, columns, "1")

    source = asyncio.run(described())
    full = "ReplicatedMergeTree('/tables/a ORDER BY b', 'one') ORDER BY id SETTINGS x = 1"
    engine = source.engine._replace(engine="ReplicatedMergeTree", engine_full=full)
    source = dataclasses.replace(source, engine=engine)
    staging = staging_definition(source, ["'/own'", "'two'"])
    assert staging.endswith("= ReplicatedMergeTree('/own', 'two') ORDER BY id SETTINGS x = 1")
    for purpose in Purpose:
        assert "/tables/" not in scratch_definition(source, source.columns, {}, purpose)
