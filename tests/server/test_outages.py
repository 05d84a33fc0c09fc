"""With the cold side down, hot queries answer and the others fail. None gives a partial result."""

import pytest

from hybridproxy.embedded.node import wait_until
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
        assert hybrid.sql(f"{total} WHERE n >= 500") == f"{sum(range(500, 1000))}\n"
        for query in (total, f"SELECT n FROM db.{name} ORDER BY n"):
            failed = hybrid.request(query)
            assert failed.status != 200 and wire.code(failed), failed.text
        away.rename(folder)
        wait_until(lambda: hybrid.request(total).text == "499500\n", "the cold side to be back")
