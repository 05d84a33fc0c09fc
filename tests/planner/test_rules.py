"""Rules decide by what a query computes, whatever its text happens to spell."""

from dataclasses import replace

import pytest

from hybridproxy.model import (
    Column,
    DataFile,
    DerivedTable,
    HybridTable,
    Segment,
    Snapshot,
    TableName,
)
from hybridproxy.planner.context import Context
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.planner import Planner
from hybridproxy.planner.probes import Probes

NAME = TableName("db", "t")
COLUMNS = (
    Column("id", "UInt32"),
    Column("tag", "LowCardinality(String)"),
    Column("dice", "UInt32", "ALIAS", "rand()"),
    Column("throws", "Array(UInt32)", "ALIAS", "[rand()]"),
)
HOT = Segment("hot", "id >= 100", TableName("db", "hot"), direct=True, engine="MergeTree")
COLD = Segment("cold", "id < 100", TableName("db", "cold"), metadata_location="v1.json")
ROLLUP = DerivedTable("by_tag", TableName("db", "rollup"), ("tag",), ("count()", "uniq(id)"))
AGGREGATES = ("count", "sum", "uniq", "uniqExact")
FUNCTIONS = Functions([(name, "", 1, name in AGGREGATES, 1) for name in (*AGGREGATES, "rand")])


def plan(sql, cold=COLD, **context):
    table = HybridTable(NAME, COLUMNS, (HOT, cold), "1")
    snapshots = {(NAME, "cold"): Snapshot(cold.metadata_location, (DataFile("a", 10, 100),))}
    full = Context({NAME: table}, FUNCTIONS, snapshots=snapshots, database="db", **context)
    return Planner(sql, full).plan(Probes(lambda _: None))


@pytest.mark.parametrize(
    ("item", "kind"),
    [
        ("uniqExact(id)", "union"),
        ("count(DISTINCT id)", "union"),
        ("uniq(id)", "pushdown"),
        ("countIf(tag = 'uniqExact')", "pushdown"),
    ],
)
def test_exact_sets_are_not_built_twice_on_one_server(item, kind):
    assert plan(f"SELECT {item} AS n FROM t").kind == kind


@pytest.mark.parametrize(
    ("sql", "is_cached"),
    [
        ("SELECT uniq(id) AS n FROM t GROUP BY tag", True),
        ("SELECT count() AS n FROM t GROUP BY tag", False),
        ("SELECT count() AS n FROM t WHERE tag != 'MergeState' GROUP BY tag", False),
    ],
)
def test_only_a_rollups_states_are_worth_caching(sql, is_cached):
    cold = replace(COLD, derived_tables=(ROLLUP,))
    found = plan(sql, cold, caching=True, summarized=frozenset([NAME]))
    assert "`db`.`rollup`" in found.statement
    assert bool(found.reuse) == is_cached


@pytest.mark.parametrize(
    ("sql", "policy", "is_cached"),
    [
        ("SELECT sum(id) AS n FROM t", "", True),
        ("SELECT sum(dice) AS n FROM t", "", False),
        ("SELECT sum(id) AS n FROM t WHERE dice > 3", "", False),
        ("SELECT id FROM t ORDER BY dice LIMIT 3", "", False),
        ("SELECT sum(id) AS n FROM t", "dice > 3", False),
        ("SELECT sum(id) AS n FROM t ARRAY JOIN throws", "", False),
    ],
)
def test_a_branch_that_reads_a_volatile_alias_is_not_cached(sql, policy, is_cached):
    found = plan(sql, caching=True, policies={NAME: policy} if policy else {})
    assert found.kind == "pushdown"
    assert bool(found.reuse) == is_cached


def plan_with_late_rows(sql, restriction):
    late = replace(HOT, name="cold-late", where=COLD.where, late=True, restriction=restriction)
    table = HybridTable(NAME, COLUMNS, (HOT, COLD, late), "1")
    context = Context({NAME: table}, FUNCTIONS, database="db")
    return Planner(sql, context).plan(Probes(lambda _: None)).statement.replace("`", "")


def test_late_rows_share_the_hot_branch_once_the_exported_ones_are_gone():
    statement = plan_with_late_rows("SELECT count() AS n FROM t", restriction="")
    assert statement.count("db.hot") == 1
    assert "db.hot AS t WHERE (1)" in statement


def test_no_alias_can_stand_in_for_the_block_number_that_tells_late_rows():
    statement = plan_with_late_rows("SELECT id AS _block_number FROM t", "_block_number > 41")
    assert statement.count("db.hot") == 2
    assert "(t._block_number > 41)" in statement


def stored(location="v1.json", columns=0):
    types = {"id": "Int64", "tag": "String"} | {f"c{n}": "Int64" for n in range(columns)}
    return replace(
        COLD, metadata_location=location, stored=types, underlying=(TableName("db", "source"),)
    )


def lake_branch(sql, cold, **context):
    statement = plan(sql, cold, summarized=frozenset([NAME]), **context).statement
    return statement.replace("`", "").rpartition("UNION ALL")[2]


@pytest.mark.parametrize(
    ("sql", "columns", "relation"),
    [
        ("SELECT tag FROM t ORDER BY id LIMIT 3", 0, "db.source"),
        ("SELECT DISTINCT tag FROM t", 0, "db.source"),
        ("SELECT tag FROM t WHERE tag != 'a'", 0, "db.cold"),
        ("SELECT tag FROM t WHERE tag != 'a'", 100, "db.source"),
        ("SELECT dice FROM t LIMIT 3", 100, "db.cold"),
    ],
)
def test_a_branch_passes_the_typed_view(sql, columns, relation):
    assert f" FROM {relation} " in lake_branch(sql, stored(columns=columns))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count() AS n FROM t WHERE tag = 'a'",
        "SELECT tag FROM t WHERE id = 7",
        "SELECT tag, count() OVER () AS n FROM t",
    ],
)
def test_a_lake_on_s3_is_read_with_settings_of_its_own(sql):
    on_s3, cache = stored("s3://lake/v1.json"), {"filesystem_cache": "it's"}
    branch = lake_branch(sql, on_s3, **cache)
    assert "remote_read_min_bytes_for_seek = 1048576" in branch
    assert "filesystem_cache_name = 'it\\'s'" in branch
    assert "filesystem_cache_name" not in lake_branch(sql, stored(), **cache)
    chosen = {"remote_read_min_bytes_for_seek": "7"}
    assert "remote_read_min_bytes_for_seek" not in lake_branch(sql, on_s3, settings=chosen)
