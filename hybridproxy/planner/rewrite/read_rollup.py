"""Answer an Iceberg branch from a rollup, where that holds all its keys and aggregates.

SELECT service AS p0, uniqState(user) AS p1 FROM cold WHERE level = 'error' GROUP BY p0
->  SELECT k1 AS p0, uniqMergeState(a2) AS p1 FROM rollup WHERE k2 = 'error' GROUP BY p0
"""

from __future__ import annotations

from collections.abc import Hashable

from hybridproxy.model import Rollup, Segment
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
    for segment in split.branches if split.may_be_summarized else ():
        is_known = (split.input.scan.table.name, segment.name) in split.input.scan.context.snapshots
        for rollup in segment.rollups if is_known and segment not in split.summarized else ():
            try:
                split.branches[segment] = _branch(split, segment, rollup)
            except NotApplicableError:
                continue
            split.not_reusable = f"segment {segment.name} is answered by the rollup {rollup.name}"
            split.summarized.add(segment)
            split.rolled_up.add(segment)
            break


def _branch(split: Split, segment: Segment, rollup: Rollup) -> Branch:
    source, scan, exports = split.input, split.input.scan, split.exports
    assert exports

    def columns(texts: tuple[str, ...], letter: str) -> dict[Hashable, str]:
        found = (read_expression(text, scan.table, scan.context.functions) for text in texts)
        return {e.expr.shape(): f"{_ALIAS}._hp_{letter}{at}" for at, e in enumerate(found) if e}

    keys, stored = columns(rollup.keys, "k"), columns(rollup.aggregates, "a")

    def over_keys(expr: ResolvedExpr) -> Sql:
        def swap(part: ResolvedExpr) -> str | None:
            if not part.traits & resolved.ROW:
                return None
            if part.kind != "call" and part.shape() not in keys:
                raise NotApplicableError("shape", "a column is not among the rollup's keys")
            return keys.get(part.shape())

        return resolved.render(expr, source.edits, swap)

    def merged(expr: ResolvedExpr | None, partial: Sql) -> Sql:
        if expr is None:
            return f"sum({_ALIAS}._hp_a0)"  # every rollup counts its rows first
        if expr.kind != "aggregate":
            return over_keys(expr)
        call, column = expr.node, stored.get(expr.shape())
        assert isinstance(call, Call)
        name, bracket, _ = str(partial).partition("(")
        if not column or not (name in PLAIN_MERGES or name.lower() == f"{expr.name}State".lower()):
            raise NotApplicableError("aggregate", "the rollup lacks it")
        parameters = ", ".join(str(over_keys(each)) for each in expr.args[: len(call.parameters)])
        merge = PLAIN_MERGES.get(name, f"{name.removesuffix('State')}MergeState")
        return f"{merge}{f'({parameters})' * bool(parameters)}{bracket}{column})"

    head = {k: merged(exports.exprs.get(k), sql) for k, (_, sql) in exports.columns.items()}
    needless = source.implied.get(segment, ())
    where = [over_keys(e) for e in (*source.prewhere, *source.where) if e not in needless]
    return Branch(
        exports.head(head), SegmentScan(f"{rollup.table.sql} AS {_ALIAS}", (), where), split.tail
    )
