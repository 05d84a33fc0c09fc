"""Take the first rows of each segment, and the first of those.

SELECT f(a) FROM events ORDER BY b LIMIT 10 OFFSET 5
->  SELECT f(p0) FROM (SELECT a AS p0, b AS p1 FROM hot ORDER BY b LIMIT 15 UNION ALL ...)
    ORDER BY p1 LIMIT 10 OFFSET 5
"""

from __future__ import annotations

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.planner.rewrite.merge_query import Exports, MergeQuery, NotApplicableError, Split
from hybridproxy.sql.tree import Limit, Literal, Node, Parameter


def pushdown_limit(outer: MergeQuery) -> Split:
    select, feed = outer.select, outer.feed
    nodes = [node for node in select.after_filters() if not outer.scope.is_shorthand(node)]
    every = [*outer.items, *map(outer.term, nodes)]
    filled = any(sort.fill is not None for sort in select.order_by)
    if filled or select.having or select.qualify or select.totals or select.distinct_on:
        raise NotApplicableError(
            NotApplicable("shape", "rows are added or dropped before the LIMIT")
        )
    if any(term.traits & (resolved.WINDOW | resolved.EXPANDS) for term in every):
        raise NotApplicableError(NotApplicable("shape", "a window or arrayJoin needs every row"))
    exports = Exports()

    def swap(term: ResolvedExpr) -> str | None:
        if term.kind == "call" or not term.traits & resolved.ROW:
            return None
        return exports.add(term.key, lambda: feed.sql(term))

    changes = outer.edits(swap)
    order = _order(outer)
    sorts = ", ".join(f"{feed.sql(term)}{direction}" for term, direction in order)
    limits, rows = _limits(outer)
    if not exports.columns or not limits or (select.limit and select.limit.ties and not order):
        raise NotApplicableError(NotApplicable("shape", "no LIMIT can be repeated in the segments"))
    newest = None
    if rows and order and not select.limit_by and not feed.joined:
        first = select.order_by[0]
        if first.descending and order[0][0].kind == "column" and not order[0][0].path:
            newest = (order[0][0], rows)
    tail = (f" ORDER BY {sorts}" if order else "") + limits
    shown = branch_limit(outer, Limit(select.limit.count)) if select.limit else None
    return Split(exports.head(), tail, changes, newest, shown or 0)


def _order(outer: MergeQuery) -> list[tuple[ResolvedExpr, str]]:
    found = []
    for sort in outer.select.order_by:
        direction = outer.feed.edits.source[sort.value.end : sort.end]
        sorted_by = outer.items if outer.scope.is_shorthand(sort) else [outer.element(sort.value)]
        if not all(term.traits & resolved.ROW for term in sorted_by):
            raise NotApplicableError(NotApplicable("shape", "the order holds a constant"))
        found += [(term, f" {direction.strip(' ')}".rstrip(" ")) for term in sorted_by]
    return found


def _limits(outer: MergeQuery) -> tuple[str, int | None]:
    by, limit = outer.select.limit_by, outer.select.limit
    text, rows = "", branch_limit(outer, limit)
    if by:
        keys = [outer.element(node) for node in by.by]
        each = branch_limit(outer, by)
        if not each or not all(key.traits & resolved.ROW for key in keys):
            return "", None
        text = f" LIMIT {each} BY {', '.join(map(outer.feed.sql, keys))}"
        if by.offset:  # rows that the outer query skips would use up the branch's limit
            return text, None
    if rows and limit:
        text += f" LIMIT {rows}{' WITH TIES' * limit.ties}"
    return text, rows


def branch_limit(outer: MergeQuery, limit: Limit | None) -> int | None:
    """The rows that a branch must keep: the offset is spent only once, by the outer query."""
    if not limit or not limit.count:
        return None
    count = _whole_number(limit.count, outer)
    offset = _whole_number(limit.offset, outer) if limit.offset else 0
    return None if not count or offset is None or count + offset >= 2**63 else count + offset


def _whole_number(node: Node, outer: MergeQuery) -> int | None:
    value = outer.term(node).node
    text = value.text if isinstance(value, Literal) else ""
    if isinstance(value, Parameter) and value.type in ("UInt32", "UInt64", "Int32", "Int64"):
        text = outer.feed.scan.params.get(value.name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
