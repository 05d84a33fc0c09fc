"""Keep the column names that the plain table gives, although the expressions change.

    SELECT sum(x) / count()   ->   SELECT sum(p0) / sum(p1) AS `divide(sum(x), count())`

The commonest shapes are named here. For all others ClickHouse is asked.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.probes import Probes
from hybridproxy.sql import tree
from hybridproxy.sql.splice import Edit, Edits
from hybridproxy.sql.tree import Alias, Call, Literal, Name, Node, Star, Subquery

_ARITHMETIC = frozenset({"plus", "minus", "multiply", "divide"})
_NAMED_AS_WRITTEN = re.compile(r"to(Date|Year|Month|Monday|YYYYMM|StartOf\w+|String)|round")
_WRITTEN_CANONICALLY = re.compile(r"0|[1-9]\d{0,9}|0\.\d{0,3}[1-9]")


def is_numbered(item: Node, scope: Scope) -> bool:
    """Whether its name would change with the number of subqueries, or with GLOBAL."""
    if isinstance(item, Alias):
        return False
    return any(
        isinstance(node, Subquery) or (isinstance(node, Call) and scope.reads_a_table(node))
        for node in tree.walk(item, into_queries=False)
    )


class Names:
    def __init__(self, stand_in: Callable[[], Edits], probes: Probes) -> None:
        """`stand_in` reads a segment for each hybrid table, and changes nothing else."""
        self._stand_in, self._probes = stand_in, probes

    def of(self, item: Node, scope: Scope) -> str | None:
        """The name of the item's column, or None while it is not known."""
        return _obvious(item, scope) or self._described(item, scope)

    def _described(self, item: Node, scope: Scope) -> str | None:
        """Ask ClickHouse for the name of the item's column."""
        items = scope.select.items
        rows = self._probes.ask(
            f"DESCRIBE ({self._query_to_describe(scope)}\n){scope.settings.clause}"
        )
        index = items.index(item)
        is_star = [isinstance(each, Star) for each in items]
        if not rows or (not any(is_star) and len(rows) != len(items)):
            return None
        # A star stands for any number of columns, so count from an end that has none in between.
        if not any(is_star[:index]):
            return str(rows[index][0])
        if not any(is_star[index:]):
            return str(rows[index - len(items)][0])
        return None

    def _query_to_describe(self, scope: Scope) -> str:
        """The SELECT, without filters that cannot matter, so that one answer serves many."""
        select, text = scope.select, self._stand_in().splice
        dropped: list[Edit] = []
        filters = [node for node in (select.prewhere, select.where) if node]
        defines = any(isinstance(node, Alias) for each in filters for node in tree.walk(each))
        if filters and not defines and not any(is_numbered(i, scope) for i in select.items):
            dropped.append((select.from_end, select.filters_end, " "))
        withs = ", ".join(str(text(node.start, node.end)) for node in scope.withs)
        query = text(select.start, select.end, dropped)
        return f"WITH {withs} SELECT * FROM ({query}\n)" if withs else str(query)


def _obvious(node: Node, scope: Scope) -> str | None:
    """The name of an item of one of the commonest shapes. None for any other."""
    if isinstance(node, Alias):
        return node.name
    if len(scope.select.sources) != 1:
        return None
    if isinstance(node, Name):
        return scope.short_name(node) or None
    if isinstance(node, Literal):
        return node.text if _WRITTEN_CANONICALLY.fullmatch(node.text) else None
    if not isinstance(node, Call) or node.detail or node.filter or node.window is not None:
        return None
    if node.operator:
        known = node.name in _ARITHMETIC
    else:
        known = (
            bool(_NAMED_AS_WRITTEN.fullmatch(node.name)) or scope.resolve(node).kind == "aggregate"
        )
    is_over_star = [scope.resolve(arg).key for arg in node.args] == ["*"]
    parameters = _obvious_list(node.parameters, scope)
    arguments = "" if is_over_star else _obvious_list(node.args, scope)
    if not known or parameters is None or arguments is None:
        return None
    name = f"{node.name}Distinct" if node.distinct else node.name
    return f"{name}({parameters})({arguments})" if parameters else f"{name}({arguments})"


def _obvious_list(nodes: Sequence[Node], scope: Scope) -> str | None:
    names = [_obvious(node, scope) for node in nodes]
    return None if None in names else ", ".join(filter(None, names))
