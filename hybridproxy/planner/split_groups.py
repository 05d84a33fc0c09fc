"""Aggregate, or drop duplicates, in each segment, and merge the results.

    SELECT k, count() FROM events GROUP BY k HAVING count() > 9
    ->  SELECT p0 AS k, sum(p1) AS `count()`
        FROM (SELECT k AS p0, count() AS p1 FROM hot GROUP BY p0 UNION ALL ...)
        GROUP BY p0 HAVING sum(p1) > 9

ROLLUP, CUBE, TOTALS, windows, ORDER BY and LIMIT belong to the outer query alone.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator

from hybridproxy.planner import terms
from hybridproxy.planner.aggregates import is_always_null, split_aggregate
from hybridproxy.planner.feed import refuse
from hybridproxy.planner.outer import DeclinedError, Exports, Outer, Split
from hybridproxy.planner.plan import Declined
from hybridproxy.planner.scope import Scope
from hybridproxy.planner.split_top import branch_limit
from hybridproxy.planner.terms import Term
from hybridproxy.sql.tree import Call, Node

_AFTER_GROUPING = terms.AGGREGATE | terms.WINDOW
_DECIDED_BY_TYPE = frozenset({"isNull", "isNotNull", "isNullable", "toTypeName", "ignore"})


def aggregates(scope: Scope) -> bool:
    select = scope.select
    nodes = (*select.items, *select.after_filters())
    return bool(select.group_by) or any(scope.term(n).traits & terms.AGGREGATE for n in nodes)


def split_groups(outer: Outer) -> Split:
    select, feed = outer.select, outer.feed
    by_all = len(select.group_by) == 1 and outer.scope.is_shorthand(select.group_by[0])
    found = _all_keys(outer) if by_all else [k for n in select.group_by for k in _keys(outer, n)]
    exports = Exports()
    keys = _export_keys(outer, found, exports)
    # A branch without rows must send none, if the outer query would take its defaults for data.
    needs_rows = bool(select.group_by) and not keys
    explicit: dict[str, str] = {}
    clauses = [*outer.items, *map(outer.scope.term, select.after_filters())]
    shifted = any(_is_extreme_of_arithmetic(part) for clause in clauses for part in clause.walk())
    if shifted and (select.totals or select.grouping):
        raise DeclinedError(Declined("aggregate", "min or max of arithmetic has a subtotal"))
    keeps_empty = shifted and not select.group_by

    def swap(term: Term) -> str | None:
        nonlocal needs_rows
        if term.kind != "aggregate":
            return _key_or_part(term, keys)
        split = split_aggregate(term, outer.scope, feed.sql)
        if isinstance(split, Declined):
            raise DeclinedError(split)
        if split.explicit:
            explicit[split.partial] = split.explicit
        partial = exports.add(split.partial, lambda: split.partial)
        if split.needs_rows and keeps_empty:
            rows = exports.add("count()", lambda: "count()")
            merged = f"{term.name}If({partial}, {rows} > 0)"
            if _is_extreme_of_arithmetic(term):
                return f"if(sum({rows}) = 0, {split.merge(partial)}, {merged})"
            return merged
        needs_rows |= split.needs_rows
        return split.merge(partial)

    changes = outer.edits(swap)
    if by_all:
        changes.append((select.group_by[0].start, select.group_by[0].end, ", ".join(keys.values())))
    if not exports.columns:
        raise DeclinedError(Declined("shape", "nothing is computed from the rows"))
    tail = f" GROUP BY {', '.join(keys.values())}" if keys else " HAVING count() > 0" * needs_rows
    explicit_head = exports.head(explicit) if explicit else ""
    return Split(exports.head(), tail, changes, groups=bool(keys), explicit_head=explicit_head)


def _is_extreme_of_arithmetic(term: Term) -> bool:
    """ClickHouse may compute min(x + 1) as min(x) + 1, which over no rows is 1 and not 0."""
    arithmetic = ("plus", "minus", "multiply", "divide", "negate")
    return term.name in ("min", "max") and any(arg.name in arithmetic for arg in term.args)


def split_distinct(outer: Outer) -> Split:
    select = outer.select
    if select.having or select.qualify or select.totals:
        raise DeclinedError(Declined("shape", "DISTINCT follows a further filter"))
    exports = Exports()
    keys = _export_keys(outer, outer.items, exports)
    later = [outer.term(n) for n in select.after_filters() if not outer.scope.is_shorthand(n)]
    if not keys or any(t.traits & terms.WINDOW for t in later):
        raise DeclinedError(Declined("shape", "DISTINCT is over constants or windows"))
    changes = outer.edits(lambda term: _key_or_part(term, keys, strict=True))
    rows = None if select.order_by or select.limit_by else branch_limit(outer, select.limit)
    return Split(f"DISTINCT {exports.head()}", f" LIMIT {rows}" if rows else "", changes)


def _export_keys(outer: Outer, found: list[Term], exports: Exports) -> dict[Hashable, str]:
    keys = {}
    for term in found:
        if declined := refuse(term, _AFTER_GROUPING):
            raise DeclinedError(declined)
        if (outer.select.grouping or outer.select.totals) and _may_be_folded(term):
            raise DeclinedError(Declined("shape", "a key may be constant, which subtotals show"))
        if term.traits & terms.ROW:  # constants stay in the outer query, where they are constant
            keys[term.key] = exports.add(term.key, functools.partial(outer.feed.sql, term))
    return keys


def _may_be_folded(term: Term) -> bool:
    """Whether ClickHouse might see a constant in it. That keeps its value in a subtotal's row."""
    if not term.traits & terms.ROW or term.kind != "call":
        return False
    constant = [not arg.traits & terms.ROW or _may_be_folded(arg) for arg in term.args]
    if term.name in ("and", "or"):
        return any(constant)
    if term.name in ("if", "multiIf", "coalesce", "ifNull"):
        return constant[0]
    return term.name in _DECIDED_BY_TYPE or all(constant) or is_always_null(term)


def _key_or_part(term: Term, keys: dict[Hashable, str], strict: bool = False) -> str | None:
    if not term.traits & terms.ROW:
        return None
    if term.key in keys:
        return keys[term.key]
    if term.kind != "call" or (strict and term.name == "arrayJoin"):
        raise DeclinedError(Declined("shape", "a column is neither a key nor aggregated"))
    return None


def _keys(outer: Outer, node: Node) -> list[Term]:
    if isinstance(node, Call) and node.name == "tuple":
        if outer.select.grouping == "SETS":
            return [outer.element(element) for element in node.args]
        raise DeclinedError(Declined("shape", "a tuple in GROUP BY may or may not be unpacked"))
    return [outer.element(node)]


def _all_keys(outer: Outer) -> list[Term]:
    """What GROUP BY ALL means: the largest parts of the items that hold no aggregate."""

    def parts(term: Term) -> Iterator[Term]:
        if not term.traits & _AFTER_GROUPING:
            yield term
        elif term.kind != "aggregate":
            for arg in term.args:
                yield from parts(arg)

    found = [part for item in outer.items for part in parts(item)]
    constants = [term for term in found if not term.traits & terms.ROW]
    unclear = any(item.traits & terms.WINDOW for item in outer.items) or any(
        part.name in ("grouping", "lambda") or part.traits & terms.LOCAL for part in found
    )
    if unclear or len(constants) == len(found) or (constants and outer.select.grouping):
        raise DeclinedError(Declined("shape", "the keys of GROUP BY ALL are not certain"))
    return found
