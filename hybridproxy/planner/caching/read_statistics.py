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
    scan, exports = split.input.scan, split.exports
    if not exports or not split.may_be_summarized or split.groups:
        return
    for segment, live in split.branches.items():
        snapshot = scan.context.snapshots.get((scan.table.name, segment.name))
        if not snapshot or snapshot.has_deletes or segment.late or not isinstance(live, Branch):
            continue
        if live.scan.prewhere or not all(map(_is_known, exports.exprs.values())):
            return
        found = windows_of(split, segment, live, snapshot)
        if not (slicing := found.slicing) or found.others:
            continue
        whole, cut_into = found.evaluate(split)
        indexes = [slicing.slices.index(each) for run in whole for each in run]
        values: dict[Hashable, str] = {
            key: _value(exports.exprs.get(key), slicing, indexes, split) for key in exports.columns
        }
        if indexes and all(values.values()):
            edge = (
                live.where(*live.scan.where, found.within(cut_into, split, segment))
                if cut_into
                else ""
            )
            split.branches[segment] = concat(
                "SELECT ", exports.head(values), edge and " UNION ALL ", edge
            )
            split.not_reusable = f"segment {segment.name} is answered from its files' statistics"
            split.summarized.add(segment)


def _is_known(expr: ResolvedExpr) -> bool:
    if expr.name == "count":
        return expr.shape() == ("count",)
    return expr.name in ("min", "max") and len(expr.args) == 1 and expr.args[0].kind == "column"


def _value(
    expr: ResolvedExpr | None, slicing: Slicing, indexes: Sequence[int], split: Split
) -> str:
    """Empty if the statistics do not tell."""
    if not expr or expr.name == "count":
        return f"toUInt64({sum(slicing.slices[index].rows for index in indexes)})"
    column = expr.args[0].name
    kind = next(each.type for each in split.input.scan.table.columns if each.name == column)
    domain = domain_of(kind)
    if column not in slicing.rects[0] or not domain or domain.type != kind:
        return ""
    spans = [slicing.rects[index][column] for index in indexes]
    if any(int(span.low or 0) < 0 for span in spans):  # those were rounded outward
        return ""
    ends = [int((span.low if expr.name == "min" else span.high) or 0) for span in spans]
    return domain.value(str((min if expr.name == "min" else max)(ends, default=0)))
