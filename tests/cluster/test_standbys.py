"""With one URL, the other replica takes the queries that it would answer alike, and no others."""

import asyncio

import pytest

from hybridproxy.config.load import load
from hybridproxy.embedded.node import wait_until
from hybridproxy.tables.deployment import Deployment
from tests.cluster.replicated import NUMBERED
from tests.mover.tiering import STEADY
from tests.support import native
from tests.support.proxy import NATIVE, proxy

pytestmark = pytest.mark.heavy
SHARDS = 1
FEBRUARY = "2025-02-01"
SUM = "SELECT count(), sum(id) FROM {}"


def answers(hybrid, table):
    """By both protocols, and on so many connections that each worker has its turn."""
    found = set()
    for _ in range(6):
        found.add(hybrid.request(SUM.format(table.name)).text)
        with native.driver(hybrid) as client:
            [(rows, total)] = client.execute(SUM.format(table.name))
            found.add(f"{rows}\t{total}\n")
    return found


def refusal(hybrid, statement):
    reply = hybrid.request(statement)
    assert reply.status == 502 and "The statement was not sent" in reply.text, reply.text
    return reply.text


def test_queries_go_on_while_the_listed_server_is_down(replicated):
    table, growing = replicated().fill(), replicated().fill()
    listed, other = table.nodes
    other.sql(f"DROP TABLE {growing.local} SYNC")
    for each in (table, growing):
        each.move(FEBRUARY)
        each.trim()
    for node in table.nodes:
        node.sql(f"CREATE TABLE {table.stem}.own ENGINE = Log AS SELECT {node.port} AS port")
        node.sql(f"CREATE VIEW {table.stem}.over AS SELECT * FROM {table.stem}.own")
    config = {**table.config(), **STEADY, **NATIVE, "workers": 2}
    config["tables"] |= growing.config()["tables"]
    config["catalogs"]["other"] = growing.catalog
    config["tables"][growing.name]["segments"][1]["iceberg"]["catalog"] = "other"
    for entry in config["tables"].values():
        entry["watermarks"]["hot_from"] = FEBRUARY

    with proxy(config, table.folder) as hybrid:
        listed.sql(f"SYSTEM STOP REPLICATED SENDS {growing.local}")
        growing.replicate(1, growing.local, other.replica, NUMBERED)
        with table.without("FETCHES", on=1):  # a standby gets no query, so its lag does not show
            table.add("VALUES ('2025-01-05', 9001, 'late')")
            assert answers(hybrid, table) == {table.sql(SUM.format(table.plain))}
        table.sync()
        wait_until(lambda: other.sql(f"EXISTS {growing.view}") == "1\n", "the new replica's view")
        before = table.sql(SUM.format(table.plain))
        new_row = "VALUES ('2025-01-06', 9002, 'meanwhile')"
        table.sql(f"INSERT INTO {table.plain} {new_row}", async_insert="0")
        after = table.sql(SUM.format(table.plain))

        with listed.down():
            assert answers(hybrid, table) == {before}
            assert hybrid.request(SUM.format(table.name)).headers["x-hybrid-plan"] != "view"
            assert hybrid.sql("SELECT tcpPort()") == f"{other.tcp_port}\n"
            assert hybrid.admin.answers("/readyz")
            hybrid.sql(f"INSERT INTO {table.name} {new_row}", async_insert="0")
            assert answers(hybrid, table) == {after}
            assert "has yet to fetch rows" in refusal(hybrid, SUM.format(growing.name))
            for name in ("own", "over"):
                assert "own is not replicated" in refusal(
                    hybrid, f"FROM {table.stem}.{name} SELECT *"
                )
            assert "only queries and inserts" in refusal(hybrid, f"DROP VIEW {table.stem}.over")
            other.sql(f"SYSTEM STOP REPLICATED SENDS {table.local}")

        own = f"SELECT * FROM {table.stem}.own"
        wait_until(lambda: hybrid.request(own).text == f"{listed.port}\n", "the listed server")
        assert answers(hybrid, table) == {after}  # which it cannot give yet
        other.sql(f"SYSTEM START REPLICATED SENDS {table.local}")
        where = f"SELECT tcpPort() FROM {table.name} LIMIT 1"
        wait_until(lambda: hybrid.sql(where) == f"{listed.tcp_port}\n", "it to catch up")
        assert answers(hybrid, table) == {after}


def test_a_server_with_other_row_policies_is_no_standby(replicated):
    table = replicated()

    async def standbys():
        config = load(table.path)
        async with Deployment(config) as deployment:
            await deployment.survey(config.find_table(table.name))
            return list(deployment.standbys)

    policy = f"ROW POLICY few ON {table.stem}.other"
    for node, expected in zip(table.nodes, ([], [table.nodes[1].url]), strict=True):
        node.sql(f"CREATE {policy} USING id < 9 TO ALL")
        assert asyncio.run(standbys()) == expected
    table.on_shards(f"DROP {policy}")
