"""What a statement or a mutation would do to a table's cold rows, if they lay in the hot table."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hybridproxy.model import TableName
from hybridproxy.sql.commands import Command, TtlRule
from hybridproxy.sql.ddl import parse_commands, parse_mutation
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Name, Node, conjuncts, walk
from hybridproxy.statements.partitions import partition_id, rows_of
from hybridproxy.statements.verdicts import RULES, Reach
from hybridproxy.statements.volatility import Dependence, NatureOf, depends_on


@dataclass(frozen=True)
class Effect:
    """One command that removes rows or changes their values."""

    kind: str  # a key of RULES, or "" if the text is not understood
    reach: Reach  # DELETES, REWRITES, COLUMN, EXPIRY or TABLE
    predicate: str = "1"  # true of every row that it reaches, and perhaps of more
    steady: str = "1"  # the same, without the conditions that are volatile
    removes: str = ""  # true of exactly the rows that leave the table. Empty if none is known.
    # Unless this is empty, `predicate` may since have become true of other rows.
    depends_on: frozenset[Dependence] = frozenset()
    column: str = ""  # of a command on one column

    @property
    def understood(self) -> bool:
        return bool(self.kind)


NOT_UNDERSTOOD = Effect("", Reach.REWRITES)


def effects_of_statement(
    text: str,
    names: Collection[TableName],
    partition_key: str,
    database: str,
    params: Mapping[str, str] | None = None,
) -> list[Effect]:
    """For the table that has any of `names`. `database` is where a bare name is looked up."""
    try:
        commands = parse_commands(text, params)
        found = []
        for command in commands:
            if command.kind not in RULES:
                return [NOT_UNDERSTOOD]
            for reach in reaches(command, names, database):
                if _changes_rows(command, reach):
                    found.append(effect_of(text, command, reach, partition_key))
        return found
    except SqlError:
        return [NOT_UNDERSTOOD]


def effects_of_mutation(text: str, partition_key: str) -> list[Effect]:
    """For a `command` of system.mutations."""
    try:
        found = []
        for command in parse_mutation(text):
            if command.kind not in RULES:
                return [NOT_UNDERSTOOD]
            reach = RULES[command.kind].reach
            if _changes_rows(command, reach):
                found.append(effect_of(text, command, reach, partition_key))
        return found
    except SqlError:
        return [NOT_UNDERSTOOD]


def reaches(command: Command, names: Collection[TableName], database: str) -> list[Reach]:
    """One for each role in which the command names the table, or takes it in with its database."""
    rule, found = RULES[command.kind], []
    if any(is_subject(command, name, database) for name in names):
        found.append(rule.reach)
    if command.other and resolved(command.other, database) in names:
        found.append(rule.other)
    return found


def resolved(name: Name, database: str) -> TableName:
    return TableName(name.parts[0] if len(name.parts) > 1 else database, name.parts[-1])


def is_subject(command: Command, table: TableName, database: str) -> bool:
    if command.table:
        return resolved(command.table, database) == table
    if command.databases:
        if table.database not in command.databases:
            return False
        database = command.databases[0]
    elif not command.kind.endswith(" ALL") or table.database in command.except_databases:
        return False
    if any(resolved(name, database) == table for name in command.except_tables):
        return False
    return not command.like or _is_like(table.name, *command.like)


def effect_of(
    text: str, command: Command, reach: Reach, partition_key: str, nature_of: NatureOf | None = None
) -> Effect:
    if reach is Reach.EXPIRY:
        return _expiry(text, command, command.ttl)
    if command.column and command.column.ttl:
        return _expiry(text, command, [TtlRule(command.column.ttl)])
    wide, exact, steady = [], [], []
    if command.partitions:
        pairs = [rows_of(text, partition, partition_key) for partition in command.partitions]
        wide.append(joined("OR", [pair[0] for pair in pairs]))
        exact.append(joined("OR", [pair[1] for pair in pairs]))
        steady += wide
    if command.where:
        where = _over_columns(text, command.where, partition_key)
        wide.append(where)
        exact.append(where)
        for each in conjuncts(command.where):
            if "volatile" not in depends_on(each, nature_of):
                steady.append(_over_columns(text, each, partition_key))
    if _is_lightweight_delete(text, command):
        reach = Reach.DELETES
    removes = joined("AND", exact) if reach is Reach.DELETES else ""
    return Effect(
        command.kind,
        reach,
        predicate=joined("AND", wide),
        steady=joined("AND", steady),
        removes=removes,
        depends_on=frozenset(depends_on(command.where, nature_of) if command.where else ()),
        column=command.column.name if command.column else "",
    )


def _expiry(text: str, command: Command, rules: list[TtlRule]) -> Effect:
    """The rows that have expired by now."""
    expired = []
    for rule in rules:
        if rule.action == "GROUP BY":  # the rules after it were not read
            return Effect(command.kind, Reach.EXPIRY)
        if rule.action == "DELETE":
            moment = text[rule.expression.start : rule.expression.end]
            terms = [f"({moment}) <= now()", f"toInt64({moment}) != 0"]  # zero means never
            if rule.where:
                terms.append(text[rule.where.start : rule.where.end])
            expired.append(joined("AND", terms))
    predicate = joined("OR", expired)
    return Effect(
        command.kind,
        Reach.COLUMN if command.column else Reach.EXPIRY,
        predicate,
        removes="" if command.column else predicate,
        depends_on=frozenset({"clock"}),
        column=command.column.name if command.column else "",
    )


def _changes_rows(command: Command, reach: Reach) -> bool:
    if reach is Reach.EXPIRY:
        return any(rule.changes_rows for rule in command.ttl)
    if reach is Reach.COLUMN and command.column and command.kind != "ALTER MATERIALIZE COLUMN":
        # The published views follow a column that is added, dropped, cleared or renamed.
        column = command.column
        retypes = command.kind == "ALTER MODIFY COLUMN" and bool(column.type)
        return retypes or column.ttl is not None
    return reach in (Reach.DELETES, Reach.REWRITES, Reach.COLUMN, Reach.TABLE)


def _is_lightweight_delete(text: str, command: Command) -> bool:
    assigned = [(name, text[value.start : value.end]) for name, value in command.assignments]
    return assigned == [("_row_exists", "0")]


def _over_columns(text: str, where: Node, partition_key: str) -> str:
    """The predicate without `_partition_id`, which only a part knows."""
    edits = Edits(text)
    for node in walk(where, into_queries=False):
        if isinstance(node, Name) and node.parts == ("_partition_id",):
            edits.replace(node.start, node.end, partition_id(partition_key))
    return str(edits.splice(where.start, where.end))


def joined(operator: str, predicates: list[str]) -> str:
    """The predicates under AND or OR. Empty if any of them is."""
    if not all(predicates):
        return ""
    if len(predicates) > 1:
        return f" {operator} ".join(f"({each})" for each in predicates)
    return predicates[0] if predicates else "1"


def _is_like(name: str, operator: str, pattern: str) -> bool:
    wildcards = {"%": ".*", "_": "."}
    pieces = re.findall(r"\\[%_\\]|.", re.sub("%+", "%", pattern), re.DOTALL)
    if pieces.count("%") > 4:  # Python's engine backtracks, so the table is taken to be meant
        return True
    expression = "".join(wildcards.get(piece) or re.escape(piece[-1]) for piece in pieces)
    flags = re.DOTALL | re.IGNORECASE if operator.endswith("ILIKE") else re.DOTALL
    return (re.fullmatch(expression, name, flags) is not None) != operator.startswith("NOT")
