"""Tell the events of statements that a mover has recorded from those that went round the proxy."""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.ledger.statements import Statement
from hybridproxy.model import digest
from hybridproxy.sql.ddl import parse_mutation
from hybridproxy.sql.lexer import SqlError
from hybridproxy.statements.marks import recorded
from hybridproxy.statements.work import signature
from hybridproxy.tables.witness.testimony import Event

_CLOCK_SKEW_SECONDS = 5


def is_recorded(event: Event, statements: Iterable[Statement]) -> bool:
    return any(_is_of(event, statement) for statement in statements)


def _is_of(event: Event, statement: Statement) -> bool:
    if event.id in statement.events or recorded(statement.id) in event.text:
        return True
    began = event.started_at or event.at
    if began < statement.at - _CLOCK_SKEW_SECONDS:
        return False
    if statement.answered_at and began > statement.answered_at + _CLOCK_SKEW_SECONDS:
        return False
    if not event.is_mutation:
        return digest(event.query_id) == statement.query_id
    try:
        commands = parse_mutation(event.text)
    except SqlError:
        return False
    return all(signature(event.text, command) in statement.unmarked for command in commands)
