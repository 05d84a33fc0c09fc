"""What `check`, `move` and the first trim look at: TTLs, storage, the log and readers."""

import re

import pytest

from hybridproxy.config.load import load
from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import PASSWORD, Tiering
from tests.support.native import driver
from tests.support.programs import ROOT
from tests.support.proxy import NATIVE, proxy, run, write_config
from tests.support.query_log import flush_log
from tests.support.stack import account

TIMES = "day Date, at DateTime('Asia/Tokyo'), ms UInt64, days UInt8"
RECENT = "SELECT today() - number AS day, day + INTERVAL 9 HOUR AS at, at::UInt64 * 1000, 9 FROM numbers(9)"  # noqa: E501


def check(table):
    return run("check", "--config", table.path)


@pytest.mark.parametrize(
    ("ttl", "key", "period"),
    [
        ("day + INTERVAL 12 MONTH", "day", "1 year"),
        ("addWeeks(at, 6) DELETE, day + 1 RECOMPRESS CODEC(ZSTD)", "day", "42 days"),
        ("at + toIntervalSecond(1296000 + 43200)", "at", "372 hours"),
        ("toDateTime(ms / 1000) + INTERVAL 1 QUARTER", "ms", "3 months"),
        ("day + toIntervalDay(days)", "day", None),
        ("toStartOfMonth(day) + INTERVAL 1 YEAR", "day", None),
        ("day + 90 WHERE days = 1", "day", None),
    ],
)
def test_init_derives_keep_total_from_the_ttl_where_one_can_match(tiering, ttl, key, period):
    table = tiering(columns=TIMES, engine=f"MergeTree ORDER BY day TTL {ttl}", cluster="")
    table.fill(RECENT).path = table.folder / f"{table.stem}.yaml"
    options = ["--in-place", "--column", key, "--url", table.nodes[0].url, "-c", table.path]
    assert run("init", table.hot, *options).returncode == 0
    assert [each.keep_total for each in load(table.path).tables.values()] == [period]
    checked = check(table)
    assert checked.returncode == (0 if period else 1), checked.stderr
    assert period or f"ALTER TABLE {table.local} REMOVE TTL" in checked.stderr


@pytest.mark.slow
def test_rows_move_only_back_while_a_ttl_and_keep_total_disagree(tiering):
    table = tiering(columns=TIMES, engine="MergeTree ORDER BY day", cluster="").fill(RECENT)
    earlier, today = table.sql("SELECT today() - 5, today()").split()
    table.move(today)
    table.sql(
        f"ALTER TABLE {table.local} MODIFY TTL at + INTERVAL 1 YEAR",
        materialize_ttl_after_modify="0",
    )
    assert "write `keep_total: 1 year`" in table.move(today, fails=True)
    table.move(earlier)
    table.table_keys = {"keep_total": "2 days"}
    table.path = write_config(table.config(), table.folder)
    assert "but keep_total is 2 days" in table.run("maintain", fails=True)
    table.assert_right()
    table.table_keys = {"keep_total": "12 months"}
    table.path = write_config(table.config(), table.folder)
    table.move(today)
    table.insert("(today() - 100, now(), 0, 0)")  # the TTL would let it outlive keep_total
    assert "no keep_total deletes the same ones" in table.move(today, fails=True)


def test_check_fails_on_a_warehouse_that_clickhouse_cannot_read(tiering, tmp_path):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/c.db", "warehouse": f"{tmp_path}/w"}
    checked = check(tiering(cluster="", catalog=catalog))
    assert (checked.returncode, "cannot read a file" in checked.stderr) == (1, True), checked.stderr
    assert list(tmp_path.rglob("*.parquet")) == []


@pytest.mark.slow
def test_check_asks_for_the_query_log_of_a_table_in_place(tmp_path):
    rights = "SELECT, INSERT, ALTER, CREATE, DROP ON db.*", "CREATE TEMPORARY TABLE, FILE ON *.*"
    readable = "row_policies", "grants", "role_grants", "functions", "parts", "mutations"
    system = [f"SELECT ON system.{name}" for name in readable]
    [node] = shards(
        tmp_path, 1, users=account("narrow", *rights, *system, "SYSTEM FLUSH LOGS ON *.*")
    )
    with running([node]):
        node.sql("CREATE DATABASE db")
        upstream = {"url": node.url, "user": "narrow", "password": "narrow"}
        table = Tiering(
            [node], "t", cluster="", in_place=True, keys={"upstream": upstream}
        ).create()
        checked = check(table)
    assert checked.returncode == 1
    assert "GRANT SELECT ON system.query_log TO narrow" in checked.stderr, checked.stderr


@pytest.mark.parametrize(
    ("statement", "shard", "headers", "named"),
    [
        ("SELECT count() FROM {local}", 1, {}, True),
        ("SELECT min(day) FROM {local}", 0, {}, True),
        ("SELECT sum(id) FROM {hot}", 0, {"X-Forwarded-For": "192.0.2.1"}, True),
        ("INSERT INTO {plain} SELECT * FROM {local} WHERE id = 1", 0, {}, True),
        ("SELECT sum(id) FROM {hot} WHERE day >= '2025-04-01'", 0, {}, False),
        ("INSERT INTO {local} VALUES ('2025-01-01', 1, '')", 0, {}, False),
    ],
)
def test_which_direct_readers_are_named(tiering, statement, shard, headers, named):
    table = tiering().fill()
    reply = table.nodes[shard].request(statement.format(**vars(table)), headers=headers)
    assert reply.status == 200, reply.text
    said = table.move("2025-03-01", "--dry-run")
    assert ("account default read" in said, "account keeper" in said) == (named, False), said


@pytest.mark.slow
def test_the_first_trim_names_the_proxys_account_and_stops_for_a_dictionary(tiering):
    table = tiering(in_place=True, minds_readers=True).fill()
    with proxy(table.config() | NATIVE, table.folder) as hybrid, driver(hybrid) as client:
        hybrid.sql(f"SELECT sum(id) FROM {table.name}", query_id=table.stem)
        client.execute(f"SELECT sum(id) FROM {table.name}")
    table.sql(f"SELECT sum(id) FROM {table.view}")
    table.move("2025-03-01")
    dictionary = f"db.{table.stem}_ids"
    table.sql(
        f"CREATE DICTIONARY {dictionary} (id UInt64) PRIMARY KEY id LAYOUT(HASHED()) LIFETIME(0) "
        f"SOURCE(CLICKHOUSE(QUERY 'SELECT id FROM {table.local}'))"
    )
    said = table.trim(fails=True)
    assert (f"dictionary {dictionary} reads" in said, "account" in said) == (True, False), said
    table.sql(f"DROP DICTIONARY {dictionary}")
    table.sql(f"SELECT count() FROM {table.hot}", user="keeper", password=PASSWORD)
    assert "account keeper read" in table.trim()
    assert table.hot_partitions() == [["202503", "202504"]] * 2


@pytest.mark.slow
def test_init_of_a_database_and_check_need_only_the_documented_grants(tmp_path):
    listed = re.findall(r"GRANT (.+) TO hybridproxy;", (ROOT / "docs/grants.md").read_text())
    [node] = shards(tmp_path, 1, users=account("hybridproxy", *listed))
    options = {"env": {"CLICKHOUSE_PASSWORD": "hybridproxy"}, "cwd": tmp_path}
    with running([node]):
        node.sql("CREATE DATABASE db")
        for name, ttl in [("kept", ""), ("expiring", "TTL day + 90"), ("odd", "TTL day WHERE 1")]:
            node.sql(f"CREATE TABLE db.{name} (day Date) ENGINE = MergeTree ORDER BY day {ttl}")
        account_options = ["--url", node.url, "--user", "hybridproxy"]
        warehouse = f"file://{node.folder}/warehouse"
        done = run("init", "db", *account_options, "--warehouse", warehouse, **options)
        assert done.returncode == 0, done.stderr
        assert "db.expiring, by day, with keep_total: 90 days" in done.stdout
        assert "db.odd: it has a TTL" in done.stdout
        flush_log(node)
        checked = run("check", **options)
        assert (checked.returncode, checked.stderr) == (0, "")
