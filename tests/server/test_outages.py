"""With the cold side down, hot queries answer and the others fail. None gives a partial result."""

import contextlib

import pyarrow as pa
import pytest
from pyiceberg.catalog import load_catalog

from hybridproxy.embedded.node import wait_until
from tests.mover.store import Store
from tests.server import wire
from tests.support.proxy import proxy


@pytest.mark.parametrize("lost", ["data", "metadata", "."])
def test_iceberg_files_out_of_reach(tiered, tmp_path, lost):
    name = f"outage_{lost.strip('.')}"
    tiered.write_iceberg(name, "SELECT toInt64(number) AS n FROM numbers(500)")
    tiered.initiator.sql(
        f"CREATE TABLE db.{name}_hot ORDER BY n AS SELECT toInt64(number) AS n FROM numbers(1000)"
    )
    segments = [
        {"name": "hot", "source": f"db.{name}_hot", "where": "n >= 500"},
        {
            "name": "cold",
            "iceberg": {"catalog": "lake", "table": f"lake.{name}"},
            "where": "n < 500",
        },
    ]
    config = tiered.config(tables={f"db.{name}": {"segments": segments}})
    folder = (tiered.initiator.folder / "warehouse/lake" / name / lost).resolve()
    total = f"SELECT sum(n) FROM db.{name}"

    with proxy(config, tmp_path) as hybrid:
        away = folder.rename(tmp_path / "away")
        tiered.initiator.sql("SYSTEM DROP ICEBERG METADATA CACHE")  # or it may still be right
        assert hybrid.sql(f"{total} WHERE n >= 500") == f"{sum(range(500, 1000))}\n"
        for query in (total, f"SELECT n FROM db.{name} ORDER BY n"):
            failed = hybrid.request(query)
            assert failed.status != 200 and wire.code(failed), failed.text
        away.rename(folder)
        wait_until(lambda: hybrid.request(total).text == "499500\n", "the cold side to be back")


@pytest.mark.heavy
def test_s3_down(pair, tmp_path):
    node, store = pair[0], Store(tmp_path / "store")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(store.stop)
        store.start()
        store.files().create_dir("outage")
        catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"}
        catalog |= {"warehouse": "s3://outage", **store.properties}
        lake, rows = load_catalog("lake", **catalog), pa.table({"n": range(500)})
        lake.create_namespace("lake")
        lake.create_table("lake.numbers", rows.schema).append(rows)
        segments = [
            {"name": "hot", "source": "db.numbers_new", "where": "n >= 500"},
            {
                "name": "cold",
                "iceberg": {"catalog": "lake", "table": "lake.numbers"},
                "where": "n < 500",
            },
        ]
        config = {"upstream": {"url": node.url}, "catalogs": {"lake": catalog}}
        config["tables"] = {"db.on_s3": {"segments": segments}}
        hybrid = cleanup.enter_context(proxy(config, tmp_path))
        total = "SELECT sum(n) FROM db.on_s3"
        assert hybrid.sql(total) == "499500\n"

        store.stop()
        for _ in range(2):  # before the proxy has noticed, and after
            assert hybrid.sql(f"{total} WHERE n >= 500") == f"{sum(range(500, 1000))}\n"
            with wire.connected(
                hybrid, wire.head(query="SELECT max(n), min(n) FROM db.on_s3")
            ) as client:
                failed = wire.reply(client)
            assert failed.status != 200 and wire.code(failed), failed.text
        store.start()
        wait_until(lambda: hybrid.request(total).text == "499500\n", "the cold side to be back")
