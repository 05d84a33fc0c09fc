"""A snapshot is staged whole, however PyIceberg's threads take turns. This needs no server."""

import time

import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.expressions.visitors import _ManifestEvalVisitor

from hybridproxy.iceberg.table import IcebergTable


def test_a_file_is_removed_while_the_manifests_of_other_partitions_are_read(tmp_path, monkeypatch):
    catalog = SqlCatalog("lake", uri=f"sqlite:///{tmp_path}/c.db", warehouse=str(tmp_path))
    catalog.create_namespace("lake")
    table = catalog.create_table("lake.t", pa.schema([("n", pa.int64())]))
    with table.update_spec() as spec:
        spec.add_identity("n")
    for n in range(6):
        table.append(pa.table({"n": [n]}))
    run, visit = IcebergTable(table), _ManifestEvalVisitor.visit_equal
    run.begin()
    [path] = [path for path in run.contents().data if "n=3" in path]

    def visit_after_the_other_threads(*given, **named):
        time.sleep(0.1)
        return visit(*given, **named)

    monkeypatch.setattr(_ManifestEvalVisitor, "visit_equal", visit_after_the_other_threads)
    run.commit(run.stage(removed=[path]))
    monkeypatch.undo()
    assert sorted(run.table.scan().to_arrow()["n"].to_pylist()) == [0, 1, 2, 4, 5]
