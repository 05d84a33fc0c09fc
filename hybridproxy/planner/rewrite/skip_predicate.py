"""Drop a time filter that every row passes, so that its column is not read.

lake WHERE day < '2025-07-01'  ->  lake WHERE 1
hot WHERE day >= '2025-07-01'  ->  hot WHERE (SELECT no row fails it) OR day >= '2025-07-01'

An Iceberg reader stays at one commit. The hot table changes, but ClickHouse has opened it by the
time that it computes the subquery, so an insert that came after the plan brings the filter back.
Where the side query finds no such row, no subquery is needed: any that come later are late rows.
"""

from __future__ import annotations

from dataclasses import replace

from hybridproxy.model import Segment
from hybridproxy.planner.analyze.resolved import columns_in
from hybridproxy.planner.caching.windows import windows_of
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.rewrite.scan import is_direct_merge_tree
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.quote import negated
from hybridproxy.sql.splice import Sql, concat
from hybridproxy.sql.types import parse_type

_COMPARISONS = ("greater", "greaterOrEquals", "less", "lessOrEquals")
_WORTH_ROWS = 500_000  # fewer times are read in no longer than a subquery takes


def skip_predicate(split: Split) -> None:
    first = split.input.scan.table.segments[0]
    if not split.input.implied:  # a CTE may be opened more than once
        return
    for segment in split.reads.stored:
        _skip_in_iceberg(split, segment)
    if split.input.scope.settings.on("use_query_cache"):
        return
    branch = split.branches.get(first)
    if not isinstance(branch, Branch) or not is_direct_merge_tree(first):
        return
    # Whole groups, and the filters that were left out, rest on the predicate.
    is_needed = split.top or split.input.implied.get(first)
    if first.is_alone and len(split.branches) > 1 and not is_needed:
        split.branches[first] = branch.where(*branch.scan.where[1:])
    elif not first.distributed:
        _skip_in_merge_tree(split, first)


def _skip_in_iceberg(split: Split, segment: Segment) -> None:
    """Skip the time filters if every file passes them."""
    scan, branch = split.input.scan, split.branches[segment]
    snapshot = scan.snapshot(segment)
    assert snapshot is not None and isinstance(branch, Branch)
    found = windows_of(split, segment, branch, snapshot)
    if not found.slicing:
        return
    passing_runs, _ = found.evaluate(split)
    passing = [each for run in passing_runs for each in run]
    if passing != found.slicing.slices or sum(each.rows for each in passing) < _WORTH_ROWS:
        return
    where: list[Sql] = []
    for condition in branch.scan.where:
        if isinstance(condition, Expression) and condition in found.windows:
            # It keeps its meaning, by which cache_partials finds the slices.
            condition = replace(condition, sql="1")
        where.append(condition)
    split.branches[segment] = branch.where(*where)


def _skip_in_merge_tree(split: Split, hot: Segment) -> None:
    """Skip the segment predicate while no row fails it, as is so after a trim."""
    branch, scan = split.branches[hot], split.input.scan
    if not split.may_be_summarized or not isinstance(branch, Branch):
        return
    predicate, *others = branch.scan.where
    # The predicate's column is seldom one of a projection's keys.
    if isinstance(predicate, Expression) and (
        split.reads.rolled_up or _is_worth_skipping(split, hot, predicate)
    ):
        not_nullable = {c.name for c in scan.table.columns if not parse_type(c.type).nullable}
        never_null = all(
            part.name in not_nullable if part.kind == "column" else part.name in _COMPARISONS
            for part in predicate.expr.walk()
            if part.traits
        )
        fails = f"NOT ({hot.where})" if never_null else negated(hot.where)
        trimmed = (
            "(getSettingOrDefault('enable_shared_storage_snapshot_in_query', 0) AND "
            f"(SELECT 1 FROM {hot.relation.sql} WHERE {fails} LIMIT 1) IS NULL)"
        )
        split.branches[hot] = branch.where(_unless(trimmed, predicate), *others)


def _is_worth_skipping(split: Split, hot: Segment, predicate: Expression) -> bool:
    """Whether many rows are read, and the predicate's column for its sake alone."""
    source, scan = split.input, split.input.scan
    predicate_columns = columns_in(predicate.expr)
    needless = source.implied.get(hot, ())
    filtered = columns_in(*source.prewhere, *(e for e in source.where if e not in needless))
    read = filtered | columns_in(*split.exports.exprs.values())
    if not read or read & predicate_columns or not split.passes_many_rows:
        return False
    # Only the parts' bounds spare the subquery from reading that column itself.
    if not predicate_columns <= scan.columns_of(
        hot.partition_key
    ) or filtered & scan.indexed_columns(hot):
        return False
    return source.probes.ask(f"SELECT count() >= {_WORTH_ROWS} FROM {hot.relation.sql}") == [[1]]


def _unless(known: str, condition: Expression) -> Expression:
    """The condition, which ClickHouse need not test if the constant `known` is true."""
    return replace(condition, sql=concat(known, " OR (", condition.sql, ")"))
