"""The commands by which the lake can follow a statement that went round the proxy."""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.sql.commands import Command
from hybridproxy.sql.ddl import parse_commands, parse_mutation
from hybridproxy.sql.lexer import SqlError, columns_in
from hybridproxy.statements.verdicts import RULES, Reach
from hybridproxy.statements.ways import OF_SUBJECT, Handling, Way
from hybridproxy.statements.work import Alteration, changed_columns, dependences_of, mutation_of
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.witness.testimony import Event


def commands_of(event: Event) -> list[Command]:
    """Empty if its text is not understood."""
    try:
        return parse_mutation(event.text) if event.is_mutation else parse_commands(event.text)
    except SqlError:
        return []


def is_mutating(command: Command) -> bool:
    return OF_SUBJECT.get(command.kind, Handling()).way is Way.MUTATE


def replay_of(definition: Definition, event: Event) -> Alteration | None:
    """For a mutation or a lightweight UPDATE. None unless each cold row would fare just as it
    would have at the time, and stay in its segment."""
    commands = commands_of(event)
    if not all(command.kind in RULES for command in commands):
        return None
    changing = [each for each in commands if RULES[each.kind].reach is not Reach.NOTHING]
    if not changing or not all(map(is_mutating, changing)) or dependences_of(changing):
        return None
    first = definition.segments[0]
    changed = {name for each in changing for name in changed_columns(each, definition.columns)}
    if changed & columns_in(definition.predicates()[first.name]):
        return None
    return mutation_of(event.text, changing, first.partition_key)


def is_overtaken(definition: Definition, event: Event, events: Iterable[Event]) -> bool:
    """Whether a column that it reads or writes has changed since, so that it would mean another
    thing by now."""
    named = columns_in(event.text)
    for command in commands_of(event):
        named |= changed_columns(command, definition.columns)
    for later in events:
        if not later.is_mutation or later.store != event.store or later.order <= event.order:
            continue
        for command in commands_of(later):
            column = command.column
            if column and not command.partitions and named & {column.name, column.new_name}:
                return True
    return False
