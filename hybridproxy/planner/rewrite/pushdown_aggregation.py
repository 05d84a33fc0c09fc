"""Aggregate, or drop duplicates, in each segment, and merge the results.

    SELECT k, count() FROM events GROUP BY k HAVING count() > 9
    ->  SELECT p0 AS k, sum(p1) AS `count()`
        FROM (SELECT k AS p0, count() AS p1 FROM hot GROUP BY p0 UNION ALL ...)
        GROUP BY p0 HAVING sum(p1) > 9

ROLLUP, CUBE, TOTALS and windows belong to the merge query alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.aggregates import is_always_null, split_aggregate
from hybridproxy.planner.rewrite.branch_input import require_movable
from hybridproxy.planner.rewrite.merge_query import Exports, MergeQuery
from hybridproxy.planner.rewrite.pushdown_limit import branch_limit
from hybridproxy.planner.rewrite.split import Aggregation, Split
from hybridproxy.planner.rewrite.top_groups import top_groups
from hybridproxy.sql.splice import Sql, concat
from hybridproxy.sql.tree import Call, Node

_AFTER_GROUPING = resolved.AGGREGATE | resolved.WINDOW
_DECIDED_BY_TYPE = frozenset({"isNull", "isNotNull", "isNullable", "toTypeName", "ignore"})


def aggregates(scope: Scope) -> bool:
    select = scope.select
    nodes = (*select.items, *select.after_filters())
    return bool(select.group_by) or any(scope.resolve(n).traits & resolved.AGGREGATE for n in nodes)


def pushdown_aggregation(merge: MergeQuery) -> Split:
    select, branch = merge.select, merge.branch
    by_all = len(select.group_by) == 1 and merge.scope.is_shorthand(select.group_by[0])
    if by_all:
        key_exprs = _keys_of_group_by_all(merge)
    else:
        key_exprs = [key for node in select.group_by for key in _keys_of_element(merge, node)]
    exports = Exports()
    keys = _export_keys(merge, key_exprs, exports)
    # A branch without rows must send none, if the merge query would take its defaults for data.
    needs_rows = bool(select.group_by) and not keys
    explicit: dict[Hashable, Sql] = {}
    finished = dict(keys)  # the SQL by which a branch has the value of each key and aggregate
    clauses = [*merge.items, *map(merge.scope.resolve, select.after_filters())]
    has_extreme_of_arithmetic = any(
        _is_extreme_of_arithmetic(part) for clause in clauses for part in clause.walk()
    )
    if has_extreme_of_arithmetic and (select.totals or select.grouping):
        raise NotApplicableError("aggregate", "min or max of arithmetic has a subtotal")
    keeps_empty_branches = has_extreme_of_arithmetic and not select.group_by

    def swap(expr: ResolvedExpr) -> str | None:
        nonlocal needs_rows
        if expr.kind != "aggregate":
            return _exported_key(expr, keys)
        aggregate = split_aggregate(expr, merge.scope, branch.sql)
        key = str(aggregate.partial)
        column = exports.add(key, aggregate.partial, expr)
        exports.functions[key] = aggregate.function
        if aggregate.explicit:
            explicit[key] = aggregate.explicit
        finished[expr.key] = column if aggregate.is_finished else f"finalizeAggregation({column})"
        if aggregate.needs_rows and keeps_empty_branches:
            rows = exports.add("count()", "count()")
            merged = f"{expr.name}If({column}, {rows} > 0)"
            if _is_extreme_of_arithmetic(expr):
                return f"if(sum({rows}) = 0, {aggregate.merge(column)}, {merged})"
            return merged
        if aggregate.needs_rows:
            needs_rows = True
        return aggregate.merge(column)

    changes = merge.edits(swap)
    listed_keys = ", ".join(keys.values())
    if by_all:
        changes.append((select.group_by[0].start, select.group_by[0].end, listed_keys))
    if not exports.columns:
        raise NotApplicableError("shape", "nothing is computed from the rows")
    tail = ""
    if keys:
        tail = f" GROUP BY {listed_keys}"
    elif needs_rows:
        tail = " HAVING count() > 0"
    aggregation = Aggregation(
        has_keys=bool(keys),
        explicit_head=exports.head(explicit) if explicit else "",
        top=top_groups(merge, key_exprs, finished),
    )
    computed_on = exports.names_of(merge.computed_on)
    return Split(branch, exports, exports.head(), tail, changes, computed_on, aggregation)


def _is_extreme_of_arithmetic(expr: ResolvedExpr) -> bool:
    """Whether it is like min(x + 1).

    ClickHouse may compute that as min(x) + 1, which over no rows is 1 and not 0.
    """
    arithmetic = ("plus", "minus", "multiply", "divide", "negate")
    return expr.name in ("min", "max") and any(arg.name in arithmetic for arg in expr.args)


def is_distinct(scope: Scope) -> bool:
    return scope.select.distinct


def pushdown_distinct(merge: MergeQuery) -> Split:
    select = merge.select
    if select.having or select.qualify or select.totals:
        raise NotApplicableError("shape", "DISTINCT follows a further filter")
    exports = Exports()
    keys = _export_keys(merge, merge.items, exports)
    later = [merge.resolve(n) for n in select.after_filters() if not merge.scope.is_shorthand(n)]
    if not keys or any(t.traits & resolved.WINDOW for t in later):
        raise NotApplicableError("shape", "DISTINCT is over constants or windows")
    changes = merge.edits(lambda expr: _exported_key(expr, keys, strict=True))
    rows = None if select.order_by or select.limit_by else branch_limit(merge, select.limit)
    head = concat("DISTINCT ", exports.head())
    tail = f" LIMIT {rows}" if rows else ""
    return Split(merge.branch, exports, head, tail, changes, exports.names_of(merge.computed_on))


def _export_keys(
    merge: MergeQuery, found: list[ResolvedExpr], exports: Exports
) -> dict[Hashable, str]:
    """Export the keys that vary by row. Gives each one's column, by `ResolvedExpr.key`."""
    keys = {}
    for expr in found:
        require_movable(expr, _AFTER_GROUPING)
        if (merge.select.grouping or merge.select.totals) and _may_be_folded(expr):
            raise NotApplicableError("shape", "a key may be constant, which subtotals show")
        if expr.traits & resolved.ROW:  # constants stay in the merge query, where they are constant
            keys[expr.key] = exports.add(expr.key, merge.branch.sql(expr), expr)
    return keys


def _may_be_constant(expr: ResolvedExpr) -> bool:
    return not expr.traits & resolved.ROW or _may_be_folded(expr)


def _may_be_folded(expr: ResolvedExpr) -> bool:
    """Whether ClickHouse might see a constant in it. That keeps its value in a subtotal's row."""
    if not expr.traits & resolved.ROW or expr.kind != "call":
        return False
    constant = [_may_be_constant(arg) for arg in expr.args]
    if expr.name in ("and", "or"):
        return any(constant)
    if expr.name in ("if", "multiIf", "coalesce", "ifNull"):
        return constant[0]
    return expr.name in _DECIDED_BY_TYPE or all(constant) or is_always_null(expr)


def _exported_key(
    expr: ResolvedExpr, keys: dict[Hashable, str], strict: bool = False
) -> str | None:
    """The column of a key. None for a constant, and for a call whose parts may be keys."""
    if not expr.traits & resolved.ROW:
        return None
    if expr.key in keys:
        return keys[expr.key]
    if expr.kind != "call" or (strict and expr.name == "arrayJoin"):
        raise NotApplicableError("shape", "a column is neither a key nor aggregated")
    return None


def _keys_of_element(merge: MergeQuery, node: Node) -> list[ResolvedExpr]:
    if isinstance(node, Call) and node.name == "tuple":
        if merge.select.grouping == "SETS":
            return [merge.element(element) for element in node.args]
        raise NotApplicableError("shape", "a tuple in GROUP BY may or may not be unpacked")
    return [merge.element(node)]


def _keys_of_group_by_all(merge: MergeQuery) -> list[ResolvedExpr]:
    """What GROUP BY ALL means: the largest parts of the items that hold no aggregate."""

    def parts(expr: ResolvedExpr) -> Iterator[ResolvedExpr]:
        if not expr.traits & _AFTER_GROUPING:
            yield expr
        elif expr.kind != "aggregate":
            for arg in expr.args:
                yield from parts(arg)

    found = [part for item in merge.items for part in parts(item)]
    constants = [expr for expr in found if not expr.traits & resolved.ROW]
    unclear = any(item.traits & resolved.WINDOW for item in merge.items) or any(
        part.name in ("grouping", "lambda") or part.traits & resolved.LOCAL for part in found
    )
    # A constant is no key, and a query without keys gives a row even for no rows.
    may_have_no_key = all(_may_be_constant(expr) for expr in found)
    if unclear or may_have_no_key or (constants and merge.select.grouping):
        raise NotApplicableError("shape", "the keys of GROUP BY ALL are not certain")
    return found
