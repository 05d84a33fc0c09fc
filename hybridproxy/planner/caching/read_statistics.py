"""Answer count, min and max from the Iceberg manifests, for the files that a filter covers whole.

SELECT count() AS p0 FROM cold WHERE day >= '2025-02-10'
->  SELECT toUInt64(4120000) AS p0  UNION ALL  February, as asked
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.caching.slices import Slicing
from hybridproxy.planner.caching.windows import windows_of
from hybridproxy.planner.operators import Branch
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.splice import concat


def read_statistics(split: Split) -> None:
    if not split.aggregation or split.aggregation.has_keys or not split.may_be_summarized:
        return
    exports = split.exports
    for segment, live in split.branches.items():
        snapshot = split.input.scan.snapshot(segment)
        if not snapshot or snapshot.has_deletes or segment.late or not isinstance(live, Branch):
            continue
        if live.scan.prewhere or not all(map(_is_in_statistics, exports.exprs.values())):
            return
        found = windows_of(split, segment, live, snapshot)
        if not (slicing := found.slicing) or found.others:
            continue
        whole, cut_into = found.evaluate(split)
        indexes = [slicing.slices.index(each) for run in whole for each in run]
        values: dict[Hashable, str] = {
            key: _value(exports.exprs.get(key), slicing, indexes, split) for key in exports.columns
        }
        if not indexes or not all(values.values()):
            continue
        branch = concat("SELECT ", exports.head(values))
        if cut_into:
            edge = live.where(*live.scan.where, found.within(cut_into, split, segment))
            branch = concat(branch, " UNION ALL ", edge)
        split.branches[segment] = branch
        split.cache.why_not = f"segment {segment.name} is answered from its files' statistics"
        split.reads.summarized.add(segment)


def _is_in_statistics(expr: ResolvedExpr) -> bool:
    if expr.name == "count":
        return expr.shape() == ("count",)
    return expr.name in ("min", "max") and len(expr.args) == 1 and expr.args[0].kind == "column"


def _value(
    expr: ResolvedExpr | None, slicing: Slicing, indexes: Sequence[int], split: Split
) -> str:
    """The aggregate over the slices at `indexes`, as SQL. Empty if statistics do not tell."""
    if not expr or expr.name == "count":
        return f"toUInt64({sum(slicing.slices[index].rows for index in indexes)})"
    column = expr.args[0].name
    kind = split.input.scan.column_type(column)
    domain = domain_of(kind)
    if column not in slicing.rects[0] or not domain or domain.type != kind:
        return ""
    spans = [slicing.rects[index][column] for index in indexes]
    if any(int(span.low or 0) < 0 for span in spans):  # those were rounded outward
        return ""
    if expr.name == "min":
        ordinal = min((int(span.low or 0) for span in spans), default=0)
    else:
        ordinal = max((int(span.high or 0) for span in spans), default=0)
    return domain.value(str(ordinal))
