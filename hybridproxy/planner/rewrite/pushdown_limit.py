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
from hybridproxy.planner.rewrite.searches import searches
from hybridproxy.planner.rewrite.split import DescendingLimit, Split, TopRows
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.splice import Sql, concat, join
from hybridproxy.sql.tree import Limit, Literal, Node, Parameter

_WIDE_TABLE = 100  # columns


def has_limit(scope: Scope) -> bool:
    return bool(scope.select.limit or scope.select.limit_by)


def is_lookup(scope: Scope) -> bool:
    """Whether it searches by a column with a Bloom filter or a locator. Few rows will pass."""
    mention = scope.inputs[0]
    where = scope.select.where or scope.select.prewhere
    if not mention.table or len(scope.inputs) > 1 or not where:
        return False
    indexed = {unquote(i.expression) for i in mention.table.skip_indexes if "bloom" in i.type}
    conditions, table = scope.resolve(where).conjuncts(), mention.table
    locators = (t for each in table.segments for t in each.derived_tables if t.kind == "locator")
    if any(list(searches(conditions, each, table, scope.functions)) for each in locators):
        return True
    return any(_equals_a_constant(each, indexed) for each in conditions)


def gains_from_a_branch(scope: Scope) -> bool:
    """Whether its table has a lake on S3, or a wide one.

    Only a branch can have settings for S3, and pass the typed view, of which ClickHouse analyses
    every column. Not in a subquery, where the filters around it must still skip files.
    """
    table = scope.inputs[0].table
    if not table or len(scope.inputs) > 1 or scope.consumer:
        return False
    return any(each.is_on_s3 or len(each.stored) >= _WIDE_TABLE for each in table.segments)


def _equals_a_constant(condition: ResolvedExpr, columns: set[str]) -> bool:
    """Whether the condition is `column = constant`, for one of the columns."""
    if condition.name != "equals":
        return False
    named = [arg for arg in condition.args if arg.kind == "column" and arg.name in columns]
    constants = [arg for arg in condition.args if not arg.traits]
    return bool(named and constants) and len(named) + len(constants) == len(condition.args)


def pushdown_rows(merge: MergeQuery) -> Split:
    """With no LIMIT, and any number of rows."""
    split = pushdown_limit(merge)
    split.cache.forbidden = "it may have any number of rows"
    return split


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
        return exports.add(expr.key, branch.sql(expr), expr)

    changes = merge.edits(swap)
    order = sort_keys(merge)
    if not all(expr.traits & resolved.ROW for expr, _ in order):
        raise NotApplicableError("shape", "the order holds a constant")
    sorts = join(", ", [concat(branch.sql(expr), direction) for expr, direction in order])
    limits, rows = _limit_clauses(merge)
    loses_limit = has_limit(merge.scope) and not limits
    ties_without_order = select.limit and select.limit.ties and not order
    if not exports.columns or loses_limit or ties_without_order:
        raise NotApplicableError("shape", "no LIMIT can be repeated in the segments")
    descending, top = None, None
    if select.limit and rows and order and not select.limit_by and not branch.joined:
        first_key, _ = order[0]
        top = TopRows(order, rows, select.limit.ties)
        if select.order_by[0].descending and first_key.kind == "column" and not first_key.path:
            shown = branch_limit(merge, Limit(select.limit.count)) or 0
            descending = DescendingLimit(first_key, rows, shown)
    tail = concat(" ORDER BY ", sorts, limits) if limits and order else limits
    computed_on = exports.names_of(merge.computed_on)
    return Split(
        branch,
        exports,
        exports.head(),
        tail,
        changes,
        computed_on,
        descending_limit=descending,
        top_rows=top,
    )


def sort_keys(merge: MergeQuery) -> list[tuple[ResolvedExpr, str]]:
    """The keys of ORDER BY, each with the words that follow it, such as DESC."""
    found = []
    for sort in merge.select.order_by:
        direction = merge.branch.edits.source[sort.value.end : sort.end]
        sorted_by = merge.items if merge.scope.is_shorthand(sort) else [merge.element(sort.value)]
        found += [(expr, f" {direction.strip(' ')}".rstrip(" ")) for expr in sorted_by]
    return found


def _limit_clauses(merge: MergeQuery) -> tuple[Sql, int | None]:
    """A branch's LIMIT BY and LIMIT, and the rows that the latter keeps."""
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
        text = concat(text, f" LIMIT {rows}", " WITH TIES" if limit.ties else "")
    return text, rows


def branch_limit(merge: MergeQuery, limit: Limit | None) -> int | None:
    """The rows that a branch must keep: the offset is spent only once, by the merge query."""
    if not limit or not limit.count:
        return None
    count = _whole_number(limit.count, merge)
    offset = _whole_number(limit.offset, merge) if limit.offset else 0
    if not count or offset is None or count + offset >= 2**63:
        return None
    return count + offset


def _whole_number(node: Node, merge: MergeQuery) -> int | None:
    value = merge.resolve(node).node
    text = value.text if isinstance(value, Literal) else ""
    if isinstance(value, Parameter) and value.type in ("UInt32", "UInt64", "Int32", "Int64"):
        text = merge.branch.scan.context.params.get(value.name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
