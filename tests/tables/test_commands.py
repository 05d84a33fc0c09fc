"""check, status and init, and serve with a source gone."""

import json

import pytest

from hybridproxy.config.load import load
from hybridproxy.embedded.node import Endpoint
from tests.support.proxy import proxy, run
from tests.tables.lab import DAYS, WHOLE


def test_check_describes_a_good_file_and_creates_nothing(lab):
    lab.table("hot", rows=f"SELECT *, 1 AS added FROM ({DAYS})")
    lab.lake(lab.days("day < '2025-07-01'"))
    result = run("check", "--config", lab.file(lab.config(None, "2025/7/1")))
    assert (result.returncode, result.stderr) == (0, "")
    for line in (
        "w = 2025-07-01 (Date)",
        "id: Int64 is read as UInt64",
        "added: absent",
        "is good",
    ):
        assert line in result.stdout
    assert lab.sql("SHOW TABLES") == "hot\n"


@pytest.mark.parametrize(
    ("options", "line", "complaint"),
    [
        ({"cold": "clod"}, '"clod"', ".clod does not exist"),
        ({"cold": "remtoe('x', y, 'me', 'hush-hush')"}, "remtoe", "Unknown table function"),
        ({"cold": "(SELECT 1)"}, "SELECT", "write a table"),
        ({"cold": "system.one"}, "{", "it has no column day"),
        ({"value": "soon"}, '"soon"', "soon is not a Date"),
        ({"where": ("day >= {w}", "day <= {w}")}, "day <=", "overlap"),
        ({"derived": {"day": "toDate(id)"}}, "toDate(id)", "differs from toDate(id) in 2,140 rows"),
    ],
)
def test_check_points_at_the_fault(lab, options, line, complaint):
    lab.overlapping()
    path = lab.file(lab.config(**options))
    result = run("check", "--config", path)
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr and "hush" not in result.stderr
    assert line in path.read_text().splitlines()[int(result.stderr.split(":")[1]) - 1]


def test_commands_say_when_clickhouse_is_not_there(lab):
    path = lab.file(lab.config() | {"upstream": {"url": Endpoint().url}})
    for words in (["check"], ["status"], ["init", "db.events"]):
        result = run(*words, "--config", path)
        assert (result.returncode, "does not answer" in result.stderr) == (1, True)


def test_status_shows_desired_and_published_watermarks_and_sizes(lab):
    lab.table("hot", "day >= '2025-06-01'")
    lab.lake(lab.days("day < '2025-08-01'"))
    path = lab.file(lab.config(None, "2025-09-01"))
    assert "is not published yet" in run("status", "--config", path).stdout
    lab.publish(lab.config(None))
    (table,) = json.loads(run("status", "--json", "--config", path).stdout)["tables"]
    (watermark,), (hot, cold) = table["watermarks"], table["segments"]
    assert [watermark[key] for key in ("published", "wished", "state")] == [
        "2025-07-01",
        "2025-09-01",
        "held",
    ]
    assert [(s["rows"], s["served_rows"], s["first"]) for s in (hot, cold)] == [
        (2140, 1840, "2025-06-01"),
        (2120, 1810, "2025-01-01"),
    ]
    assert hot["bytes"] == int(
        lab.sql(
            "SELECT total_bytes FROM system.tables WHERE name = 'hot' AND database = database()"
        )
    )
    assert (table["name"], table["late_rows"], cold["bytes"] > 0) == (str(lab.name), 0, True)
    text = run("status", "--config", path).stdout
    assert table["holds"][0] in text and "2,140" in text
    assert "cannot move to 2025-09-01" in run("check", "--config", path).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "keys", "chosen", "oldest", "value"),
    [
        (
            "made DateTime, day Date",
            "PARTITION BY toYYYYMM(day) ORDER BY made",
            "day",
            "0, 0",
            "2025-01-01",
        ),
        (
            "day Date, `the time` DateTime64(3)",
            "ORDER BY `the time`",
            "the time",
            "0, '1950-01-01 00:00:00'",
            "2025-01-01",
        ),
        ("n UInt8, at Nullable(DateTime)", "ORDER BY n", "at", "0, 0), (0, NULL", "2025-01-01"),
        ("x UInt8, id Int32", "ORDER BY id", "id", "0, -2147483648", "5"),
    ],
)
def test_init_writes_a_file_that_serves_every_row_and_can_move(
    lab, columns, keys, chosen, oldest, value
):
    lab.sql(f"CREATE TABLE logs ({columns}) ENGINE = MergeTree {keys}")
    lab.sql(f"INSERT INTO logs VALUES ({oldest})")
    path, name = lab.folder / "hybrid.yaml", f"{lab.database}.logs_hybrid"
    result = run("init", f"{lab.database}.logs", "--url", lab.stack.initiator.url, "-c", path)
    assert f"tiered by {chosen}." in result.stdout, result.stderr
    assert run("check", "-c", path).returncode == 0
    moved = run("move", name, "hot_from", value, "-c", path)
    assert "1 row" in moved.stdout, moved.stderr
    assert lab.sql(f"SELECT * FROM (SELECT * FROM {name}) ORDER BY ALL") == lab.sql(
        "SELECT * FROM logs ORDER BY ALL"
    )


def test_init_adds_to_a_file_and_refuses_what_it_cannot_do(lab):
    lab.table("a_hot")
    lab.table("b")
    lab.sql("CREATE TABLE words (w String) ENGINE = MergeTree ORDER BY w")
    lab.sql("CREATE VIEW seen AS SELECT * FROM b")
    path = lab.folder / "hybrid.yaml"
    mine = f"version: 1  # mine\r\nupstream:\r\n    url: {lab.stack.initiator.url}\r\n"
    path.write_bytes(mine.encode())
    for table in ("a_hot", "b"):
        assert run("init", f"{lab.database}.{table}", "-c", path).returncode == 0
    assert {name.name for name in load(path).hybrid_tables} == {"a", "b_hybrid"}
    written = path.read_bytes()
    assert written.startswith(mine.encode())
    for words, complaint in [
        (["b"], "already"),
        (["b", "--name", "words"], "exists already"),
        (["nothing"], "does not exist"),
        (["seen"], "Give a MergeTree or Distributed table"),
        (["words"], "no date, time or integer column"),
    ]:
        result = run("init", f"{lab.database}.{words[0]}", *words[1:], "-c", path)
        assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr
    assert path.read_bytes() == written


def test_a_restart_with_a_segment_gone_serves_all_that_it_can(lab):
    """Altinity/ClickHouse#1347"""
    lab.overlapping()
    lab.table("whole")
    config = lab.config()
    lab.publish(config)
    config["tables"][f"{lab.database}.u"] = lab.config("whole")["tables"][str(lab.name)]
    lab.sql("DROP TABLE cold")
    with proxy(config, lab.folder) as hybrid:
        assert hybrid.sql(f"SELECT count(), sum(id) FROM {lab.database}.u") == WHOLE
        assert hybrid.sql(f"SELECT count() FROM {lab.name} WHERE day >= '2025-07-01'") == "1840\n"
        for endpoint in (hybrid, lab.stack.initiator):
            reply = endpoint.request(f"SELECT count() FROM {lab.name}")
            assert (reply.status != 200, f"{lab.database}.cold" in reply.text) == (True, True)
