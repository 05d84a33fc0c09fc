"""Whether rows may have come into a hot table other than by an insert, as in a restore.

A late row that equals a trimmed one is just a row. Only after such an event is it a conflict.
"""

from __future__ import annotations

from hybridproxy.ledger.state import SourceLedger
from hybridproxy.sql.ddl import parse_commands
from hybridproxy.sql.lexer import SqlError
from hybridproxy.statements.effects import is_subject, resolved
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.witness.testimony import Event

_INTO_ITS_TABLE = (
    "ALTER ATTACH PARTITION",
    "ALTER ATTACH PART",
    "ALTER ATTACH PARTITION FROM",
    "ALTER REPLACE PARTITION",
)


def attaches_parts(definition: Definition, event: Event) -> bool:
    """A statement that cannot be read is taken to."""
    if event.is_mutation:
        return False
    try:
        commands = parse_commands(event.text)
    except SqlError:
        return True
    tables = definition.hot_tables
    for command in commands:
        if command.kind.startswith("RESTORE"):
            return True  # it may give a table another name
        if command.kind == "ALTER MOVE PARTITION TO TABLE" and command.other:
            is_target = resolved(command.other, event.database) in tables
        else:
            is_ours = any(is_subject(command, table, event.database) for table in tables)
            is_target = is_ours and command.kind in _INTO_ITS_TABLE
        if is_target:
            return True
    return False


def optimizes(event: Event) -> bool:
    """Whether it forced a merge, which can take rows out of a table whose rows cancel."""
    try:
        commands = [] if event.is_mutation else parse_commands(event.text)
    except SqlError:
        return True
    return any(command.kind.startswith("OPTIMIZE") for command in commands)


def may_be_restored(definition: Definition, ledger: SourceLedger) -> bool:
    """Until a mover has looked. Without a query log, nothing rules it out."""
    witnessed = definition.witnessed
    if ledger.recreated or not witnessed or not witnessed.has_log:
        return True
    return witnessed.attached_at > ledger.attachments_heard
