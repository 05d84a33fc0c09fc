"""Late rows, deletes, upkeep and the way out. The manual's recipes are run here."""

import os
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybridproxy.embedded.node import wait_until
from tests.mover.mortal import Mortal
from tests.mover.tiering import STEADY
from tests.support.duck import duck
from tests.support.programs import ROOT
from tests.support.proxy import proxy, run, write_config

FINGERPRINT = "SELECT count(), sum(cityHash64(*)) FROM {}"


def recipe(table, title):
    """Run the commands and statements under a heading of docs/history.md."""
    section = (ROOT / "docs/history.md").read_text().partition(f"### {title}\n")[2].split("\n#")[0]
    blocks = re.findall(r"```(sh|sql)\n(.*?)```", section, re.DOTALL)
    assert blocks
    for kind, text in blocks:
        for line in text.replace("user_id", "id").strip().splitlines() if kind == "sh" else ():
            _, verb, _, *words = shlex.split(line, comments=True)
            table.run(verb, *words)
        if kind == "sql":
            text = text.replace("db.events_", f"db.{table.stem}_").replace("db.events", table.hot)
            for statement in text.strip().removesuffix(";").split(";"):
                table.sql(statement)


def with_a_view(table):
    """Gives a query for the number of rows that a materialized view has been fed since."""
    feed = f"db.{table.stem}_feed"
    table.sql(f"CREATE MATERIALIZED VIEW {feed} ENGINE = Memory AS SELECT id FROM {table.hot}")
    return f"SELECT count() FROM {feed}"


def duckdb_rows(table):
    metadata = table.iceberg().metadata_location.removeprefix("file://")
    return duck().execute("SELECT count(*), sum(id) FROM iceberg_scan(?)", [metadata]).fetchone()


def cold_rows(table, before):
    counted = table.sql(f"SELECT count(), sum(id) FROM {table.plain} WHERE day < '{before}'")
    return tuple(map(int, counted.split()))


@pytest.mark.slow
def test_a_late_row_is_seen_at_once_and_exactly_once_while_it_moves(tiering):
    table = tiering(keys={"trim_grace": "2s"}).fill()
    table.move("2025-02-01")
    table.trim()
    table.move("2025-03-15")
    queries = [
        FINGERPRINT,
        "SELECT count(), min(day) FROM {} WHERE day < '2025-03-10'",
        "SELECT * FROM {} WHERE day < '2025-03-15' ORDER BY day DESC, id DESC LIMIT 2",
    ]
    with proxy(table.config(), table.folder) as hybrid:
        for values in (
            "('2025-04-02', 1, 'hot')",
            "('2025-01-05', 41, '41'), ('2019-01-01', 0, '')",
            "('2025-03-01', 591, '591'), ('2025-03-14', 9999, 'last')",
        ):
            table.insert(values)
            for query in queries * 2:
                assert hybrid.sql(query.format(table.name)) == table.sql(query.format(table.plain))
            table.assert_right()
        with table.busy(hybrid):
            assert "4 late rows" in table.move("2025-04-01")
            table.trim()

        def segments():
            return hybrid.request(FINGERPRINT.format(table.name)).headers["x-hybrid-segments"]

        wait_until(lambda: segments() == "hot,cold", "the late branch to be left out")
    table.assert_right()


@pytest.mark.slow
def test_after_an_edit_back_the_late_branch_is_read_only_for_late_rows(tiering):
    table = tiering(keys=STEADY).fill()
    table.move("2025-04-01")
    query = FINGERPRINT + " WHERE day = '2025-03-15'"
    with proxy(table.config(), table.folder) as hybrid:

        def segments(sql):
            reply = hybrid.request(sql.format(table.name))
            assert reply.text == table.sql(sql.format(table.plain))
            return reply.headers["x-hybrid-segments"]

        wait_until(lambda: segments(query) == "cold", "the move")
        hybrid.config.write_text(hybrid.config.read_text().replace("2025-01-01", "2025-03-01"))
        wait_until(lambda: segments(query) == "hot", "the edit")
        wait_until(lambda: segments(FINGERPRINT) == "hot,cold", "the late branch to be left out")
        table.insert("('2025-02-10', 4242, 'late')")
        assert segments(FINGERPRINT) == "hot,cold,cold-late"


@pytest.mark.slow
def test_erase_one_user(tiering):
    table = tiering().fill()
    table.insert("('2025-02-10', 42, 'secret'), ('2025-04-10', 42, 'secret')")
    table.move("2025-02-01")
    table.trim()
    table.move("2025-03-01")
    untouched = {
        path for path in table.data_files() if 42 not in pq.read_table(path)["id"].to_pylist()
    }
    recipe(table, "Erase one user")
    table.sql(f"DELETE FROM {table.plain} WHERE id = 42")
    table.assert_right()
    assert untouched <= set(table.data_files())
    assert all(42 not in pq.read_table(path)["id"].to_pylist() for path in table.stored_files())
    assert duckdb_rows(table) == cold_rows(table, "2025-03-01")
    ours = f"table = '{table.stem}_local'"
    old = f"SELECT count() FROM system.parts WHERE {ours} AND NOT active AND rows"
    assert [node.sql(old) for node in table.shards] == ["0\n"] * 2
    assert "old_parts_lifetime" not in table.sql(f"SHOW CREATE {table.local}")
    table.trim()


@pytest.mark.slow
def test_backfill_history(tiering):
    table = tiering(cluster="", in_place=True).fill()
    archive = f"db.{table.stem}_archive"
    table.sql(
        f"CREATE TABLE {archive} ENGINE = Memory AS FROM {table.plain} "
        "SELECT day - 900 AS day, id, note"
    )
    table.move("2025-07-01")
    fed = with_a_view(table)
    recipe(table, "Backfill older history")
    table.sql(f"INSERT INTO {table.plain} SELECT * FROM {archive}")
    table.assert_right()
    assert (table.hot_partitions(), table.sql(fed)) == ([[]], "0\n")


@pytest.mark.slow
def test_adopt_an_iceberg_table(tiering):
    table = tiering(cluster="").fill()
    select = (
        f"SELECT toDate32(day) AS day, toInt64(id) AS id, note FROM {table.plain} WHERE id < 700"
    )
    rows = pa.ipc.open_stream(
        table.nodes[0].request(f"{select} FORMAT ArrowStream").body
    ).read_all()
    table.open_catalog().create_namespace_if_not_exists("lake")
    table.open_catalog().create_table(f"lake.{table.stem}", rows.schema).append(rows)
    table.sql(f"DELETE FROM {table.local} WHERE day < '2025-02-10'")
    recipe(table, "Adopt an existing Iceberg table")
    table.assert_right()
    assert table.iceberg().scan().count() == 1200


@pytest.mark.slow
def test_leave(tiering):
    table = tiering(
        columns="day Date, id UInt64, note String, twice UInt64 MATERIALIZED id * 2"
    ).fill()
    table.sql(
        f"CREATE OR REPLACE TABLE {table.hot} AS {table.local} "
        f"ENGINE = Distributed(main, db, {table.stem}_local, id)"
    )
    for node in table.shards:
        node.sql(
            f"CREATE MATERIALIZED VIEW db.{table.stem}_feed ENGINE = Memory AS "
            f"FROM {table.local} SELECT id"
        )
    placed = [node.sql(FINGERPRINT.format(table.local)) for node in table.shards]
    table.move("2025-03-15")
    table.trim()
    assert "730 rows lie in" in table.run("remove", fails=True)
    assert Mortal(table, "move", "hot_from", "1970-01-01", at="MOVE+PARTITION").wait() <= 0
    recipe(table, "Leave")
    assert [node.sql(FINGERPRINT.format(table.local)) for node in table.shards] == placed
    assert [node.sql(f"SELECT count() FROM db.{table.stem}_feed") for node in table.shards] == [
        "0\n"
    ] * 2
    left = table.sql(f"SHOW TABLES FROM db LIKE '{table.stem}%'").replace(table.stem, "").split()
    assert left == ["_feed", "_hot", "_local", "_plain"]


@pytest.mark.slow
def test_remove_works_without_the_entry_and_prints_it_where_rows_must_come_back(tiering):
    table = tiering(cluster="", in_place=True).fill()
    table.move("2025-02-01")
    table.trim()
    table.keys = {"tables": {}}
    table.path = write_config(table.config(), table.folder)
    bare = table.path.read_text()
    table.path.write_text(bare.replace("lake:", "pond:"))
    assert "its catalog lake is not in the file" in table.run("remove", fails=True)
    table.path.write_text(bare)
    said = table.run("remove", "--dry-run", fails=True)
    entry, advice = said.partition("under tables:\n")[2].split("Bring them back first: ")
    table.path.write_text(bare.replace("tables: {}\n", f"tables:\n{entry}"))
    assert run(*shlex.split(advice)[1:]).returncode == 0
    table.path.write_text(bare)
    assert "Take its entry out" not in table.run("remove")
    assert table.rows(table.hot) == table.rows(table.plain)
    assert table.sql(f"SHOW TABLES FROM db LIKE '{table.stem}%all'") == ""


@pytest.mark.slow
def test_on_a_terminal_delete_shows_the_count_and_asks(settled):
    words = settled.arguments(["delete", "--where", "id < 15 AND day < today"])
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"\n")
    done = run(*words, stdin=terminal, fork=False)
    os.close(keyboard)
    os.close(terminal)
    assert (done.returncode, "Delete 15 rows? [y/N]" in done.stderr) == (1, True), done.stderr
    settled.assert_right()


def test_a_users_function_is_judged_by_its_body(settled):
    settled.sql("CREATE FUNCTION IF NOT EXISTS dice AS (n) -> rand() % n")
    settled.sql("CREATE FUNCTION IF NOT EXISTS half AS (n) -> intDiv(n, 2)")
    assert "calls dice()" in settled.run("delete", "--where", "dice(6) = 1", fails=True)
    where = "half(id) IN (SELECT max(arrayJoin([1, 2]))) AND day < CURRENT_DATE"
    assert "would delete 2 rows" in settled.run("delete", "--where", where, "--dry-run")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("id = 1; DROP TABLE x", "not one expression"),
        ("1) OR (1", "not one expression"),
        ("idd = 1", "idd"),
        ("note", "refuses --where"),
        ("RAND() % 2 = 0", "other rows in each segment"),
        ("id IN (SELECT `rand32`())", "other rows in each segment"),
        ("note != current_user", "other rows in each segment"),
        ("id IN (SELECT max(id) FROM {name})", "which the delete changes"),
    ],
)
def test_a_predicate_that_makes_no_sense_changes_nothing(settled, where, message):
    before = settled.iceberg().metadata_location
    assert message in settled.run("delete", "--where", where.format(name=settled.name), fails=True)
    assert settled.iceberg().metadata_location == before
    settled.assert_right()


@pytest.mark.slow
def test_serve_compacts_removes_old_rows_and_expires_snapshots(tiering, nodes):
    # The test and the proxy must count their 90 days from the same one.
    stays_today = "SELECT toDate(now() + 180) = today()"
    wait_until(lambda: nodes[0].sql(stays_today) == "1\n", "midnight to pass", 200)
    table = tiering(cluster="", start="2001-01-01").fill(
        "SELECT today() - number, number, '' FROM numbers(200)"
    )
    mark = table.sql("SELECT today() - 20").strip()
    for late in range(2):
        table.insert(f"(today() - 40, {late}, 'late')")
        table.move(mark)
    table.trim()
    with table.iceberg().update_schema() as update:
        update.add_column("theirs", table.iceberg().schema().find_type("note"))
    row = table.iceberg().scan("id = 40").to_arrow()
    table.iceberg().overwrite(
        row.set_column(3, row.field(3), pa.array(["kept"], row.field(3).type)), "id = 40"
    )
    table.table_keys, table.keys, table.start = (
        {"keep_total": "90 days", "keep_snapshots": "1s"},
        {"move_interval": "1s"},
        mark,
    )
    table.sql(f"DELETE FROM {table.plain} WHERE day < today() - 90")
    months = int(
        table.sql(f"SELECT uniqExact(toYYYYMM(day)) FROM {table.plain} WHERE day < '{mark}'")
    )
    with proxy(table.config(), table.folder):
        wait_until(lambda: len(table.stored_files()) == months, "upkeep")
    table.assert_right()
    assert duckdb_rows(table) == cold_rows(table, mark)
    assert table.iceberg().scan("theirs = 'kept'").count() == 1


@pytest.mark.slow
def test_maintain_spares_what_a_tag_holds_and_a_catalog_that_does_its_own_upkeep(tiering):
    table = tiering(cluster="", table_keys={"keep_snapshots": "0s", "catalog_upkeep": True}).fill()
    for value in ("2025-01-10", "2025-01-20"):
        table.move(value)
    assert "compacted 0 files, expired 0" in table.run("maintain")
    lake, tagged = table.iceberg(), table.data_files()
    lake.manage_snapshots().create_tag(lake.current_snapshot().snapshot_id, "audit").commit()
    table.path.write_text(
        table.path.read_text().replace("catalog_upkeep: true", "catalog_upkeep: false")
    )
    assert "compacted 2 files" in table.run("maintain")
    assert "keeps older snapshots for audit" in table.run(
        "delete", "--where", "id = 9999", "--erase"
    )
    assert all(path.exists() for path in tagged)


def test_keep_total_shorter_than_keep_hot_fails_the_check(tiering):
    table = tiering(table_keys={"keep_hot": "3 months", "keep_total": "60 days"})
    assert "shorter than keep_hot" in run("check", "--config", table.path).stderr
