"""Decline a pushdown that would cost more than it saves.

It saves the network, and lets a projection, a rollup or the cache answer. With none of those to
gain, aggregating twice is a loss wherever the first round leaves many groups.
"""

from __future__ import annotations

from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.operators import Branch, SegmentScan
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.aggregates import PLAIN_MERGES
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.splice import join
from hybridproxy.sql.types import parse_type

_SAMPLE_ROWS = 65_536
_MANY_AGGREGATES = 32
_SMALL_STATES = (*PLAIN_MERGES, "avg", "avgIf")
_FEW_VALUES = ("LowCardinality", "Enum8", "Enum16", "Bool", "UInt8", "Int8", "Date", "Date32")
_COARSE = ("toDate", "toYear", "toMonth", "toYYYY", "toHour", "toDay", "toMonday", "toStartOf")


def pushdown_cost(split: Split) -> None:
    scan, select = split.input.scan, split.input.scope.select
    if not split.aggregation or scan.distributed or split.reads.summarized or scan.is_empty:
        return
    if split.reads.located:
        return
    exports = split.exports
    keys = [expr for expr in exports.exprs.values() if expr.kind != "aggregate"]
    aggregates = [expr for expr in exports.exprs.values() if expr.kind == "aggregate"]
    # Little is left to merge. But larger states stay in memory until the groups are sorted.
    if split.top and all(each.name in _SMALL_STATES for each in aggregates):
        return
    varied = [key for key in keys if not has_few_values(key, scan)]
    cached = any(map(scan.is_cacheable, scan.segments))
    has_exact_sets = any(name.startswith("uniqExact") for name in exports.functions.values())
    if varied and select.limit and not (select.order_by or select.having):
        why = "ClickHouse can stop at the first groups when it aggregates once"
    elif len(aggregates) > _MANY_AGGREGATES and not cached:
        why = "ClickHouse shares work among so many aggregates when it aggregates once"
    elif has_exact_sets and not cached:
        why = "merging exact sets costs as much as building them"
    elif varied and not split.input.joined and _are_almost_unique(keys, split):
        why = "nearly every row is a group of its own"
    else:
        return
    raise NotApplicableError("cost", f"no shard is remote, and {why}")


def has_few_values(key: ResolvedExpr, scan: Scan) -> bool:
    if key.kind != "column":
        return key.name.startswith(_COARSE) and not key.name.startswith("toDateTime")
    kind = parse_type(scan.column_type(key.name))
    return kind.name in _FEW_VALUES or kind.core.name in _FEW_VALUES


def _are_almost_unique(keys: list[ResolvedExpr], split: Split) -> bool:
    """Whether nearly each of the first segment's first rows has keys of its own."""
    source, scan = split.input, split.input.scan
    rows = SegmentScan(scan.relation(scan.table.segments[0], source.qualifier))
    sample = Branch(
        f"tuple({join(', ', map(source.sql, keys))}) AS _hp_key", rows, f" LIMIT {_SAMPLE_ROWS}"
    )
    question = f"SELECT count() = {_SAMPLE_ROWS} AND uniq(_hp_key) > 0.95 * count() FROM ({sample})"
    return source.probes.ask(question) == [[1]]
