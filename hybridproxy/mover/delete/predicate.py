"""Check a delete's predicate: it must pick the same rows on every server and in the lake."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.errors import HybridError
from hybridproxy.planner.functions import QUESTION, Functions
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.mentions import mentions
from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Call, Name, Node, Parameter, Source, walk
from hybridproxy.statements.volatility import NatureOf, depends_on
from hybridproxy.tables.definition import Definition

_USER_FUNCTIONS = "SELECT name, create_query FROM system.functions WHERE origin != 'System'"


class Predicate(NamedTuple):
    typed: str
    sql: str  # in brackets, with the clock's values written in

    @property
    def reads_other_tables(self) -> bool:
        return "subquery" in depends_on(self.sql)


async def checked_predicate(clickhouse: ClickHouse, definition: Definition, text: str) -> Predicate:
    try:
        tree = parse_expression(text)
    except SqlError as error:
        raise HybridError(f"--where is not one expression: {error}.") from None
    _check_tables(definition, text, tree)
    calls = await _calls(clickhouse, definition, tree)
    nature_of = await _natures(clickhouse)
    edits = Edits(text)
    for node, function in calls:
        found = depends_on(function, nature_of)
        if "volatile" in found:
            raise HybridError(
                f"--where calls {function.name}(), which could pick other rows in each segment. "
                "Write its value in, or for a sample use a hash, such as cityHash64(id) % 10 = 0."
            )
        if "clock" in found:
            edits.replace(node.start, node.end, await _now(clickhouse, text[node.start : node.end]))
    predicate = Predicate(text, f"({edits.splice(tree.start, tree.end)})")
    if refusal := await refusal_of(clickhouse, definition, predicate):
        raise HybridError(f"ClickHouse refuses --where: {refusal}.")
    return predicate


async def refusal_of(clickhouse: ClickHouse, definition: Definition, predicate: Predicate) -> str:
    """ClickHouse's reason, if it cannot evaluate the predicate on the table's columns."""
    # Virtual columns, which only the hot table has, are left out of what it can name.
    names = ", ".join(identifier(column.name) for column in definition.columns)
    rows = f"(SELECT {names} FROM {definition.segments[0].table.sql} LIMIT 1)"
    try:
        await clickhouse.execute(f"SELECT count() FROM {rows} WHERE {predicate.sql}", EXACT)
    except ClickHouseError as error:
        return brief(error)
    return ""


def _check_tables(definition: Definition, text: str, tree: Node) -> None:
    for node in walk(tree):
        if isinstance(node, Parameter):
            raise HybridError("--where has a query parameter. Write its value in.")
        if isinstance(node, Source) and isinstance(node.table, Name) and len(node.table.parts) == 1:
            raise HybridError(f"--where reads {node.table.parts[0]}. Write it with its database.")
    for name in sorted({definition.name, *definition.objects(), *definition.sources()}):
        if mentions(text, name, definition.name.database):
            raise HybridError(
                f"--where reads {name}, which the delete changes. List the values instead."
            )


async def _calls(
    clickhouse: ClickHouse, definition: Definition, tree: Node
) -> list[tuple[Node, Call]]:
    """Each call of a function, with a call of that function alone, without its arguments."""
    columns, outer = {column.name for column in definition.columns}, list(walk(tree, False))
    found = []
    for node in walk(tree):
        name = ""
        if isinstance(node, Call) and not node.operator:
            name = node.name
        elif isinstance(node, Name) and len(node.parts) == 1 and node.parts[0] not in columns:
            # ClickHouse calls some functions without brackets, where no column has their name.
            may_be_a_call = any(node is each for each in outer) or "clock" in depends_on(node)
            if may_be_a_call and await _has_a_value(clickhouse, node.parts[0]):
                name = node.parts[0]
        if name:
            call = parse_expression(f"{identifier(name)}()")
            assert isinstance(call, Call)
            found.append((node, call))
    return found


async def _has_a_value(clickhouse: ClickHouse, name: str) -> bool:
    with contextlib.suppress(ClickHouseError):
        await clickhouse.execute(f"SELECT {identifier(name)}", QUIET)
        return True
    return False


async def _natures(clickhouse: ClickHouse) -> NatureOf:
    """By the server's own list. A function that a user defined is judged by its body."""
    functions = Functions(await clickhouse.rows(QUESTION, QUIET))
    defined = dict(map(tuple, await clickhouse.rows(_USER_FUNCTIONS, QUIET)))

    def nature_of(name: str) -> str:
        if name not in defined:
            # The rest are aggregates, table functions, and names that ClickHouse will refuse.
            return "volatile" if functions.nature(name) == "volatile" else "pure"
        with contextlib.suppress(SqlError):  # an executable one has no body
            if not depends_on(defined[name].partition(" AS ")[2], nature_of):
                return "pure"
        return "volatile"

    return nature_of


async def _now(clickhouse: ClickHouse, call: str) -> str:
    """The value that a function of the clock has at present, as a constant."""
    [[value, kind]] = await clickhouse.rows(f"SELECT toString({call}), toTypeName({call})")
    return f"CAST({literal(value)}, {literal(kind)})"
