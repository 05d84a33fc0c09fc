"""Changes to the text of a logged query. Each is made for both sides alike. They raise SqlError."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from hybridproxy.model import TableName
from hybridproxy.sql.lexer import Token, tokenize, tokens_of, unquote
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Call, Cte, Name, Query, Select, Source, walk

FORMAT = "TSVWithNamesAndTypes"
_ENDS_A_CLAUSE = ("FORMAT", "SETTINGS", ";")
_DIRECTIONS = ("ASC", "DESC", "ASCENDING", "DESCENDING")  # after a column that is named `format`


def called_names(text: str) -> set[str]:
    """Every name that a parenthesis follows: functions and table functions among them."""
    return {
        unquote(token.text)
        for token, after in itertools.pairwise(tokens_of(text))
        if after.key == "(" and token.kind in ("word", "quoted")
    }


def for_replay(text: str, settings: Mapping[str, str]) -> str:
    """Its result comes back in FORMAT, and its own SETTINGS do not overrule these."""
    tokens, edits = list(tokenize(text)), Edits(text)
    depth, has_settings = 0, False
    for at, token in enumerate(tokens[:-2]):
        second, third = tokens[at + 1], tokens[at + 2]
        if token.key == "(":
            depth += 1
        elif token.key == ")":
            depth -= 1
        elif token.key == "SETTINGS":
            has_settings = True
        elif has_settings and token.text in settings and second.key == "=":
            edits.replace(third.start, third.end, literal(settings[token.text]))
        elif not depth and (token.key, second.key) == ("INTO", "OUTFILE"):
            edits.replace(token.start, next(filter(_ends_a_clause, tokens[at:])).start, " ")
        elif not depth and token.key == "FORMAT" and _names_a_format(second, third):
            edits.replace(second.start, second.end, FORMAT)
    return str(edits.splice())


def _ends_a_clause(token: Token) -> bool:
    return token.key in _ENDS_A_CLAUSE or token.kind == "end"


def _names_a_format(token: Token, after: Token) -> bool:
    is_name = token.kind in ("word", "quoted") and token.key not in _DIRECTIONS
    return is_name and _ends_a_clause(after)


def tables_in(query: Query, database: str) -> Iterator[tuple[Select, Source, TableName]]:
    """Each table after FROM or JOIN, with the SELECT that reads it."""
    ctes = [node for node in walk(query) if isinstance(node, Cte)]
    for select in (node for node in walk(query) if isinstance(node, Select)):
        for source in select.sources:
            if not isinstance(source, Source) or not isinstance(source.table, Name):
                continue
            parts = source.table.parts
            # Within a CTE, its own name still means the table.
            is_cte = any((cte.name,) == parts and cte.end <= source.start for cte in ctes)
            if len(parts) <= 2 and not is_cte:
                yield select, source, TableName(*(database, *parts)[-2:])


def retargeted(text: str, database: str, targets: Mapping[TableName, str]) -> str:
    """With other SQL in the place of some tables, under the names that the query knows them by."""
    query, edits = parse_query(text), Edits(text)
    for _, source, name in tables_in(query, database):
        if name in targets:
            alias = "" if source.alias else f" AS {identifier(name.name)}"
            edits.replace(source.table.start, source.table.end, targets[name] + alias)
    _unqualify_columns(query, targets, edits)
    return str(edits.splice())


def restricted(
    text: str, database: str, names: Collection[TableName], condition: str, hidden: Sequence[str]
) -> str:
    """It reads only the rows that satisfy a condition. `hidden` are the columns that `*` lacks."""
    query, edits = parse_query(text), Edits(text)
    columns = ", ".join(["*", *map(identifier, hidden)])
    for select, source, name in tables_in(query, database):
        if name not in names:
            continue
        table = name.sql
        if source.final:
            table += " FINAL"
        if source.sample:
            table += " SAMPLE {} OFFSET {}".format(*source.sample)
        alias = identifier(source.alias or name.name)
        rows = f"(SELECT {columns} FROM {table} WHERE {condition})"
        edits.replace(source.table.start, source.end, f"{rows} AS {alias}")
        _prewhere_to_where(select, edits)
    _unqualify_columns(query, names, edits)
    return str(edits.splice())


def _prewhere_to_where(select: Select, edits: Edits) -> None:
    """A subquery takes no PREWHERE."""
    if not (prewhere := select.prewhere):
        return
    before = [token for token in tokens_of(edits.source) if token.end <= prewhere.start]
    edits.replace(before[-1].start, prewhere.start, "WHERE (")
    if select.where:
        edits.replace(prewhere.end, select.where.start, ") AND (")
    end = (select.where or prewhere).end
    edits.replace(end, end, ")")


def _unqualify_columns(query: Query, tables: Collection[TableName], edits: Edits) -> None:
    """An alias has no database, so `db.events.id` becomes `events.id`."""
    for node in walk(query):
        if isinstance(node, Name) and len(node.parts) > 2 and node.parts[:2] in tables:
            edits.replace(node.start, node.end, ".".join(map(identifier, node.parts[1:])))


def at_time(text: str, seconds: int) -> str:
    """With the clock stopped."""
    edits = Edits(text)
    for call in (node for node in walk(parse_query(text)) if isinstance(node, Call)):
        given = [text[each.start : each.end] for each in call.args]
        if call.name.lower() in ("now", "current_timestamp"):
            edits.replace(call.start, call.end, f"toDateTime({', '.join([str(seconds), *given])})")
        elif call.name.lower() == "now64":
            rest = ", ".join(given) or "3"
            edits.replace(call.start, call.end, f"toDateTime64({seconds}, {rest})")
    return str(edits.splice())
