"""The grants that the manual lists are enough for every command."""

import re

import pytest

from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import Tiering
from tests.support.programs import ROOT
from tests.support.proxy import proxy
from tests.support.stack import account

COLUMNS = "day Date, id UInt64, note String, PROJECTION days (SELECT day, count() GROUP BY day)"
LOGIN = {"user": "hybridproxy", "password": "hybridproxy"}


@pytest.mark.slow
def test_a_table_is_tiered_changed_and_left_with_those_grants(tmp_path):
    listed = re.findall(r"GRANT (.+) TO hybridproxy;", (ROOT / "docs/grants.md").read_text())
    nodes = shards(tmp_path, users=account("hybridproxy", *listed))
    with running(nodes):
        for node in nodes:
            node.sql("CREATE DATABASE db")
        table = Tiering(
            nodes,
            "t",
            COLUMNS,
            table_keys={"late_rows": "visible"},
            keys={"upstream": {"url": nodes[0].url, **LOGIN}},
        )
        table.create().fill()
        query = "SELECT uniqExact(note) FROM {}"
        with proxy(table.config(), table.folder) as hybrid:
            assert "Warning" not in table.move("2025-03-15") + table.trim()
            table.insert("('2025-01-05', 7, 'late')")
            table.move("2025-03-15")
            table.trim()
            assert hybrid.sql(query.format(table.name)) == table.sql(query.format(table.plain))
            table.run("delete", "--where", "id % 10 = 3", "--erase")
            table.sql(f"ALTER TABLE {table.plain} DELETE WHERE id % 10 = 3", mutations_sync="1")
            table.run("maintain")
            table.assert_right()
        table.move("2025-01-01")
        table.run("remove")
        assert table.rows(table.hot) == table.rows(table.plain)
