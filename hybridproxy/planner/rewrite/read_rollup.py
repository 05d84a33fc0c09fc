"""Answer an Iceberg branch from a rollup, where that holds all its keys and aggregates.

SELECT service AS p0, uniqState(user) AS p1 FROM cold WHERE level = 'error' GROUP BY p0
->  SELECT k1 AS p0, uniqMergeState(a2) AS p1 FROM rollup WHERE k2 = 'error' GROUP BY p0
"""

from __future__ import annotations

from collections.abc import Hashable

from hybridproxy.model import DerivedTable, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.predicates import read_expression
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.operators import Branch, SegmentScan
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.aggregates import PLAIN_MERGES
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.splice import Sql
from hybridproxy.sql.tree import Call

_ALIAS = "_hp_rollup"


def read_rollup(split: Split) -> None:
    if not split.may_be_summarized:
        return
    for segment in split.branches:
        if split.input.scan.snapshot(segment) is None or segment in split.reads.summarized:
            continue
        for rollup in segment.derived_tables:
            if rollup.kind != "rollup":
                continue
            try:
                split.branches[segment] = _branch(split, segment, rollup)
            except NotApplicableError:
                continue
            split.cache.why_not = f"segment {segment.name} is answered by the rollup {rollup.name}"
            split.reads.summarized.add(segment)
            split.reads.rolled_up.add(segment)
            break


def _branch(split: Split, segment: Segment, rollup: DerivedTable) -> Branch:
    """The segment's branch over the rollup. Raises NotApplicableError if that lacks anything."""
    source, scan, exports = split.input, split.input.scan, split.exports

    def columns(texts: tuple[str, ...], prefix: str) -> dict[Hashable, str]:
        """The rollup's column for each expression, by the expression's shape."""
        found = {}
        for number, text in enumerate(texts):
            if parsed := read_expression(text, scan.table, scan.context.functions):
                found[parsed.expr.shape()] = f"{_ALIAS}.{prefix}{number}"
        return found

    keys = columns(rollup.keys, "_hp_k")
    aggregates = columns(rollup.aggregates, "_hp_a")

    def over_keys(expr: ResolvedExpr) -> Sql:
        def swap(part: ResolvedExpr) -> str | None:
            if not part.traits & resolved.ROW:
                return None
            if part.kind != "call" and part.shape() not in keys:
                raise NotApplicableError("shape", "a column is not among the rollup's keys")
            return keys.get(part.shape())

        return resolved.render(expr, source.edits, swap)

    def merged(expr: ResolvedExpr, function: str) -> Sql:
        """What merges the rollup's rows into the partial that `function` would give."""
        assert isinstance(expr.node, Call)
        column = aggregates.get(expr.shape())
        is_own_state = function.lower() == f"{expr.name}State".lower()
        if not column or not (function in PLAIN_MERGES or is_own_state):
            raise NotApplicableError("aggregate", "the rollup lacks it")
        merge = PLAIN_MERGES.get(function, f"{function.removesuffix('State')}MergeState")
        if parameters := expr.args[: len(expr.node.parameters)]:
            listed = ", ".join(str(over_keys(each)) for each in parameters)
            return f"{merge}({listed})({column})"
        return f"{merge}({column})"

    head: dict[Hashable, Sql] = {}
    for key in exports.columns:
        expr = exports.exprs.get(key)
        if expr is None:  # the count of rows, which every rollup has as its first aggregate
            head[key] = f"sum({_ALIAS}._hp_a0)"
        elif expr.kind == "aggregate":
            head[key] = merged(expr, exports.functions[key])
        else:
            head[key] = over_keys(expr)
    needless = source.implied.get(segment, ())
    where = [over_keys(expr) for expr in source.filters if expr not in needless]
    rows = SegmentScan(f"{rollup.table.sql} AS {_ALIAS}", (), where)
    return Branch(exports.head(head), rows, split.tail)
