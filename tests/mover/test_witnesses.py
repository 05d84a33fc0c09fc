"""What is done to a table in place without the proxy never ends in a silent wrong answer."""

import contextlib
import json

import pytest

from hybridproxy.clickhouse.question import in_one_statement
from hybridproxy.embedded.node import wait_until
from hybridproxy.model import TableName
from hybridproxy.tables.publish.build import Build
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.signs import signs_in, signs_question
from tests.mover.tiering import STEADY
from tests.support.proxy import proxy, run

TOTALS = "SELECT count(), sum(cityHash64(*)) FROM {}"
JANUARY = TOTALS + " WHERE day < '2025-02-01'"
FEBRUARY = TOTALS + " WHERE day >= '2025-02-01' AND day < '2025-03-01'"


@pytest.fixture
def tiered(tiering):
    """January and February are cold, March is on both sides, and April is hot."""

    def make(**options):
        table = tiering(**{"cluster": "", "in_place": True, **options}).fill()
        table.move("2025-03-01")
        table.trim()
        table.move("2025-04-01")
        return table

    return make


@contextlib.contextmanager
def served(table, **keys):
    with proxy({**table.config(), **STEADY, **keys}, table.folder) as started:
        yield started


def directly(table, *statements):
    """On the table itself and on the plain one, and then into the log."""
    for statement in statements:
        for node in table.shards:
            node.sql(statement.format(table.local), mutations_sync="1")
        table.sql(statement.format(table.plain), mutations_sync="1")
    table.flush_log()


def assert_right(table, hybrid, query=TOTALS):
    assert hybrid.sql(query.format(table.name)) == table.sql(query.format(table.plain))


def resolve(table, hybrid, keep):
    """The very next query no longer fails for the conflict."""
    said = table.run("resolve", "--keep", keep)
    assert hybrid.request(TOTALS.format(table.name)).status == 200
    return said


def assert_conflict(table, endpoint, query=TOTALS, name=None):
    reply = endpoint.request(query.format(name or table.name))
    assert reply.status != 200
    assert f"hybridproxy resolve {table.name}" in reply.text


@pytest.mark.slow
def test_a_dropped_partition_stops_moves_until_the_lake_has_lost_it_too(tiering):
    table = tiering(cluster="", in_place=True).fill()
    table.move("2025-03-01")
    directly(table, "ALTER TABLE {} DROP PARTITION 202502")
    assert "rows were deleted without the proxy" in table.move("2025-04-01", fails=True)
    assert_conflict(table, table.nodes[0], name=table.view)
    assert "discarded 280 rows" in table.run("resolve", "--keep", "hot")
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["", "main"])
def test_a_delete_fails_the_next_query_that_needs_its_rows_until_it_is_resolved(tiered, cluster):
    table = tiered(cluster=cluster)
    with served(table) as hybrid:
        assert_right(table, hybrid)
        directly(table, "DELETE FROM {} WHERE day >= '2025-04-10' AND id IN (SELECT 1111)")
        assert_right(table, hybrid)

        # The clock keeps it from being replayed.
        where = "day >= '2025-02-10' AND note LIKE '%7' AND day < today()"
        directly(table, "DELETE FROM {} WHERE " + where)
        assert_conflict(table, hybrid)
        assert_conflict(table, hybrid, FEBRUARY)
        assert_right(table, hybrid, JANUARY)
        assert_conflict(table, table.nodes[0], FEBRUARY, table.view)
        assert table.sql(JANUARY.format(table.view)) == table.sql(JANUARY.format(table.plain))
        assert "%7" not in table.sql(f"SHOW CREATE {table.view}")
        assert hybrid.metric("hybridproxy_conflicts", table=table.name) >= 1
        assert "rows were deleted without the proxy" in hybrid.admin.request(path="/").text
        assert "--keep hot" in table.move("2025-04-15", fails=True)

        table.insert("('2025-02-20', 7, '7')")  # it came later, so it stays
        assert "discarded 50 rows" in resolve(table, hybrid, "hot")
        assert_right(table, hybrid)
    table.move("2025-04-15")
    table.trim()
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize(
    "statements",
    [
        ["ALTER TABLE {} DROP PARTITION 202502"],
        ["ALTER TABLE {} DROP PARTITION ID '202503'"],
        ["TRUNCATE TABLE {}", "INSERT INTO {} VALUES ('2025-02-02', 1, 'again')"],
        ["ALTER TABLE {} UPDATE note = toString(today()) WHERE day = '2025-03-05'"],
        ["DELETE FROM {} WHERE toMonth(day) = 3"],
        ["ALTER TABLE {} DELETE WHERE day < today() AND id % 2 = 0"],
    ],
    ids=[
        "cold_partition",
        "partition_in_handover",
        "truncate",
        "update_in_handover",
        "emptied",
        "clock",
    ],
)
def test_a_change_while_no_proxy_runs_shows_in_status_and_can_be_followed(tiered, statements):
    table = tiered()
    directly(table, *statements)
    status = run("status", "--json", "--config", table.path)
    assert status.returncode == 1
    assert json.loads(status.stdout)["tables"][0]["conflicts"]
    with served(table) as hybrid:
        assert_conflict(table, hybrid)
        resolve(table, hybrid, "hot")
        assert_right(table, hybrid)
    table.move("2025-04-01")
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_an_update_of_trimmed_rows_that_cannot_be_replayed_can_only_be_dismissed(tiered):
    table = tiered()
    before = table.sql(TOTALS.format(table.view))
    with served(table) as hybrid:
        directly(table, "ALTER TABLE {} UPDATE note = toString(now()) WHERE day = '2025-02-05'")
        assert_conflict(table, hybrid)
        assert_conflict(table, table.nodes[0], TOTALS + " WHERE note = 'new'", table.view)
        assert "not a choice" in table.run("resolve", "--keep", "hot", fails=True)
        resolve(table, hybrid, "cold")
        assert hybrid.sql(TOTALS.format(table.name)) == before


@pytest.mark.slow
def test_a_swapped_table_has_no_history_until_the_operator_says_so(tiered):
    table = tiered()
    other = f"{table.name}_other"
    table.sql(f"CREATE TABLE {other} AS {table.plain}")
    table.sql(f"ALTER TABLE {other} DROP COLUMN note, ADD COLUMN size UInt8")
    table.sql(f"INSERT INTO {other} SELECT day, id, 1 FROM {table.plain}")
    with served(table) as hybrid:
        table.sql(f"EXCHANGE TABLES {table.name} AND {other}")
        assert_conflict(table, hybrid, "SELECT count() FROM {}")
        assert "--keep both" in table.move("2025-04-15", fails=True)
        wait_until(lambda: hybrid.request(TOTALS.format(other)).status != 200, "the new name", 20)

        table.sql(f"EXCHANGE TABLES {table.name} AND {other}")
        wait_until(lambda: hybrid.request(TOTALS.format(table.name)).status == 200, "the end", 20)
        assert_right(table, hybrid)

        table.sql(f"EXCHANGE TABLES {table.name} AND {other}")
        whole = table.sql(TOTALS.format(table.name))
        resolve(table, hybrid, "hot")
        assert hybrid.sql(TOTALS.format(table.name)) == whole


@pytest.mark.slow
def test_a_swap_during_a_publication_takes_no_column_from_the_lake(tiered, monkeypatch):
    table = tiered()
    other = f"{table.name}_other"
    table.sql(f"CREATE TABLE {other} AS {table.plain}")
    table.sql(f"ALTER TABLE {other} DROP COLUMN note, ADD COLUMN size UInt8")
    read_columns = Build.resolve

    async def swap_first(*arguments):
        monkeypatch.undo()
        table.sql(f"EXCHANGE TABLES {table.name} AND {other}")
        return await read_columns(*arguments)

    monkeypatch.setattr(Build, "resolve", swap_first)
    table.run("maintain", fails=True)
    table.sql(f"EXCHANGE TABLES {table.name} AND {other}")
    table.run("maintain")
    table.assert_right()


@pytest.mark.slow
def test_a_table_restored_from_before_the_trim_keeps_its_history(tiered):
    table = tiered()
    table.sql(f"DROP TABLE {table.name} SYNC")
    table.sql(f"CREATE TABLE {table.name} CLONE AS {table.plain}")
    table.run("resolve", "--keep", "both")
    table.assert_right()
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_a_table_that_the_file_does_not_name_is_served_whole_or_not_at_all(tiered):
    table = tiered()
    with served(table, tables={}) as hybrid:
        assert_right(table, hybrid)
        assert "Tiered, but not named in the file: db." in hybrid.admin.request(path="/").text
        directly(table, "DELETE FROM {} WHERE id = 3")
        assert "Put its entry back" in hybrid.request(TOTALS.format(table.name)).text


@pytest.mark.slow
def test_nothing_is_answered_until_the_proxy_knows_which_tables_are_tiered(tiered):
    table = tiered()
    config = table.config()
    config["upstream"]["password"] = "wrong"
    with proxy(config, table.folder, ready=False) as hybrid:
        reply = hybrid.request(TOTALS.format(table.name))
    assert reply.status != 200
    assert "not known yet which tables are tiered" in reply.text


@pytest.mark.slow
def test_a_look_that_outlasts_the_grace_makes_queries_wait_and_not_fail(tiered):
    """As under load: each look at the definitions is older than its window by the time it ends."""
    table = tiered(engine="ReplacingMergeTree PARTITION BY toYYYYMM(day) ORDER BY (day, id)")
    with served(table, trim_grace="1ms") as hybrid:
        for query in (f"{TOTALS} FINAL", f"{TOTALS} FINAL WHERE day >= '2025-04-01'") * 5:
            reply = hybrid.request(query.format(table.name))
            assert reply.text == table.sql(query.format(table.plain))
            assert reply.headers["x-hybrid-plan"] != "view"


def test_a_mutation_is_not_taken_for_its_namesake_on_another_shard(tiering):
    table = tiering(in_place=True)
    hot, local = (TableName(*name.split(".")) for name in (table.hot, table.local))
    witnessed = Witnessed(table=hot, stored_in=local, cluster="main")

    def listed():
        answers = table.sql(f"{in_one_statement([signs_question(witnessed)])} FORMAT JSONCompact")
        return signs_in(witnessed, {}, [each for _, each in json.loads(answers)["data"]]).mutations

    seen, ids = [], set()
    for number, node in enumerate(table.shards):
        node.sql(f"SYSTEM STOP MERGES {table.local}")
        node.sql(f"INSERT INTO {table.local} VALUES ('2025-01-01', {number}, '')")
        node.sql(f"ALTER TABLE {table.local} DELETE WHERE id = {number}")
        of_table = f"WHERE database = 'db' AND table = '{local.name}'"
        ids.add(node.sql(f"SELECT mutation_id FROM system.mutations {of_table}"))
        seen.append(listed())
        node.sql(f"KILL MUTATION {of_table}")
    assert len(ids) == 1
    assert [len(each) for each in seen] == [1, 1]
    assert seen[0] != seen[1]
