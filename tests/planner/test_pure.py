"""The planner needs no server: it is given the definition, and the answers to its probes."""

import pytest

from hybridproxy.model import Column, HybridTable, Segment, TableName
from hybridproxy.planner.context import Context
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.planner import Planner
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Range
from hybridproxy.router.planning import MAX_STEPS
from hybridproxy.sql.budget import OverBudgetError, budget

NAME = TableName("db", "t")
SEGMENTS = tuple(
    Segment(name, where, TableName("db", name), direct=True, distributed=True, engine="MergeTree")
    for name, where in [("hot", "id >= 100"), ("cold", "id < 100")]
)
CONTEXT = Context(
    {NAME: HybridTable(NAME, (Column("id", "UInt32"), Column("v", "UInt32")), SEGMENTS, "1")},
    Functions([(name, "", 1, name in ("count", "sum"), 1) for name in ("count", "sum", "plus")]),
    {
        (NAME, "hot"): ({"id": Range(100, 2**32 - 1, nulls=False)},),
        (NAME, "cold"): ({"id": Range(0, 99, nulls=False)},),
    },
    database="db",
)


def plan(sql):
    """ClickHouse refuses every probe, which the planner must be able to do without."""
    return Planner(sql, CONTEXT).plan(Probes(lambda _: None))


@pytest.mark.parametrize(
    ("sql", "kind", "read"),
    [
        ("SELECT 1", "passthrough", []),
        ("SELECT v FROM t WHERE id > 500", "single", ["hot"]),
        ("SELECT v FROM t WHERE id > 500 OR v = 1", "union", ["hot", "cold"]),
        ("SELECT count() AS n FROM t", "pushdown", ["hot", "cold"]),
        ("SELECT v FROM t ORDER BY v LIMIT 3", "pushdown", ["hot", "cold"]),
        ("SELECT v FROM t SETTINGS enable_analyzer = 0", "view", ["hot", "cold"]),
    ],
)
def test_the_cheapest_exact_kind(sql, kind, read):
    found = plan(sql)
    assert (found.kind, [each.segment for each in found.verdicts if each.kept]) == (kind, read)


def test_the_users_own_text_is_kept():
    assert "v /* mine */ + 0x01" in plan("SELECT v /* mine */ + 0x01 FROM t WHERE id = 1").statement


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("DELETE FROM t WHERE v = 'it''s'", "hybridproxy delete db.t"),
        ("CREATE OR REPLACE VIEW t AS SELECT 1", "is a hybrid table"),
        ("CREATE TABLE copy AS t", "Give the copy an ENGINE"),
    ],
)
def test_what_would_harm_the_table_is_refused(sql, advice):
    assert advice in plan(sql).error.message


def chain(length, uses):
    steps = (
        f"c{n + 1} AS ({' UNION ALL '.join([f'SELECT *, v + 1 AS a{n} FROM c{n}'] * uses)})"
        for n in range(length)
    )
    return f"WITH c0 AS (SELECT * FROM t), {', '.join(steps)} SELECT sum(v) AS s FROM c{length}"


def test_work_grows_gently_along_a_chain_of_ctes_and_has_a_limit():
    with budget(MAX_STEPS // 30):
        assert plan(chain(14, 1)).kind == "pushdown"
    with budget(100), pytest.raises(OverBudgetError):
        plan(chain(14, 1))
    with budget(MAX_STEPS):
        assert plan(chain(30, 2)).kind == "view"
