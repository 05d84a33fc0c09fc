"""A Replicated database passes a rollup's table on, and not its rows."""

import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import STEADY
from tests.support.proxy import proxy

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
SHARDS = 1
COLUMNS = "day Date, id UInt64, note String, PROJECTION daily (SELECT day, sum(id) GROUP BY day)"
DAILY = "SELECT day, sum(id) FROM {} GROUP BY day ORDER BY day"


def test_each_replica_fills_its_rollup_and_a_new_one_does_not_read_its_empty_copy(replicated):
    table = replicated(columns=COLUMNS, in_replicated_database=True).fill()
    other = table.nodes[1]
    rollups = f"FROM system.tables WHERE database = '{table.stem}' AND name LIKE '%__rollup__%'"
    largest = f"SELECT max(total_rows) {rollups}"
    for watermark, days in (("2025-02-01", "31"), ("2025-03-01", "59")):
        assert "Warning" not in table.move(watermark)
        assert table.on_each(largest) == [days] * 2

    other.sql(f"DROP DATABASE {table.stem} SYNC")
    other.sql(f"CREATE DATABASE {table.stem} ENGINE = {table.database_engine}")
    other.sql(f"SYSTEM SYNC DATABASE REPLICA {table.stem}")
    table.sync()
    assert table.on_each(largest) == ["59", "0"]
    config = table.config() | STEADY
    config["upstream"]["url"] = other.url
    config["tables"][table.name]["watermarks"]["hot_from"] = "2025-03-01"
    with proxy(config, table.folder) as hybrid:

        def is_pushed_down():
            reply = hybrid.request(DAILY.format(table.name))
            assert reply.text == table.sql(DAILY.format(table.plain))
            return reply.headers["x-hybrid-plan"] == "pushdown"

        wait_until(is_pushed_down, "a plan")
    table.move("2025-03-01")
    assert table.on_each(largest) == ["59"] * 2
