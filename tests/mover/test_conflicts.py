"""What the ledger cannot explain, restores of each store, and the ways to settle them."""

import json
import shutil

import pytest
from pyiceberg.table import Table

from hybridproxy.embedded.node import wait_until
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.ledger.encoding import PROPERTY, decode, encode
from hybridproxy.ledger.state import MAX_RANGES, Ledger, RangeRecord, SourceLedger
from hybridproxy.model import digest
from tests.mover.tiering import DAYS, STEADY
from tests.support.proxy import proxy, run


@pytest.fixture
def table(tiering):
    return tiering(cluster="").fill()


def count(table, where="1"):
    return int(table.sql(f"SELECT count() FROM {table.view} WHERE {where}"))


def assert_only_its_rows_fail(table, needed, others, *proxies):
    """The conditions say which queries need the rows of the conflict, and which do not."""
    query = "SELECT count(), sum(id) FROM {} WHERE {} SETTINGS final = 1"
    for endpoint, name in [(table.nodes[0], table.view), *((p, table.name) for p in proxies)]:
        for where in needed:
            reply = endpoint.request(query.format(name, where))
            assert reply.status != 200 and f"hybridproxy resolve {table.name}" in reply.text, where
        for where in others:
            expected = table.sql(query.format(table.plain, where))
            assert endpoint.sql(query.format(name, where)) == expected, where


def status(table):
    done = run("status", "--json", "--config", table.path)
    return done.returncode, json.loads(done.stdout)["tables"][0]


@pytest.mark.parametrize(
    ("keep", "discarded", "old", "new"),
    [("hot", 10, 0, 10), ("cold", 10, 10, 0), ("both", 0, 10, 10)],
)
@pytest.mark.slow
def test_rows_updated_after_their_export(table, keep, discarded, old, new):
    table.move("2025-03-01")
    table.on_shards(
        f"ALTER TABLE {table.local} UPDATE note = 'new' WHERE day = '2025-02-03' "
        "SETTINGS mutations_sync = 1"
    )
    table.insert("('2025-01-05', 9000, 'late')")
    said = table.move("2025-04-01", fails=True)
    assert "moved from 2025-03-01 to 2025-04-01" in said and "1 late rows" in said
    assert f"resolve {table.name} --partition 202502 --keep {keep} --config {table.path}" in said
    assert "202502 stays" in table.trim(fails=True)
    assert f"would discard {discarded} rows" in table.run("resolve", "--keep", keep, "--dry-run")
    assert_only_its_rows_fail(table, ["note = 'new'"], ["day < '2025-02-01'"])
    table.run("resolve", "--keep", keep)
    for step in (lambda: None, table.trim):
        step()
        assert count(table, "note != 'new' AND day = '2025-02-03'") == old
        assert count(table, "note = 'new'") == new
    assert "no conflict" in table.run("resolve")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "change"),
    [
        ("MergeTree", "UPDATE n = 7"),
        ("MergeTree", "DELETE"),
        ("ReplacingMergeTree", "DELETE"),
        ("SummingMergeTree", "DELETE"),
    ],
)
def test_only_the_queries_that_need_changed_rows_fail_before_any_mover_looks(
    tiering, engine, change
):
    table = tiering(
        columns="day Date, id UInt64, n Int64",
        engine=f"{engine} PARTITION BY toYYYYMM(day) ORDER BY (day, id)",
        keys=STEADY,
    ).fill("SELECT toDate('2025-01-01') + intDiv(number, 10), number, 5 FROM numbers(1200)")
    table.move("2025-03-15")
    table.insert("('2025-01-05', 9001, 1)")
    with proxy(table.config(), table.folder) as hybrid:
        table.alter(f"{change} WHERE day = '2025-04-03'")  # it renames the cold parts too
        assert_only_its_rows_fail(table, [], ["1"], hybrid)
        statement = f"{change} WHERE id = 611 SETTINGS mutations_sync = 1"  # of March 3
        table.nodes[1].sql(f"ALTER TABLE {table.local} {statement}")
        table.sql(f"ALTER TABLE {table.plain} {statement}")
        others = ["day < '2025-03-01'", "day >= '2025-03-15'", "n = 1"]
        assert_only_its_rows_fail(table, ["1", "id = 611"], others, hybrid)
    table.run("resolve", "--keep", "hot")
    table.assert_right()


@pytest.mark.slow
def test_a_conflict_shows_in_status_on_the_page_and_in_a_metric(table):
    table.move("2025-03-01")
    table.sql(f"DELETE FROM {table.local} WHERE day = '2025-01-03'")
    [conflict] = status(table)[1]["conflicts"]
    assert (conflict["range"], conflict["hot_rows"], conflict["cold_rows"]) == ("202501", 300, 310)
    assert "Conflict in partition 202501" in run("check", "--config", table.path).stderr
    with proxy(table.config(), table.folder) as hybrid:
        wait_until(lambda: hybrid.metric("hybridproxy_conflicts") == 1, "the conflict")
        assert "--partition 202501 --keep hot" in hybrid.admin.request().text
        table.run("resolve", "--keep", "hot")
        wait_until(lambda: hybrid.metric("hybridproxy_conflicts") == 0, "it to clear", 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [DAYS, f"{DAYS} WHERE number % 40 = 0"],
    ids=["large", "small"],
)
def test_a_hot_table_that_is_restored_from_before_its_trim(tiering, rows):
    table = tiering(cluster="").fill(rows)
    table.sql(f"CREATE TABLE {table.local}_backup CLONE AS {table.local}")
    table.move("2025-03-01")
    table.trim()
    table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION 202502 FROM {table.local}_backup")
    table.move("2025-03-01", fails=True)
    assert_only_its_rows_fail(table, ["1"], ["day < '2025-02-01'", "day >= '2025-03-01'"])
    table.sql(f"EXCHANGE TABLES {table.local} AND {table.local}_backup")
    assert_only_its_rows_fail(table, ["day < '2025-02-01'"], ["day >= '2025-03-01'"])
    assert "equal rows that were trimmed" in table.move("2025-03-01", fails=True)
    table.run("resolve", "--keep", "cold")
    table.assert_right()
    table.trim()
    assert table.hot_partitions() == [["202503", "202504"]]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rollback", "restore", "loss"])
def test_a_lake_that_goes_back_in_time(table, how):
    file = table.catalog["uri"].removeprefix("sqlite:///")
    table.move("2025-02-01")
    shutil.copy(file, f"{file}.backup")
    earlier = table.iceberg().current_snapshot().snapshot_id
    table.move("2025-04-01")
    table.trim()
    if how == "rollback":
        table.iceberg().manage_snapshots().rollback_to_snapshot(earlier).commit()
    elif how == "restore":
        shutil.copy(f"{file}.backup", file)
    else:
        table.open_catalog().drop_table(f"lake.{table.stem}")
    assert "hybridproxy resolve" in table.move("2025-04-01", fails=True)
    others = ["day >= '2025-04-01'"]
    if how != "loss":
        others.append("day < '2025-02-01'")
    with proxy(table.config(), table.folder) as hybrid:
        assert_only_its_rows_fail(table, ["1", "day = '2025-03-31'"], others, hybrid)
    failed, shown = status(table)
    assert failed and shown["conflicts"][0]["kind"] == "went_back"
    table.run("resolve", "--keep", "verified")
    table.move("2025-04-01")
    table.assert_right()


@pytest.mark.slow
def test_an_accepted_rollback_exports_again_what_the_hot_table_still_has(table):
    table.move("2025-02-01")
    earlier = table.iceberg().current_snapshot().snapshot_id
    table.move("2025-04-01")
    table.iceberg().manage_snapshots().rollback_to_snapshot(earlier).commit()
    assert "hybridproxy resolve" in table.trim(fails=True)
    table.run("resolve", "--keep", "current")
    assert "590 late rows" in table.move("2025-04-01")
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_a_view_that_is_restored_catches_up_with_the_ledger(table):
    table.move("2025-02-01")
    older = table.sql(f"SHOW CREATE {table.name} FORMAT TSVRaw")
    table.move("2025-04-01")
    table.trim()
    table.sql(older.replace("CREATE VIEW", "CREATE OR REPLACE VIEW", 1))
    with proxy(table.config(), table.folder) as hybrid:
        assert hybrid.sql(f"SELECT count() FROM {table.name}") == "1200\n"


def test_a_second_claim_to_an_iceberg_table_is_refused(table, tiering):
    table.move("2025-03-01")
    other = tiering(cluster="", catalog=table.catalog).fill()
    other.path.write_text(
        other.path.read_text().replace(f"lake.{other.stem}", f"lake.{table.stem}")
    )
    assert f"belongs to {table.name}" in other.move("2025-04-01", fails=True)
    assert table.iceberg().scan().count() == 590


@pytest.mark.slow
def test_a_row_that_another_engine_deletes_in_handover_stays_deleted(table):
    table.move("2025-03-01")
    table.iceberg().delete("day = '2025-01-03'")
    table.sql(f"DELETE FROM {table.plain} WHERE day = '2025-01-03'")
    table.move("2025-03-01")
    table.assert_right()
    assert "hybridproxy resolve" in table.trim(fails=True)  # its copy is not all there
    assert_only_its_rows_fail(table, ["day = '2025-01-03'"], ["day >= '2025-02-01'"])
    table.run("resolve", "--keep", "cold")
    table.assert_right()
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_another_writers_delete_is_not_undone_by_a_rewrite(table, monkeypatch):
    table.move("2025-03-01")
    table.trim()
    preview = IcebergTable.preview

    def intrude(self, change):
        monkeypatch.undo()
        Table.delete(table.iceberg(), "day = '2025-01-03'")
        return preview(self, change)

    monkeypatch.setattr(IcebergTable, "preview", intrude)
    assert "Another writer has changed files" in table.run(
        "delete", "--where", "id = 5", fails=True
    )
    table.run("delete", "--where", "id = 5")
    table.sql(f"DELETE FROM {table.plain} WHERE day = '2025-01-03' OR id = 5")
    table.assert_right()


@pytest.mark.slow
def test_the_ledger_keeps_no_tag_and_no_record_of_trimmed_ranges(table):
    table.move("2025-04-01")
    table.trim()
    lake = table.iceberg()
    assert list(lake.metadata.refs) == ["main"]
    assert '"ranges"' not in lake.properties[PROPERTY]


def test_a_full_ledger_fits_into_a_glue_property():
    since = "day < toDate('2025-01-01')"
    ranges = {
        str(n): RangeRecord(
            rows=n, checksum=int(digest(n), 16), stamp=digest(-n), already_cold=since
        )
        for n in range(MAX_RANGES)
    }
    ledger = Ledger(sources={"db.t": SourceLedger(partition_key="k", ranges=ranges)})
    assert len(encode(ledger)) < 256_000
    assert decode({PROPERTY: encode(ledger)}, "t") == ledger
