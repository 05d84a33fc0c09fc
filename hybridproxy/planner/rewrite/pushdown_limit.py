"""Take the first rows of each segment, and the first of those.

SELECT f(a) FROM events ORDER BY b LIMIT 10 OFFSET 5
->  SELECT f(p0) FROM (SELECT a AS p0, b AS p1 FROM hot ORDER BY b LIMIT 15 UNION ALL ...)
    ORDER BY p1 LIMIT 10 OFFSET 5
"""

from __future__ import annotations

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.merge_query import Exports, MergeQuery
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.splice import Sql, concat, join
from hybridproxy.sql.tree import Limit, Literal, Node, Parameter


def has_limit(scope: Scope) -> bool:
    return bool(scope.select.limit or scope.select.limit_by)


def is_lookup(scope: Scope) -> bool:
    """A search by a column with a Bloom filter finds few rows, which the cache can keep."""
    mention, select = scope.inputs[0], scope.select
    if not mention.table or len(scope.inputs) > 1 or not (where := select.where or select.prewhere):
        return False
    indexed = {unquote(i.expression) for i in mention.table.skip_indexes if "bloom" in i.type}
    return any(
        each.name == "equals"
        and {arg.name if arg.kind == "column" else arg.traits for arg in each.args} - indexed == {0}
        and each.traits & resolved.ROW
        for each in scope.resolve(where).conjuncts()
    )


def pushdown_limit(merge: MergeQuery) -> Split:
    select, branch = merge.select, merge.branch
    nodes = [node for node in select.after_filters() if not merge.scope.is_shorthand(node)]
    every = [*merge.items, *map(merge.resolve, nodes)]
    filled = any(sort.fill is not None for sort in select.order_by)
    if filled or select.having or select.qualify or select.totals or select.distinct_on:
        raise NotApplicableError("shape", "rows are added or dropped before the LIMIT")
    if any(expr.traits & (resolved.WINDOW | resolved.EXPANDS) for expr in every):
        raise NotApplicableError("shape", "a window or arrayJoin needs every row")
    exports = Exports()

    def swap(expr: ResolvedExpr) -> str | None:
        if expr.kind == "call" or not expr.traits & resolved.ROW:
            return None
        return exports.add(expr.key, branch.sql(expr))

    changes = merge.edits(swap)
    order = sort_keys(merge)
    if not all(expr.traits & resolved.ROW for expr, _ in order):
        raise NotApplicableError("shape", "the order holds a constant")
    sorts = join(", ", [concat(branch.sql(expr), direction) for expr, direction in order])
    limits, rows = _limits(merge)
    if (
        not exports.columns
        or (has_limit(merge.scope) and not limits)
        or (select.limit and select.limit.ties and not order)
    ):
        raise NotApplicableError("shape", "no LIMIT can be repeated in the segments")
    latest = None
    if rows and order and not select.limit_by and not branch.joined:
        first = select.order_by[0]
        if first.descending and order[0][0].kind == "column" and not order[0][0].path:
            latest = (order[0][0], rows)
    tail = concat(" ORDER BY " * bool(order), sorts, limits) if limits else ""
    shown = branch_limit(merge, Limit(select.limit.count)) if select.limit else None
    return Split(branch, exports.head(), tail, changes, merge.computed_on, latest, shown or 0)


def sort_keys(merge: MergeQuery) -> list[tuple[ResolvedExpr, str]]:
    """Each with the words that follow it, such as DESC."""
    found = []
    for sort in merge.select.order_by:
        direction = merge.branch.edits.source[sort.value.end : sort.end]
        sorted_by = merge.items if merge.scope.is_shorthand(sort) else [merge.element(sort.value)]
        found += [(expr, f" {direction.strip(' ')}".rstrip(" ")) for expr in sorted_by]
    return found


def _limits(merge: MergeQuery) -> tuple[Sql, int | None]:
    by, limit = merge.select.limit_by, merge.select.limit
    text: Sql = ""
    rows = branch_limit(merge, limit)
    if by:
        keys = [merge.element(node) for node in by.by]
        each = branch_limit(merge, by)
        if not each or not all(key.traits & resolved.ROW for key in keys):
            return "", None
        text = concat(f" LIMIT {each} BY ", join(", ", map(merge.branch.sql, keys)))
        if by.offset:  # rows that the merge query skips would use up the branch's limit
            return text, None
    if rows and limit:
        text = concat(text, f" LIMIT {rows}", " WITH TIES" * limit.ties)
    return text, rows


def branch_limit(merge: MergeQuery, limit: Limit | None) -> int | None:
    """The rows that a branch must keep: the offset is spent only once, by the merge query."""
    if not limit or not limit.count:
        return None
    count = _whole_number(limit.count, merge)
    offset = _whole_number(limit.offset, merge) if limit.offset else 0
    return None if not count or offset is None or count + offset >= 2**63 else count + offset


def _whole_number(node: Node, merge: MergeQuery) -> int | None:
    value = merge.resolve(node).node
    text = value.text if isinstance(value, Literal) else ""
    if isinstance(value, Parameter) and value.type in ("UInt32", "UInt64", "Int32", "Int64"):
        text = merge.branch.scan.context.params.get(value.name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
