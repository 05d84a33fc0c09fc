"""Make a command's expressions mean the same on another table, in another session.

DELETE FROM events WHERE events.id IN gone AND day < {before:Date}
DELETE FROM events WHERE `id` IN `db`.`gone` AND day < CAST('2025-01-01', 'Date')
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from hybridproxy.model import TableName
from hybridproxy.sql.commands import Command
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edit
from hybridproxy.sql.tree import Alias, Call, Cte, Name, Node, Parameter, Source, bare, walk
from hybridproxy.sql.types import parse_type
from hybridproxy.statements.volatility import MEMBERSHIP
from hybridproxy.statements.work import expressions_of

_BARE_QUOTE = re.compile(r"(\\.)|'", re.DOTALL)


def tables_read(root: Node, columns: Collection[str]) -> Iterator[Name]:
    """The names of tables in an expression over a table with these columns."""
    nodes = list(walk(root))
    own = {node.name for node in nodes if isinstance(node, Cte | Alias)}
    outer = {id(node) for node in walk(root, into_queries=False)}
    for node in nodes:
        name = None
        if isinstance(node, Source):
            name = node.table
        elif isinstance(node, Call) and MEMBERSHIP.fullmatch(node.name) and node.args:
            name = bare(node.args[-1])
            # Within a subquery, a bare name may be a column of which nothing is known here.
            if isinstance(name, Name) and (name.parts[0] in columns or id(node) not in outer):
                continue
        if isinstance(name, Name) and (len(name.parts) > 1 or name.parts[0] not in own):
            yield name


def name_edits(
    command: Command, table: TableName, columns: Collection[str], database: str
) -> list[Edit]:
    """Give each other table its database, and take the table's own name off its columns."""
    edits: list[Edit] = []
    for root in expressions_of(command):
        tables = list(tables_read(root, columns))
        for name in tables:
            if len(name.parts) == 1:
                edits.append((name.start, name.end, TableName(database, name.parts[0]).sql))
        for node in walk(root, into_queries=False):
            if isinstance(node, Name) and node not in tables and node.parts[0] not in columns:
                edits += _unqualified(node, table)
    return edits


def _unqualified(name: Name, table: TableName) -> list[Edit]:
    for qualifier in (tuple(table), (table.name,)):
        if name.parts[: len(qualifier)] == qualifier and len(name.parts) > len(qualifier):
            return [(name.start, name.end, _written(name.parts[len(qualifier) :]))]
    return []


def parameter_edits(text: str, command: Command, params: Mapping[str, str]) -> list[Edit]:
    """Write the values in. One that has none is left for ClickHouse to name."""
    edits: list[Edit] = []
    for root in expressions_of(command):
        for node in walk(root):
            if isinstance(node, Parameter) and node.name in params:
                edits.append((node.start, node.end, _value(params[node.name], node.type)))
            elif isinstance(node, Name) and "Identifier" in text[node.start : node.end]:
                edits.append((node.start, node.end, _written(node.parts)))
    return edits


def _value(escaped: str, type_name: str) -> str:
    """A parameter is written as a field of TabSeparated, whose escapes are a literal's."""
    kind = parse_type(type_name)
    if escaped == "\\N" and kind.nullable:
        value = "NULL"
    elif kind.core.is_container:  # its strings have quotes and escapes of their own
        value = literal(escaped)
    else:
        value = "'" + _BARE_QUOTE.sub(lambda found: found[1] or "\\'", escaped) + "'"
    return f"CAST({value}, {literal(type_name)})"


def _written(parts: tuple[str, ...]) -> str:
    return ".".join(map(identifier, parts))
