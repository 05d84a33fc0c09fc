"""`hybridproxy trial`, on queries that real servers have logged."""

import json

import pyarrow as pa
import pytest
from click.testing import CliRunner

from hybridproxy.cli import main
from hybridproxy.embedded.node import wait_until
from tests.mover.tiering import STEADY
from tests.support import native
from tests.support.background import repeating
from tests.support.proxy import proxy

COLUMNS = "day Date, id UInt64, n Int64, note String"
ROWS = (
    "SELECT toDate('2025-01-01') + intDiv(number, 10), number, number % 7 + 1, "
    "concat('secret', toString(number % 5)) FROM numbers(1200)"
)
BY_MONTH = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"
TOTAL = "SELECT count(), sum(n) FROM $T"
TOP = "SELECT note, sum(n) AS total, any(id) FROM $T GROUP BY note ORDER BY total DESC LIMIT 3"
RECENT = "SELECT max(id) FROM $T WHERE day >= '2025-04-01'"


def made(tiering, engine="MergeTree", **options):
    options = {"cluster": "", "in_place": True, "keys": STEADY, **options}
    return tiering(columns=COLUMNS, engine=f"{engine} {BY_MONTH}", **options).fill(ROWS)


def ask(table, *queries, **params):
    for query in queries:
        table.sql(query.replace("$T", table.hot), **params)


def attempt(table, *options):
    table.flush_log()
    return CliRunner().invoke(main, table.arguments(["trial", *options]), catch_exceptions=False)


def trial(table, *options, differs=False):
    done = attempt(table, "--json", *options)
    assert done.exit_code == int(differs), done.output
    assert "secret" not in done.output
    return json.loads(done.stdout)


def finding(found, part):
    [one] = [each for each in found["queries"] if part in each["query"]]
    return one


def outcomes(found, *parts):
    return [finding(found, part)["outcome"] for part in parts]


def plant(table, where="id = 400"):
    """Another engine changes a value of one row in the lake, and leaves the count as it is."""
    lake = table.iceberg()
    rows = lake.scan(row_filter=where).to_arrow()
    at = rows.column_names.index("n")
    changed = rows.set_column(at, rows.field(at), pa.array([1000] * len(rows), rows.field(at).type))
    lake.overwrite(changed, overwrite_filter=where)


def everything(table):
    """All that a trial must leave as it is."""
    objects = f"SELECT create_table_query FROM system.tables WHERE name LIKE '{table.stem}%'"
    return (
        sorted(table.sql(objects).splitlines()),
        table.iceberg().metadata_location,
        table.path.read_text(),
        table.sql(f"SELECT count() FROM {table.hot}", log_queries="0"),
    )


def test_a_difference_that_was_planted_in_the_lake_is_reported(tiering):
    table = made(tiering)
    ask(table, TOTAL, TOTAL, TOP, RECENT)
    table.move("2025-03-01")
    plant(table)
    table.publish()
    done = attempt(table)
    assert done.exit_code == 1, done.output
    rows = [line.split()[:3] for line in done.stdout.splitlines() if " ms " in line]
    assert rows == [["1", "2", "DIFFERENT"], ["2", "1", "equal"], ["3", "1", "DIFFERENT"]]
    assert "other values stand in 1 of 1 rows" in done.stdout
    assert "partition 202502 are not those that moved" in done.stdout
    assert "Verdict: do not trim" in done.stdout
    assert "secret" not in done.output and "2025-04-01" not in done.output


@pytest.mark.slow
def test_a_difference_that_no_query_and_no_view_has_met_is_reported(tiering):
    table = made(tiering)
    ask(table, RECENT)
    table.move("2025-03-01")
    lake = table.iceberg()
    lake.append(lake.scan(row_filter="id = 7").to_arrow())
    before = everything(table)
    found = trial(table, differs=True)
    assert outcomes(found, "max(id)") == ["equal"]
    assert found["moved_rows"]["outcome"] == "different" and "202501" in found["moved_rows"]["note"]
    assert "views do not read yet" in found["notes"][0]
    assert everything(table) == before


@pytest.mark.slow
def test_it_replays_what_once_succeeded_as_it_was_asked_and_changes_nothing(tiering):
    table = made(tiering)
    bare = table.hot.removeprefix("db.")
    assert "nothing has moved" in attempt(table).stderr
    table.sql(f"CREATE VIEW {table.name}_over AS SELECT note, n FROM {table.hot}")
    for number in range(3):
        ask(table, f"SELECT note, avg(n / 3) FROM $T WHERE id > {number} GROUP BY note FORMAT JSON")
    ask(
        table,
        "SELECT uniqExact(id) FROM {t:Identifier} WHERE note != {s:String}",
        database="db",
        param_t=bare,
        param_s="secret1",
    )
    # It succeeds only under its setting.
    is_set = "SELECT throwIf(sum(n) IS NOT NULL) FROM $T WHERE id = 5000"
    ask(table, is_set, aggregate_functions_null_for_empty="1")
    with native.driver(table.nodes[0]) as client:
        client.execute(f"SELECT min(note) FROM {table.hot} SETTINGS max_threads = 64")
    ask(
        table,
        "SELECT max(n) FROM $T_over",
        "SELECT id FROM $T ORDER BY rand() LIMIT 20",
        "SELECT groupArray(id), count() FROM (SELECT id FROM $T ORDER BY n LIMIT 900)",
        "SELECT min(id) FROM merge(db, '^" + bare + "$')",
        f"SELECT min(day) FROM $T, url('{table.nodes[0].url}/ping', LineAsString) AS u",
        "INSERT INTO $T SELECT * FROM $T WHERE id = 5000",
    )
    assert table.nodes[0].request(f"SELECT throwIf(n = 7) FROM {table.hot}").status != 200
    table.move("2025-03-01")
    ask(table, "ALTER TABLE $T DELETE WHERE id = 1199 SETTINGS mutations_sync = 1")
    before = everything(table)

    found = trial(table, "--threads", "1", differs=True)
    assert everything(table) == before
    assert len(found["queries"]) == 9
    first = found["queries"][0]
    assert first["query"].startswith(f"SELECT note, avg(n / ?) FROM {table.hot} WHERE id > ? GROUP")
    assert (first["runs"], first["outcome"], first["plan"]) == (3, "equal", "pushdown")
    assert 0 < first["lake_bytes"] < 3 * sum(file.stat().st_size for file in table.data_files())
    assert min(first[f"{side}_seconds"] for side in ("real", "proxy")) > 0
    assert outcomes(found, "uniqExact", "throwIf", "min(note)", "max(n)") == ["equal"] * 4
    assert outcomes(found, "rand()", "merge(", "url(") == ["no one answer", "fails", "not compared"]
    assert finding(found, "groupArray")["outcome"] in ("equal", "no one answer")
    assert "it is read through merge()" in finding(found, "merge(")["note"]
    assert found["moved_rows"]["rows"] == 590 and found["moved_rows"]["outcome"] == "equal"
    named = "\n".join(found["round_the_proxy"])
    assert f"view {table.name}_over reads" in named and "account default read those rows" in named

    table.flush_log()
    replays = table.sql(
        "SELECT DISTINCT query_kind, Settings['readonly'], Settings['max_threads'], "
        "position(query, 'url(') FROM system.query_log WHERE query_kind = 'Select' "
        f"AND log_comment LIKE 'hybridproxy trial %' AND has(tables, '{table.hot}')"
    )
    assert replays == "Select\t2\t1\t0\n"


@pytest.mark.slow
def test_the_limits_on_time(tiering):
    table = made(tiering)
    slow = "SELECT count() FROM $T WHERE id = 1 AND NOT sleep({})"
    ask(table, slow.format(0.01), slow.format(0.6), TOTAL)
    table.move("2025-03-01")
    found = trial(table, "--query-time", "500ms", "--shapes", "1")
    assert "takes longer than --query-time" in finding(found, "sleep")["note"]
    assert found["shapes_left_out"] == 1
    done = attempt(table, "--time", "1ms")
    assert done.exit_code == 0 and done.stdout.count("The time was up.") == 3
    assert "Verdict: none" in done.stdout
    assert attempt(table, "--time", "soon").exit_code == 2


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "own name"])
def test_queries_of_every_shard_and_of_the_proxys_callers(tiering, in_place):
    table = made(tiering, cluster="main", in_place=in_place)
    engine = f"Distributed(main, db, {table.stem}_local)"
    table.nodes[1].sql(f"CREATE TABLE {table.hot} AS {table.local} ENGINE = {engine}")
    table.nodes[1].sql(TOP.replace("$T", table.hot))
    ask(table, TOTAL, "SELECT uniqExact($T.id) FROM $T")
    table.move("2025-03-01")
    old = (
        f"SELECT note, min(n)\nFROM {table.name} -- secret\nWHERE day < '2025-02-20' GROUP BY note"
    )
    with proxy(table.config(), table.folder) as hybrid:
        asked = []

        def is_remembered():
            asked.append(hybrid.request(old))
            return asked[-1].headers["x-hybrid-cache"] == "hit"

        wait_until(is_remembered, "the cache")
    found = trial(table)
    assert len(found["queries"]) == 4
    assert outcomes(found, "count()", "uniqExact", "min(n)") == ["equal"] * 3
    assert finding(found, "any(id)")["outcome"] in ("equal", "no one answer")
    assert finding(found, "min(n)")["runs"] == len(asked)
    plant(table)
    table.publish()
    found = trial(table, differs=True)
    assert outcomes(found, "count()", "any(id)", "uniqExact") == ["different", "different", "equal"]


@pytest.mark.slow
def test_a_table_that_is_partly_trimmed(tiering):
    table = made(tiering, keys={})
    table.sql(f"CREATE VIEW {table.name}_over AS SELECT note, n FROM {table.hot}")
    filtered = "SELECT avg(n) FROM $T AS e PREWHERE n > 1 OR id = 0 WHERE e.note != 'secret1'"
    ask(table, TOTAL, RECENT, filtered, "SELECT max(n) FROM $T_over")
    table.move("2025-02-05")
    table.trim()
    assert "no moved rows that wait" in attempt(table).stderr
    table.insert("('2025-01-05', 9000, 3, 'late')")
    table.move("2025-03-10")
    found = trial(table)
    assert [each["outcome"] for each in found["queries"]] == ["equal"] * 4
    assert (
        "still has" in finding(found, "count()")["note"] and not finding(found, "max(id)")["note"]
    )
    assert found["moved_rows"]["outcome"] == "equal"
    plant(table)
    table.publish()
    found = trial(table, differs=True)
    assert outcomes(found, "count()", "avg(n)", "max(n)") == ["different"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "cluster"),
    [("MergeTree", "main"), ("ReplacingMergeTree", ""), ("SummingMergeTree(n)", "")],
)
def test_writers_cause_no_difference_and_hide_none(tiering, engine, cluster):
    table = made(tiering, engine, cluster=cluster)
    table.on_shards(f"SYSTEM STOP MERGES {table.local}")
    table.insert("('2025-02-01', 310, 2, 'again')")  # it waits for a merge, if the engine has any
    ask(table, TOTAL)
    table.move("2025-03-01")
    table.on_shards(f"SYSTEM START MERGES {table.local}")

    def write(turn):
        rows = f"('2025-04-30', {5000 + turn}, 1, 'new'), ('2025-01-02', {5000 + turn}, 1, 'late')"
        table.shards[-1].sql(f"INSERT INTO {table.local} VALUES {rows}", async_insert="0")

    with repeating(write, 0.05):
        found = trial(table)
    assert finding(found, "count()")["outcome"] in ("equal", "no one answer")
    assert found["moved_rows"]["outcome"] == "equal"
    plant(table)
    table.publish()
    with repeating(write, 0.05):
        assert outcomes(trial(table, differs=True), "count()") == ["different"]
