"""Trim, and late rows around it."""

import threading
import time

import pytest

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.servers import SERVER_NAME
from hybridproxy.embedded.node import wait_until
from hybridproxy.ledger.encoding import decode
from hybridproxy.mover.trim import readers, straddling
from hybridproxy.mover.trim.parts import PartRemover
from hybridproxy.mover.trim.session import session_on
from hybridproxy.statements.marks import ACCOUNTED, OWN_STATEMENT
from tests.mover.mortal import Mortal
from tests.mover.tiering import PASSWORD

ALL = ["202501", "202502", "202503", "202504"]
UNNUMBERED = "MergeTree ORDER BY id SETTINGS enable_block_number_column = 0"
TWIN = "('2025-01-05', 41, '41')"  # equal to a row that the table starts with


def before(monkeypatch, method, action, owner=PartRemover):
    """Do something once, at the last moment before a step of the trim."""
    original = getattr(owner, method)

    async def hooked(*arguments, **options):
        monkeypatch.setattr(owner, method, original)
        action()
        return await original(*arguments, **options)

    monkeypatch.setattr(owner, method, hooked)


def test_cold_rows_go_from_every_shard_and_no_password_is_logged(table):
    table.move("2025-03-15")
    assert "would free 3 partitions: 730 rows" in table.trim("--dry-run")
    assert table.hot_partitions() == [ALL] * 2
    assert "freed 3 partitions: 730 rows" in table.trim()
    assert table.hot_partitions() == [ALL[2:]] * 2
    table.assert_right()
    assert "freed nothing" in table.trim()
    table.flush_log()
    logged = table.sql("SELECT query, exception FROM system.query_log WHERE query LIKE '%url(%'")
    assert "DETACH PART" in logged
    last = table.shards[-1]
    ours = f"query_kind = 'Alter' AND has(tables, '{table.local}')"
    comments = last.sql(f"SELECT DISTINCT log_comment FROM system.query_log WHERE {ours}")
    assert comments == f"{OWN_STATEMENT}\n"
    command = last.sql(
        f"SELECT command FROM system.mutations WHERE table = '{table.stem}_local' FORMAT TSVRaw"
    )
    assert command.rstrip(")\n").endswith(ACCOUNTED.rstrip(")"))
    assert PASSWORD.partition("'")[2] not in logged


@pytest.mark.slow
def test_replicas_are_exported_once_and_trimmed_only_while_they_agree(tiering):
    table = tiering(cluster="twins").fill()
    assert "590 rows exported" in table.move("2025-03-01")
    table.insert(TWIN, shard=1)
    for words in [("trim",), ("move", "hot_from", "2025-04-01")]:
        assert "replicas of shard 1 differ in partition 202501" in table.run(*words, fails=True)
    assert table.hot_partitions() == [ALL] * 2
    table.shards[0].sql(f"INSERT INTO {table.local} VALUES {TWIN}")
    table.move("2025-03-01")
    table.trim()
    assert table.hot_partitions() == [ALL[2:]] * 2
    table.assert_right()


@pytest.mark.slow
def test_late_rows_are_carried_over_exactly_once_wherever_they_land(table):
    table.move("2025-02-01")
    table.trim()
    table.move("2025-03-15")
    trimmed, untrimmed, straddling = (
        TWIN,
        "('2025-02-01', 311, '311')",
        "('2025-03-01', 591, '591')",
    )
    for _ in range(3):
        table.insert(f"{trimmed}, {trimmed}, {untrimmed}, {straddling}, ('2019-01-01', 0, '')")
        assert "5 late rows stay" in table.trim()
        table.on_shards(f"OPTIMIZE TABLE {table.local} FINAL")
        assert "5 late rows carried over" in table.move("2025-03-15")
        table.assert_right()
    table.trim()
    assert table.hot_partitions() == [ALL[2:]] * 2
    table.insert(trimmed)
    assert "1 late rows carried over" in table.move("2025-03-15")
    table.assert_right()


@pytest.mark.slow
def test_a_row_that_arrives_after_the_verification_is_not_dropped(table, monkeypatch):
    table.move("2025-03-01")
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    before(monkeypatch, "_detach", lambda: table.insert(TWIN))
    table.trim()
    assert table.hot_partitions() == [ALL[2:], ["202501", *ALL[2:]]]
    table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
def test_a_late_row_merged_into_a_verified_part_undoes_the_trim_on_every_shard(table, monkeypatch):
    def arrive_and_merge():
        table.insert("('2025-01-05', 40, '40')")  # its equal lies on the other shard
        table.shards[1].sql(f"OPTIMIZE TABLE {table.local} PARTITION 202501 FINAL")

    table.move("2025-03-01")
    before(monkeypatch, "_detach", arrive_and_merge)
    assert "202501 stays: 1 late rows" in table.trim(fails=True)
    assert table.hot_partitions() == [["202501", *ALL[2:]]] * 2
    table.move("2025-03-01")
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_a_trim_whose_session_was_closed_detaches_nothing(tiering, monkeypatch):
    table = tiering(cluster="").fill()

    def close_session():
        [source] = decode(table.iceberg().properties, "lake").sources.values()
        own = session_on(table.sql(f"SELECT {SERVER_NAME}").strip(), source.trim.sessions[-1])
        session = {"session_id": own, "close_session": "1"}
        table.sql("SELECT 1", user="keeper", password=PASSWORD, **session)

    table.move("2025-02-01")
    before(monkeypatch, "_detach", close_session)
    assert "held up for too long" in table.trim(fails=True)
    assert table.hot_partitions() == [ALL]


@pytest.mark.slow
def test_a_hot_row_that_joins_a_partition_during_its_trim_stays(tiering, monkeypatch):
    table = tiering(engine="MergeTree PARTITION BY intDiv(id, 300) ORDER BY day").fill()
    table.move("2025-03-05")
    before(monkeypatch, "_detach", lambda: table.insert("('2025-04-04', 1, 'hot')"))
    table.trim()
    table.assert_right()
    assert table.sql(f"SELECT count() FROM {table.hot} WHERE id BETWEEN 300 AND 599") == "0\n"


@pytest.mark.slow
def test_a_partition_dropped_by_hand_counts_as_trimmed(table):
    table.move("2025-03-01")
    table.on_shards(f"ALTER TABLE {table.local} DROP PARTITION 202501")
    table.move("2025-03-01")
    table.insert(TWIN)
    assert "1 late rows" in table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
def test_a_merge_that_crosses_the_trim_of_a_partition_with_hot_rows(tiering, monkeypatch):
    table = tiering(engine=UNNUMBERED).fill()
    table.move("2025-03-01")
    before(
        monkeypatch,
        "_mutate",
        lambda: table.shards[1].sql(f"OPTIMIZE TABLE {table.local} FINAL"),
        straddling,
    )
    table.trim()
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-03-01\n"
    assert "late rows carried" not in table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
def test_a_row_that_arrives_before_the_mutation_is_not_deleted_by_it(tiering, monkeypatch):
    table = tiering(engine=f"{UNNUMBERED}, max_bytes_to_merge_at_max_space_in_pool = 1").fill()
    table.move("2025-03-01")
    before(monkeypatch, "_mutate", lambda: table.insert(TWIN), straddling)
    table.trim()
    assert "1 late rows" in table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
def test_the_first_trim_stops_for_those_who_would_lose_history(tiering):
    table = tiering(cluster="", minds_readers=True).fill()
    table.sql(f"CREATE VIEW db.{table.stem}_report AS SELECT count() FROM {table.hot}")
    table.sql(
        f"CREATE MATERIALIZED VIEW db.{table.stem}_feed ENGINE = Memory AS SELECT id "
        f"FROM {table.hot}"
    )
    table.sql(f"SELECT sum(id) FROM {table.hot} WHERE day < '2025-02-01'")
    forecast = table.move("2025-03-01", "--dry-run")
    table.move("2025-03-01")
    for said in (forecast, table.trim(fails=True)):
        assert f"view db.{table.stem}_report reads" in said
        assert "account default read those rows" in said
        assert "_feed" not in said
    assert "would then free about" in forecast
    assert table.hot_partitions() == [ALL]
    table.trim("--force")
    table.move("2025-04-01")
    table.trim()
    assert table.hot_partitions() == [ALL[3:]]


@pytest.mark.slow
def test_carried_rows_that_another_engine_compacts_are_not_carried_again(table):
    table.move("2025-02-01")
    table.trim()
    table.insert("('2025-01-20', 7000, 'late')")
    table.move("2025-02-01")
    iceberg = table.iceberg()
    iceberg.overwrite(iceberg.scan().to_arrow())
    assert "late rows carried" not in table.move("2025-02-01")
    table.assert_right()


@pytest.mark.slow
def test_it_does_not_wait_for_a_query_that_only_has_the_name_in_a_string(table):
    slow = f"SELECT sleepEachRow(0.1), '{table.name}' FROM numbers(900) SETTINGS max_block_size = 1"
    reader = threading.Thread(
        target=table.nodes[0].request, args=[f"{slow} FORMAT Null", {"query_id": "by"}]
    )
    reader.start()
    table.move("2025-03-01")
    try:
        assert "Waiting for query" not in table.trim()
    finally:
        table.sql("KILL QUERY WHERE query_id = 'by'")
        reader.join()


@pytest.mark.slow
def test_it_waits_for_the_grace(tiering):
    table = tiering(keys={"trim_grace": "5s"}).fill()
    started = time.monotonic()
    table.move("2025-03-01")
    assert "freed 2 partitions" in table.trim()
    assert time.monotonic() - started > 5


@pytest.mark.slow
def test_it_says_that_it_waits_for_the_grace(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-03-01")
    # A short one can be over before the trim has started.
    table.path.write_text(table.path.read_text().replace("trim_grace: 0s", "trim_grace: 1h"))
    trimmer, said = Mortal(table, "trim"), "for every proxy to learn"
    wait_until(lambda: said in trimmer.output or not trimmer.process.is_alive(), "the notice")
    assert said in trimmer.output
    assert table.hot_partitions() == [ALL]


@pytest.mark.slow
def test_it_waits_for_a_query_that_began_earlier_through_another_view(table, monkeypatch):
    table.move("2025-02-01")
    table.sql(f"CREATE VIEW db.dashboard AS SELECT * FROM {table.name}")
    slow = (
        "SELECT sleepEachRow(0.1) FROM system.numbers WHERE number >= "
        "(SELECT min(id) FROM db.dashboard) SETTINGS max_block_size = 1 FORMAT Null"
    )
    reader = threading.Thread(target=table.nodes[0].request, args=[slow, {"query_id": "slow"}])
    reader.start()
    wait_until(lambda: "slow" in table.sql("SELECT query_id FROM system.processes"), "the query")
    table.move("2025-03-01")
    running, seen, kill = readers._running, [], "KILL QUERY WHERE query_id = 'slow' SYNC"

    async def end_it_at_the_third_look(*arguments):
        found = await running(*arguments)
        if "slow" in found and len(seen) < 3:
            seen.append(table.hot_partitions())
            if len(seen) == 3:
                table.sql(kill)
        return found

    monkeypatch.setattr(readers, "_running", end_it_at_the_third_look)
    try:
        assert "Waiting for query slow" in table.trim()
    finally:
        table.nodes[0].request(kill)  # which is refused if the query has ended
        reader.join()
    assert seen == [[ALL] * 2] * 3
    assert table.hot_partitions() == [ALL[2:]] * 2


@pytest.mark.slow
def test_rows_that_another_hybrid_table_serves_stay(table, tiering):
    other = tiering(catalog=table.catalog)
    other.path.write_text(other.path.read_text().replace(other.hot, table.hot))
    other.move("2025-02-01")
    entry = other.path.read_text().partition("tables:\n")[2]
    table.path.write_text(table.path.read_text() + entry)
    table.move("2025-04-01")
    table.trim()
    assert table.hot_partitions() == [ALL[1:]] * 2


@pytest.mark.slow
def test_a_part_over_the_limit_for_a_drop_is_freed(tiering, monkeypatch):
    """The limit stands where an account's profile would put it, under each statement's own."""
    stream = ClickHouse.stream

    def limited(self, statement, settings=None):
        return stream(self, statement, {"max_partition_size_to_drop": "1", **(settings or {})})

    table = tiering(cluster="").fill()
    detach = f"ALTER TABLE {table.plain} DETACH PART '202501_1_1_0'"
    refusal = table.nodes[0].request(detach, {"max_partition_size_to_drop": "1"})
    assert "TABLE_SIZE_EXCEEDS_MAX_DROP_SIZE_LIMIT" in refusal.text
    table.move("2025-02-01")
    monkeypatch.setattr(ClickHouse, "stream", limited)
    table.trim()
    assert table.hot_partitions() == [ALL[1:]]


@pytest.mark.parametrize("moved", [False, True])
def test_nothing_to_trim(table, moved):
    if moved:
        table.move("2025-01-01")
    assert ("freed nothing" if moved else "not published") in table.trim(fails=not moved)
    assert table.hot_partitions() == [ALL] * 2
