"""Evaluate a predicate later than it ran."""

from __future__ import annotations

from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Call, conjuncts, walk
from hybridproxy.statements.volatility import depends_on

_CLOCKS = {
    "now": "toDateTime({})",
    "now64": "toDateTime64({}, 3)",
    "today": "toDate(toDateTime({}))",
    "yesterday": "(toDate(toDateTime({})) - 1)",
}


def at_time(predicate: str, seconds: int) -> str:
    """With the clock stopped. Its rarer spellings are left as they are."""
    edits = Edits(predicate)
    for node in walk(parse_expression(predicate)):
        if isinstance(node, Call) and not node.args and node.name.lower() in _CLOCKS:
            edits.replace(node.start, node.end, _CLOCKS[node.name.lower()].format(seconds))
    return str(edits.splice())


def stable_part(predicate: str) -> str:
    """The conditions that depend on the row alone. They are true of at least the same rows."""
    root = parse_expression(predicate)
    if not depends_on(root):
        return predicate
    stable = [each for each in conjuncts(root) if not depends_on(each)]
    return " AND ".join(f"({predicate[each.start : each.end]})" for each in stable) or "1"
