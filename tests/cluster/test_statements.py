"""Statements through the proxy reach the cold rows of a Replicated table, on every replica."""

import pytest

from tests.mover.tiering import STEADY, slow
from tests.support.proxy import proxy

pytestmark = pytest.mark.heavy
SHARDS = 1
STATEMENTS = [
    "DELETE FROM {t} {everywhere} WHERE id % 7 = 0",
    "ALTER TABLE {t} {everywhere} UPDATE note = 'seen' WHERE id % 5 = 0",
    "ALTER TABLE {t} {everywhere} DROP PARTITION 202501",
]


@pytest.mark.parametrize("in_replicated_database", [False, *slow(True)])
def test_a_statement_changes_hot_and_cold_rows(replicated, in_replicated_database):
    table = replicated(in_replicated_database=in_replicated_database).fill()
    table.move("2025-03-01")
    table.trim()
    config = table.config() | STEADY
    config["tables"][table.name]["watermarks"]["hot_from"] = "2025-03-01"
    everywhere = "" if in_replicated_database else "ON CLUSTER main"
    with proxy(config, table.folder) as hybrid:
        for statement in STATEMENTS:
            waiting = {"mutations_sync": "2", "alter_sync": "2"}
            hybrid.sql(statement.format(t=table.name, everywhere=everywhere), **waiting)
            table.sql(statement.format(t=table.plain, everywhere=""), **waiting)
            table.assert_right_everywhere()
