"""One URL leads to every replica, and none of them loses, doubles or hides a row."""

import pytest

from hybridproxy.clickhouse import discovery
from hybridproxy.embedded.node import wait_until
from tests.mover.mortal import Mortal
from tests.mover.tiering import impatient, slow
from tests.support.proxy import proxy, write_config
from tests.support.tcp import relay

pytestmark = pytest.mark.heavy
SHARDS = 1
LATE = "VALUES ('2025-01-05', 40, '40'), ('2025-02-05', 9001, 'late')"


@pytest.mark.parametrize("in_replicated_database", [*slow(False), True])
def test_a_table_lives_its_life_behind_a_load_balancer(
    replicated, in_replicated_database, monkeypatch
):
    if in_replicated_database:  # its servers are then reached through the balancer alone
        addresses = discovery._addresses
        monkeypatch.setattr(discovery, "_addresses", lambda *given: addresses(*given[:-1], "https"))
    table = replicated(in_replicated_database=in_replicated_database).fill()
    with relay(*(node.port for node in table.nodes)) as balancer:
        config = table.config()
        config["upstream"]["url"] = f"http://127.0.0.1:{balancer.port}"
        table.path = write_config(config, table.folder)
        table.move("2025-02-15")
        table.add(LATE, on=1)
        table.trim()
        table.assert_right_everywhere()
        table.move("2025-03-01")
        table.trim()
        table.assert_freed_everywhere("2025-03-01")
        table.run("delete", "--where", "id % 7 = 0")
        table.sql(f"DELETE FROM {table.plain} WHERE id % 7 = 0")
        table.assert_right_everywhere()
        table.move("2025-01-01")
        table.assert_right_everywhere()
        table.run("remove")
    assert table.on_each(f"SHOW TABLES FROM {table.stem}") == ["events"] * 2


def test_a_delete_waits_for_the_replica_that_lacks_its_row(replicated):
    table = replicated().fill()
    table.move("2025-02-01")
    with table.without("FETCHES", on=0), impatient():
        table.add("VALUES ('2025-04-01', 7777, 'erase me')", on=1)
        said = table.run("delete", "--where", "id = 7777", fails=True)
    assert f":{table.nodes[0].tcp_port} to catch up" in said
    table.run("delete", "--where", "id = 7777")
    table.sql(f"DELETE FROM {table.plain} WHERE id = 7777")
    table.assert_right_everywhere()


def test_a_trim_does_not_end_before_a_replica_has_heard_of_it(replicated):
    engine = "SummingMergeTree ORDER BY (day, id, note)"
    table = replicated(columns="day Date, id UInt64, note String, n UInt8 DEFAULT 1", engine=engine)
    table.fill("(day, id, note) SELECT toDate('2025-01-01') + number, number, '' FROM numbers(90)")
    table.move("2025-02-01")
    with table.without("PULLING REPLICATION LOG", on=1), impatient():
        assert f":{table.nodes[1].tcp_port}" in table.trim(fails=True)
        table.add("VALUES ('2025-01-02', 1, '', 5)")
    table.assert_right_everywhere()
    table.trim()
    table.assert_right_everywhere()


def test_nothing_is_freed_while_a_replica_is_down(replicated):
    table = replicated().fill()
    table.move("2025-02-01")
    down = table.nodes[1]
    with down.down():
        assert f"Replica {down.replica} of {table.local} is down" in table.trim(fails=True)
        table.assert_right()
    down.wait_until_writable()
    table.trim()
    table.assert_freed_everywhere("2025-02-01")
    table.assert_right_everywhere()


@pytest.mark.slow
def test_a_proxy_gives_the_view_to_a_replica_that_lacks_it(replicated):
    table = replicated().fill()
    table.move("2025-02-01")
    table.trim()
    with proxy(table.config(), table.folder):
        table.nodes[1].sql(f"DROP VIEW {table.view}")
        wait_until(lambda: table.on_each(f"EXISTS {table.view}") == ["1", "1"], "the view")
    table.assert_right_everywhere()


def test_the_first_mutation_of_a_table_reaches_cold_rows(replicated):
    table = replicated().fill()
    table.move("2025-01-02")  # which has rows, and no trim takes the first number
    for name in (table.local, table.plain):
        table.sql(f"ALTER TABLE {name} CLEAR COLUMN note", mutations_sync="2")
    table.publish()
    table.assert_right_everywhere()


@pytest.mark.slow
def test_the_same_rows_come_back_once_each_time_and_after_a_kill(replicated):
    table = replicated().fill()
    for killed_after in ("MOVE PARTITION", "DROP TABLE"):
        table.move("2025-03-01")
        table.trim()
        mortal = Mortal(table, "move", "hot_from", "2025-01-01", at=killed_after)
        mortal.wait()
        assert mortal.signalled, mortal.output
        table.move("2025-01-01")
        table.assert_right_everywhere()
        assert table.on_each(f"SELECT count() FROM {table.local}") == ["1200"] * 2


def test_a_gap_in_the_block_numbers_is_sealed_before_rows_go(replicated):
    table = replicated(engine="MergeTree ORDER BY (day, id)")
    table.add(LATE)
    table.sql(f"ALTER TABLE {table.local} DROP PART 'all_0_0_0'", alter_sync="2")
    table.sql(f"TRUNCATE TABLE {table.plain}")
    table.fill().move("2025-02-01")
    table.trim()
    ours = f"FROM system.mutations WHERE database = '{table.stem}' ORDER BY mutation_id"
    assert table.sql(f"SELECT command LIKE '%_block_number%' {ours}").split() == ["0", "1"]
    table.assert_freed_everywhere("2025-02-01")
    table.assert_right_everywhere()
