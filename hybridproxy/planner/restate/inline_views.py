"""Put a view's query in its place, where the view reads a table that is tiered in place.

SELECT * FROM report         ->   SELECT * FROM (SELECT count() FROM db.events) AS report
SELECT * FROM since(d = 7)   ->   SELECT * FROM (SELECT ... WHERE d >= CAST(7, 'UInt8')) AS since
"""

from __future__ import annotations

from hybridproxy.model import Dependent
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.rewrite.substitute import rename
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Alias, Call, Name, Node, Parameter, Query, Source, Star, walk
from hybridproxy.statements.volatility import depends_on


def inline_views(bound: Bound, context: Context, probes: Probes) -> Edits:
    edits = Edits(bound.text)
    for mention, dependent in bound.dependents:
        if query := view_query(bound.text, mention.source, dependent, probes):
            rename(mention, f"({query}\n)", edits)
    return edits


def view_query(text: str, source: Source, view: Dependent, probes: Probes | None = None) -> str:
    """The query that can stand in for a view, with its arguments filled in. Empty if none can.

    Without `probes`, its columns may have other names.
    """
    call = source.table
    if not isinstance(call, Call) or not view.select:
        return view.select
    try:
        query = parse_query(view.select)
    except SqlError:
        return ""
    arguments, edits = _arguments(text, call), Edits(view.select)
    for node in walk(query):
        if isinstance(node, Parameter):
            if node.name not in arguments:
                return ""
            edits.replace(node.start, node.end, _converted(arguments[node.name], node.type))
    items = _items(query)
    unnamed = [item for item in items if not isinstance(item, Alias) and _has_parameter(item)]
    if unnamed and any(isinstance(item, Star) for item in items):
        return ""
    if unnamed and probes:  # ClickHouse names such a column after the parameter's value
        columns = probes.ask(f"DESCRIBE (SELECT * FROM {text[call.start : call.end]})")
        for item, column in zip(items, columns or (), strict=False):
            if item in unnamed:
                value = edits.splice(item.start, item.end)
                edits.replace(item.start, item.end, f"{value} AS {identifier(column[0])}")
    return str(edits.splice())


def _arguments(text: str, call: Call) -> dict[str, str]:
    """The arguments that mean the same inside the view's query, however often they stand there."""
    found = {}
    for argument in call.args:
        if not isinstance(argument, Call) or argument.name != "equals":
            continue
        name, value = argument.args[0], argument.args[-1]
        has_name = any(isinstance(node, Name) for node in walk(value, into_queries=False))
        if isinstance(name, Name) and not has_name and "volatile" not in depends_on(value):
            found[name.parts[0]] = text[value.start : value.end]
    return found


def _converted(value: str, kind: str) -> str:
    """The argument as ClickHouse takes it: printed, and read as the parameter's type."""
    return f"CAST(toString({value}), {literal(kind)})"


def _items(query: Query) -> list[Node]:
    first = query.members[0]
    return _items(first) if isinstance(first, Query) else first.items


def _has_parameter(node: Node) -> bool:
    return any(isinstance(each, Parameter) for each in walk(node))
