"""A file is deleted only after the commit that leaves it unreachable. These need no server."""

import math
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from hybridproxy.errors import HybridError
from hybridproxy.iceberg import expiry
from hybridproxy.iceberg.expiry import expire_snapshots
from hybridproxy.iceberg.table import IcebergTable


class Lake:
    """Its first snapshot holds the number 1, and the current one, in another file, 2."""

    def __init__(self, folder):
        self.folder = folder
        self.catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/c.db", warehouse=f"{folder}")
        self.catalog.create_namespace("lake")
        table = self.catalog.create_table("lake.t", pa.schema([("n", pa.int64())]))
        table.append(pa.table({"n": [1]}))
        self.first = table.current_snapshot().snapshot_id
        table.overwrite(pa.table({"n": [2]}))

    def load(self):
        return self.catalog.load_table("lake.t")

    def run(self):
        run = IcebergTable(self.load())
        run.begin()
        return run

    def tag(self):
        self.load().manage_snapshots().create_tag(self.first, "audit").commit()

    def roll_back(self):
        self.load().manage_snapshots().rollback_to_snapshot(self.first).commit()

    def files(self):
        return len(list(Path(self.folder).rglob("*.parquet")))


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


def just_before_the_commit(monkeypatch, action):
    fenced = IcebergTable._fenced

    def hooked(*arguments):
        monkeypatch.setattr(IcebergTable, "_fenced", fenced)
        action()
        return fenced(*arguments)

    monkeypatch.setattr(IcebergTable, "_fenced", hooked)


@pytest.mark.parametrize("change", [Lake.tag, Lake.roll_back])
@pytest.mark.parametrize("late", [False, True])
def test_a_tag_or_rollback_made_meanwhile_keeps_its_files(lake, monkeypatch, change, late):
    run = lake.run()
    if late:
        just_before_the_commit(monkeypatch, lambda: change(lake))
    else:
        change(lake)
    assert expire_snapshots(run, math.inf, ()).snapshots
    assert lake.load().scan(snapshot_id=lake.first).to_arrow()["n"].to_pylist() == [1]


def test_so_does_a_tag_that_a_rest_catalog_drops_with_its_snapshot(lake, monkeypatch):
    run = lake.run()
    monkeypatch.setattr(expiry._Unreferenced, "validate", lambda *_: None)
    just_before_the_commit(monkeypatch, lake.tag)
    with pytest.raises(HybridError, match=r"audit of lake\.t"):
        expire_snapshots(run, math.inf, ())
    expire_snapshots(lake.run(), math.inf, ())
    assert lake.files() == 2


@pytest.mark.parametrize("deleted", [0, 2])
def test_a_clean_up_that_is_cut_short_is_finished(lake, monkeypatch, deleted):
    run, delete, done = lake.run(), IcebergTable.delete, []

    def fail(self, location):
        assert not lake.load().snapshot_by_id(lake.first)
        if len(done) == deleted:
            raise OSError
        done.append(delete(self, location))

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(IcebergTable, "delete", fail)
        expire_snapshots(run, math.inf, ())
    expire_snapshots(lake.run(), math.inf, ())
    assert lake.files() == 1
    assert len(list(lake.folder.rglob("snap-*.avro"))) == len(lake.load().snapshots())
    assert lake.load().scan().to_arrow()["n"].to_pylist() == [2]
