"""Statements that change a hybrid table. None may be carried out on the hot rows alone."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from hybridproxy.model import HybridTable
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import Plan, QueryError
from hybridproxy.sql.lexer import SqlError, Token, tokens_of, unquote
from hybridproxy.sql.quote import literal
from hybridproxy.sql.statements import Statement


def plan_change(text: str, statement: Statement, context: Context) -> Plan | None:
    for target in statement.changed:
        if not (table := context.hybrid(target.parts)):
            continue
        try:
            tokens = tokens_of(text)
        except SqlError:
            tokens = []
        rest = [token for token in tokens if token.start >= target.end]
        reaches = list(_reaches(text, statement.verb, rest, table)) if tokens else ["1"]
        deletes = statement.verb == "DELETE" or any(token.key == "DELETE" for token in rest[:4])
        where = shlex.quote(reaches[0] if len(reaches) == 1 and deletes else "PREDICATE")
        command = f"hybridproxy delete {shlex.quote(str(table.name))} --where {where}"
        if not table.in_place and not statement.on_cluster:
            return _refusal(statement.verb, table, command if deletes else "")
        if table.in_place and table.has_cold_rows and reaches:
            return _unless_cold(statement.verb, table, reaches, command, context)
    return None


def _refusal(verb: str, table: HybridTable, command: str) -> Plan:
    first = table.segments[0]
    advice = (
        f"To delete from every segment, run: {command}\nNothing was done"
        if command
        else f"Run it on the table behind a segment, such as {first.source or first.relation}; "
        "columns added there appear here by themselves. To drop it, use hybridproxy remove"
    )
    message = f"{verb} cannot work on {table.name}, which is a hybrid table. {advice}"
    return Plan("view", error=QueryError("NOT_IMPLEMENTED", message))


def _unless_cold(
    verb: str, table: HybridTable, reaches: Sequence[str], command: str, context: Context
) -> Plan:
    message = (
        f"This {verb} would reach rows of {table.name} that have moved to the lake, which "
        f"{table.view} shows. Narrow it to hot rows, or to delete, run: {command}\nNothing was done"
    )
    error = QueryError("NOT_IMPLEMENTED", message)
    if table.name in context.doubts or table.name in context.policies:
        return Plan("view", error=error)  # the caller cannot see all that it would reach
    reached = " OR ".join(f"({each}\n)" for each in reaches)
    cold = (table.settled or table).segments[1:]
    branches = " UNION ALL ".join(
        f"(SELECT 1 FROM {s.relation.sql} WHERE ({s.where}) AND ({reached}) LIMIT 1)" for s in cold
    )
    return Plan("passthrough", refused_if=(f"SELECT count() > 0 FROM ({branches})", error))


def _reaches(text: str, verb: str, tokens: Sequence[Token], table: HybridTable) -> Iterator[str]:
    """For each command that removes or rewrites rows, a predicate that is true of them."""
    keys = [token.key for token in tokens]
    if verb == "TRUNCATE" or (
        verb == "OPTIMIZE" and "DEDUPLICATE" in keys and "PARTITION" not in keys
    ):
        yield "1"
    partition_key = table.segments[0].partition_key
    partition_id = (
        f"partitionID{partition_key if partition_key[:1] == '(' else f'({partition_key})'}"
    )
    mutates, until = verb in ("DELETE", "UPDATE"), 0
    for at, token in enumerate(tokens):
        before = keys[at - 1] if at else ""
        if token.start < until:
            continue
        if token.key in ("DELETE", "UPDATE") and "TTL" not in keys[:at]:
            mutates = True
        elif token.key == "WHERE" and mutates and _depth(keys[:at]) <= (keys[0] == "("):
            clause = _clause(tokens[at + 1 :], ("SETTINGS",))
            yield text[clause[0].start : (until := clause[-1].end)] if clause else "1"
            mutates = False
        elif token.key in ("PARTITION", "PART") and not mutates:
            clears = before == "IN" and "CLEAR" in keys[:at] and "COLUMN" in keys[:at]
            moves = before == "MOVE" and "TABLE" in keys[at:]
            removes = before in ("DROP", "DETACH", "REPLACE") or "DEDUPLICATE" in keys
            value = _clause(tokens[at + 1 :], ("TO", "FROM", "SETTINGS", "FINAL", "DEDUPLICATE"))
            if not (clears or moves or removes):
                continue
            if not value or not partition_key or value[0].key == "ALL":
                yield "1"
            elif value[0].key == "ID" or token.key == "PART":
                named = value[-1].kind == "string"
                name = unquote(value[-1].text).partition("_")[0]
                yield f"{partition_id} = {literal(name)}" if named else "1"
            else:
                yield f"({partition_key}) = {text[value[0].start : value[-1].end]}"


def _depth(keys: Sequence[str]) -> int:
    return keys.count("(") - keys.count(")")


def _clause(tokens: Sequence[Token], ends: Sequence[str]) -> Sequence[Token]:
    depth = 0
    for at, token in enumerate(tokens):
        depth += (token.key in ("(", "[")) - (token.key in (")", "]"))
        if depth < 0 or (not depth and token.key in (",", ";", *ends)):
            return tokens[:at]
    return tokens
