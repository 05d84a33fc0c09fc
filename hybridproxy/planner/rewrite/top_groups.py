"""Keep only the first groups of each segment, where no group has rows in two.

    SELECT time, user, count() AS n FROM events GROUP BY time, user ORDER BY n DESC LIMIT 10
    ->  each branch ends in GROUP BY p0, p1 ORDER BY p2 DESC LIMIT 10

The keys hold the columns of every predicate, so all rows of a group meet the same one.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.rewrite.merge_query import MergeQuery
from hybridproxy.planner.rewrite.pushdown_cost import has_few_values
from hybridproxy.planner.rewrite.pushdown_limit import branch_limit, sort_keys
from hybridproxy.planner.rewrite.split import TopGroups
from hybridproxy.sql.splice import Sql, concat, join

_PER_GROUP = resolved.ROW | resolved.AGGREGATE
_MAX_ROWS = 100_000  # to sort more of them twice costs more than it saves


def top_groups(
    merge: MergeQuery, keys: Sequence[ResolvedExpr], values: Mapping[Hashable, str]
) -> TopGroups | None:
    """The clauses that keep a branch to its first groups, if that is right and worth it.

    `values` has the SQL that gives each key and finished aggregate in a branch.
    """
    select = merge.select
    columns = frozenset(key.name for key in keys if key.kind == "column" and not key.path)
    rows = branch_limit(merge, select.limit)
    if not (select.limit and select.order_by and rows and rows <= _MAX_ROWS):
        return None
    if not _groups_are_whole(merge, columns) or _changes_rows(merge):
        return None
    if all(has_few_values(key, merge.branch.scan) for key in keys):
        return None
    order = sort_keys(merge)
    having = [merge.resolve(select.having)] if select.having else []
    sorted_by = [expr for expr, _ in order]
    if not all(expr.traits & _PER_GROUP for expr in sorted_by):
        return None
    if any(expr.traits & ~_PER_GROUP for expr in (*merge.items, *having, *sorted_by)):
        return None

    def sql(expr: ResolvedExpr) -> Sql:
        return resolved.render(expr, merge.branch.edits, lambda part: values.get(part.key))

    clauses = concat(
        *(concat(" HAVING ", sql(expr)) for expr in having),
        " ORDER BY ",
        join(", ", [concat(sql(expr), direction) for expr, direction in order]),
        f" LIMIT {rows} WITH TIES" if select.limit.ties else f" LIMIT {rows}",
    )
    return TopGroups(clauses, columns)


def _groups_are_whole(merge: MergeQuery, columns: frozenset[str]) -> bool:
    """Whether all rows of a group lie in one segment, if the keys include these columns."""
    scan = merge.branch.scan
    # Late rows lie in another segment than the older rows that meet the same predicate.
    if not columns or merge.branch.joined or any(segment.late for segment in scan.segments):
        return False
    predicates = (scan.parse(segment.where) for segment in scan.segments)
    return all(each and resolved.columns_in(each.expr) <= columns for each in predicates)


def _changes_rows(merge: MergeQuery) -> bool:
    """Whether anything but HAVING adds, drops or alters groups before the LIMIT."""
    select = merge.select
    return bool(
        select.grouping
        or select.totals
        or select.qualify
        or select.distinct
        or select.distinct_on
        or select.limit_by
        or any(sort.fill is not None for sort in select.order_by)
        or merge.scope.settings.on("aggregate_functions_null_for_empty")
    )
