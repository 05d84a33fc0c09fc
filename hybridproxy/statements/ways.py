"""How each kind of statement is carried out on cold rows, and which rights it takes.

A kind that reaches a cold row and is not listed here is refused.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from hybridproxy.model import TableName
from hybridproxy.sql.commands import Command
from hybridproxy.sql.quote import identifier


class Way(enum.Flag):
    """What is done for the cold rows that a command concerns. The hot table gets it as it is."""

    REFUSED = 0
    MUTATE = enum.auto()  # their files go through a scratch table, where the same command runs
    DROP = enum.auto()  # the lake loses them
    BRING_BACK = enum.auto()  # first the hot table gets them back, so ClickHouse sees them all
    RECORD = enum.auto()  # the lake needs no command, but must not take it for a stranger's
    PART = enum.auto()  # the history goes wherever the table goes


class Handling(NamedTuple):
    way: Way = Way.REFUSED
    # The least that ClickHouse asks of the caller. It has the last word, when it gets the
    # statement. These spare the work for one who would only be refused.
    privileges: tuple[str, ...] = ()


def _each(way: Way, privilege: str, *kinds: str) -> dict[str, Handling]:
    return dict.fromkeys(kinds, Handling(way, (privilege,)))


_TAKEN_AWAY = Way.BRING_BACK | Way.DROP
_COLUMN_KINDS = ("ADD", "DROP", "MODIFY", "CLEAR", "MATERIALIZE")

# For the table that a command is about.
OF_SUBJECT: dict[str, Handling] = {
    **_each(Way.MUTATE, "ALTER DELETE", "DELETE", "ALTER DELETE"),
    **_each(Way.MUTATE, "ALTER UPDATE({columns})", "UPDATE", "ALTER UPDATE"),
    **_each(Way.MUTATE, "ALTER CLEAR COLUMN({columns})", "ALTER CLEAR COLUMN IN PARTITION"),
    **_each(
        Way.MUTATE, "ALTER MATERIALIZE COLUMN({columns})", "ALTER MATERIALIZE COLUMN IN PARTITION"
    ),
    **_each(Way.DROP, "TRUNCATE", "TRUNCATE TABLE"),
    **_each(Way.DROP, "ALTER DELETE", "ALTER DROP PARTITION"),
    "ALTER REPLACE PARTITION": Handling(Way.DROP, ("ALTER DELETE", "INSERT")),
    **_each(_TAKEN_AWAY, "ALTER DELETE", "ALTER DETACH PARTITION"),
    "ALTER MOVE PARTITION TO TABLE": Handling(_TAKEN_AWAY, ("SELECT", "ALTER DELETE")),
    **_each(Way.RECORD, "INSERT", "ALTER ATTACH PARTITION FROM"),
    **_each(Way.BRING_BACK, "OPTIMIZE", "OPTIMIZE DEDUPLICATE", "OPTIMIZE CLEANUP"),
    **_each(Way.PART, "DROP TABLE", "DROP TABLE", "DETACH TABLE", "REPLACE TABLE"),
    **_each(Way.PART, "DROP TABLE", "RENAME TABLE", "EXCHANGE TABLES"),
    **{
        f"ALTER {verb} COLUMN": Handling(Way.RECORD, (f"ALTER {verb} COLUMN({{columns}})",))
        for verb in _COLUMN_KINDS
    },
}

# For the second table that it names.
OF_OTHER: dict[str, Handling] = {
    **_each(Way.BRING_BACK, "SELECT", "ALTER REPLACE PARTITION", "ALTER ATTACH PARTITION FROM"),
    **_each(Way.BRING_BACK, "SELECT", "CREATE TABLE CLONE AS"),
    **_each(Way.RECORD, "INSERT", "ALTER MOVE PARTITION TO TABLE"),
    **_each(Way.PART, "DROP TABLE", "EXCHANGE TABLES"),
    **_each(Way.PART, "CREATE TABLE", "RENAME TABLE"),
}


def grants_for(command: Command, handling: Handling, table: TableName) -> list[str]:
    """As CHECK GRANT takes them."""
    names = [name for name, _ in command.assignments]
    if command.column:
        names.append(command.column.name)
    columns = ", ".join(map(identifier, names))
    return [f"{each.replace('{columns}', columns)} ON {table.sql}" for each in handling.privileges]
