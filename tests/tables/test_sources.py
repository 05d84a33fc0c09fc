"""Each kind of source, and what happens when one changes or disappears."""

import shutil
import time
from pathlib import Path

import pytest

from hybridproxy.errors import HybridError
from tests.tables.lab import DAYS, WHOLE

AS_READER = {"user": "reader", "password": "reader"}


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def test_a_distributed_table_tells_what_stores_its_rows(lab):
    for index, node in enumerate(lab.stack.shards):
        node.sql(
            f"CREATE TABLE {lab.database}.local ENGINE = ReplacingMergeTree ORDER BY id "
            f"SAMPLE BY id AS SELECT * FROM ({DAYS}) WHERE id % 2 = {index}"
        )
    lab.sql(f"CREATE TABLE hot AS local ENGINE = Distributed(main, {lab.database}, local)")
    segments = lab.publish(lab.config(f"cluster(main, {lab.database}, local)")).to_table().segments
    for segment in segments:
        facts = segment.direct, segment.distributed, segment.engine, segment.sampling_key
        assert facts == (True, True, "ReplacingMergeTree", "id")
    assert lab.sql("SELECT count(), sum(id) FROM t", **AS_READER) == WHOLE


def test_an_iceberg_function_sees_each_commit_and_serves_readers(lab):
    lab.table("hot")
    lake = lab.lake(lab.days("day < '2025-03-01'"))
    config = lab.config(f"icebergLocal('{folder_of(lake)}')", "2025-03-01")
    lab.publish(config)
    lake.append(lab.days("day = '2025-01-01'"))
    assert lab.sql("SELECT count() FROM t", **AS_READER) == "3660\n"


@pytest.mark.parametrize("spelling", ["setting", "function", "catalog"])
def test_a_cluster_shares_the_reading_of_a_lake(lab, spelling):
    lab.table("hot")
    folder = folder_of(lab.lake(lab.days("day < '2025-07-01'")))
    source = {
        "setting": f"icebergLocal('{folder}')",
        "function": f"icebergLocalCluster('main', '{folder}')",
        "catalog": None,
    }
    config = lab.config(source[spelling])
    if spelling != "function":
        config["tables"][str(lab.name)]["segments"][1]["settings"] = {
            "object_storage_cluster": "main"
        }
    lab.publish(config)
    assert "ReadFromCluster" in lab.sql("EXPLAIN SELECT sum(id) FROM t")
    assert lab.sql("SELECT count(), sum(id) FROM t", **AS_READER) == WHOLE


def test_settings_apply_to_their_segment_alone(lab):
    lab.table("hot")
    lab.table("cold", engine="ReplacingMergeTree")
    lab.sql("SYSTEM STOP MERGES cold")
    lab.sql("INSERT INTO cold SELECT * FROM hot")
    config = lab.config()
    cold = config["tables"][str(lab.name)]["segments"][1]
    cold["settings"] = {"finale": "1"}
    with pytest.raises(HybridError, match=r"segment cold .*finale"):
        lab.publish(config)
    cold["settings"] = {"final": "1"}
    assert not lab.publish(config).segments[1].direct
    assert lab.total() == WHOLE
    with pytest.raises(HybridError, match="needs the setting final"):
        lab.sql("SELECT count() FROM t", readonly="1")
    lab.sql("DROP VIEW t")
    cold["settings"] = {"max_threads": "1"}
    lab.publish(config)
    assert lab.sql("SELECT count(), sum(id) FROM t FINAL", readonly="1") == WHOLE


def test_a_password_in_a_source_is_shown_nowhere(lab):
    lab.overlapping()
    far = lab.stack.shards[1]
    far.sql(f"CREATE TABLE {lab.database}.far ENGINE = MergeTree ORDER BY id AS {DAYS}")
    source = f"remote('127.0.0.1:{far.tcp_port}', {lab.database}.far, 'remote', 'far-secret')"
    served = lab.serve(lab.config(source))
    assert lab.total() == WHOLE
    served.until(lambda: served.status.refreshed_at)
    lab.sql("SYSTEM FLUSH LOGS")
    shown = lab.sql("SELECT * FROM system.tables") + lab.sql("SELECT * FROM system.query_log")
    assert "[HIDDEN]" in shown
    assert "far-secret" not in shown + repr(served.status) + repr(served.table)


@pytest.mark.slow
def test_outside_commits_are_followed_and_snapshots_are_exact(lab):
    lab.table("hot")
    lake = lab.lake(lab.days("day < '2025-07-01'"))
    served = lab.serve(lab.config(None))
    follower = lab.serve(lab.config(None), publish=False)

    def snapshot(of=served):
        return of.registry.snapshot(lab.name, "cold")

    first = served.until(snapshot)
    (file,) = first.files
    assert (file.rows, file.spans) == (1810, {"day": (1735689600_000000, 1751241600_000000)})
    time.sleep(1)
    assert served.until(snapshot) is first
    assert served.registry.snapshot(lab.name, "hot") is None
    with lab.readers():
        for month in range(7, 13):
            lake.append(lab.days(f"toMonth(day) = {month}"))
            time.sleep(0.3)
    lake.delete("id < 10")
    for each in (served, follower):
        served.until(
            lambda each=each: (
                (now := snapshot(each)) and now.metadata_location == lake.metadata_location
            )
        )
    assert lab.sql("SELECT count() FROM t") == "3640\n"


def test_metadata_that_was_never_committed_is_not_read(lab):
    lab.table("hot")
    lake = lab.lake(lab.days("day < '2025-07-01'"))
    committed = lake.metadata_location
    lake.append(lab.days("day = '2025-01-01'"))
    catalog = lab.stack.open_catalog()
    catalog.drop_table(lake.name())
    catalog.register_table(lake.name(), committed)
    lab.publish(lab.config(None))
    assert lab.sql(f"SELECT count() FROM icebergLocal('{folder_of(lake)}')") == "1820\n"
    assert lab.total() == WHOLE


def test_an_iceberg_table_that_is_not_there_yet_is_empty(lab):
    lab.table("hot")
    served = lab.serve(lab.config(None))
    assert (served.table.watermarks, lab.total()) == ({"w": "2025-01-01"}, WHOLE)
    assert f"Export them with: hybridproxy move {lab.name} w 2025-07-01" in served.hold()
    with lab.readers():
        catalog, rows = lab.stack.open_catalog(), lab.days("day < '2025-07-01'")
        catalog.create_namespace(lab.database)
        lake = catalog.create_table(f"{lab.database}.t", rows.schema)
        served.until(lambda: served.registry.snapshot(lab.name, "cold"))
        lake.append(rows)
        served.publishes(w="2025-07-01")


def test_an_iceberg_table_that_is_not_there_is_never_given_rows(lab):
    lab.table("hot")
    with pytest.raises(HybridError, match="does not exist, so it would hide rows that hot holds"):
        lab.publish(lab.config(None, where=("id % 2 = 0", "id % 2 = 1")))
    lab.table("new", "day >= '2025-10-01'")
    config = lab.config(None, where=("day >= {w} AND day < '2025-10-01'", "day < {w}"))
    newest = {"name": "new", "source": "new", "where": "day >= '2025-10-01'"}
    config["tables"][str(lab.name)]["segments"].insert(0, newest)
    assert lab.publish(config).watermarks["w"].value == "2025-01-01"
    assert lab.total() == WHOLE


def test_an_iceberg_table_that_vanishes_fails_the_view(lab):
    lab.table("hot", "day >= '2025-07-01'")
    lake = lab.lake(lab.days("day < '2025-07-01'"))
    served = lab.serve(lab.config(None))
    catalog = lab.stack.open_catalog()
    catalog.drop_table(lake.name())
    assert "held rows, and is gone" in served.until(lambda: served.table.segments[1].missing)
    for query in ("SELECT count() FROM t", "SELECT id FROM t WHERE day = '2025-02-02'"):
        assert f"Segment cold of {lab.name} cannot be read" in lab.fails(query)
    assert served.registry.snapshot(lab.name, "cold") is None
    catalog.register_table(lake.name(), lake.metadata_location)
    served.until(lambda: not served.table.segments[1].missing)
    assert lab.total() == WHOLE


def test_lost_storage_fails_cold_reads_and_holds_edits(lab):
    lab.table("hot", "day >= '2025-06-01'")
    folder = folder_of(lab.lake(lab.days("day < '2025-07-01'")))
    lab.publish(lab.config(None))
    shutil.move(folder, folder.with_name("away"))
    served = lab.serve(lab.config(None, "2025-06-15"))
    assert "Segment cold cannot be read" in served.hold()
    assert served.until(lambda: served.registry.is_fresh(lab.name))
    lab.fails("SELECT sum(id) FROM t")
    shutil.move(folder.with_name("away"), folder)
    served.publishes(w="2025-06-15")
    served.until(lambda: not served.status.error)
    assert lab.total() == WHOLE


@pytest.mark.slow
def test_a_catalog_that_is_down_holds_edits_and_leaves_reads_alone(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-08-01'"))
    served = lab.serve(lab.config(None))
    with lab.readers():
        served.config["catalogs"]["lake"]["uri"] = f"sqlite:///{lab.folder}/no/such/folder.db"
        served.edit(w="2025-08-01")
        assert "Segment cold cannot be read" in served.hold()
        served.until(lambda: served.registry.snapshot(lab.name, "cold") is None)
        served.config["catalogs"]["lake"] = lab.stack.catalog
        served.save()
        served.publishes(w="2025-08-01")


@pytest.mark.parametrize("published", [True, False])
def test_a_source_that_is_gone_at_start_is_named_until_it_is_back(lab, published):
    lab.overlapping()
    if published:
        lab.publish(lab.config())
    lab.sql("RENAME TABLE cold TO away")
    served = lab.serve(lab.config())
    assert served.table.segments[1].missing == f"{lab.database}.cold does not exist"
    assert f"{lab.database}.cold" in lab.fails("SELECT count() FROM t")
    lab.sql("RENAME TABLE away TO cold")
    served.until(lambda: not served.table.segments[1].missing)
    assert lab.total() == WHOLE


def test_a_source_that_is_gone_may_be_replaced(lab):
    lab.overlapping()
    lab.publish(lab.config())
    lab.sql("RENAME TABLE cold TO renamed")
    lab.serve(lab.config("renamed"))
    assert lab.total() == WHOLE
