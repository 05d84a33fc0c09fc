"""Whether an expression gives the same value for a row whenever and wherever it is evaluated."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.tree import Call, Name, Node, Subquery, bare, walk

Dependence = Literal["clock", "subquery", "volatile"]
# `Functions.nature`, which knows the server's own list.
NatureOf = Callable[[str], str]

# ClickHouse takes many of these names in any case, and has aliases for them.
_CLOCK = re.compile(
    r"now(64)?|today|yesterday|curdate|current_?(date|time|timestamp)|utc_?timestamp"
    r"|localtime(stamp)?",
    re.IGNORECASE,
)
_LOOKUP = re.compile(r"dict[A-Z].*|joinGet.*|region[A-Z].*")
_VOLATILE = re.compile(
    r"(rand|generate|fuzz|current|running|neighbor|rowNumber|block|(full)?host|server|shard|sleep"
    r"|nowIn|query_?id|initial_?query|connection_?id|get(Setting|Macro|Server|Client|MergeTree)"
    r"|array(Partial)?Shuffle|arrayRandom|dateTimeToUUID|filesystem|transaction|enabled|auth).*"
    r"|FQDN|uptime|version|timezone|file|uuid|user|session_user|database|schema|displayName",
    re.IGNORECASE,
)
MEMBERSHIP = re.compile(r"(global)?(not)?(null)?in", re.IGNORECASE)


def depends_on(expression: str | Node, nature_of: NatureOf | None = None) -> set[Dependence]:
    """What it depends on besides the row. A dictionary counts as a subquery.

    With `nature_of`, a function that the server does not list as deterministic is volatile, and
    so is one that a user defined. Raises SqlError for a text that is not one expression.
    """
    root = parse_expression(expression) if isinstance(expression, str) else expression
    found: set[Dependence] = set()
    for node in walk(root):
        if isinstance(node, Subquery):
            found.add("subquery")
        elif isinstance(node, Name) and _CLOCK.fullmatch(".".join(node.parts)):
            found.add("clock")  # unless a column has the name, it is called without parentheses
        elif isinstance(node, Call) and (dependence := _of_call(node, nature_of)):
            found.add(dependence)
    return found


def _of_call(call: Call, nature_of: NatureOf | None) -> Dependence | None:
    if MEMBERSHIP.fullmatch(call.name) and call.args:
        return "subquery" if isinstance(bare(call.args[-1]), Name) else None
    if call.operator:
        return None
    if _CLOCK.fullmatch(call.name):
        return "clock"
    if _LOOKUP.fullmatch(call.name):
        return "subquery"
    if _VOLATILE.fullmatch(call.name):
        return "volatile"
    if nature_of and nature_of(call.name) in ("volatile", "unknown", "expanding"):
        return "volatile"
    return None
