"""The syntax tree of statements other than queries.

A statement is a list of commands, each of which does one thing to one object. So `DROP TABLE a, b`
is two commands, and so are `ALTER TABLE t DROP COLUMN a, DROP COLUMN b` and `x PARALLEL WITH y`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from hybridproxy.sql.tree import Name, Node


@dataclass
class Partition:
    """`PARTITION value`, `PARTITION ID 'id'`, `PART 'name'` or `PARTITION ALL`."""

    kind: Literal["value", "id", "part", "all"]
    value: Node | None = None


@dataclass
class ColumnDeclaration:
    """What ADD COLUMN or MODIFY COLUMN says of a column. What it leaves as it is stays empty."""

    name: str
    type: str = ""
    default_kind: str = ""  # DEFAULT, MATERIALIZED, ALIAS or EPHEMERAL
    default: Node | None = None
    ttl: Node | None = None
    removes: str = ""  # the word after REMOVE
    new_name: str = ""  # of RENAME COLUMN


@dataclass
class TtlRule:
    expression: Node
    action: Literal["DELETE", "GROUP BY", "MOVE", "RECOMPRESS"] = "DELETE"
    where: Node | None = None

    @property
    def changes_rows(self) -> bool:
        return self.action in ("DELETE", "GROUP BY")


@dataclass
class Command:
    kind: str  # in ClickHouse's words, such as "DROP TABLE" or "ALTER DROP PARTITION"
    start: int = 0
    end: int = 0
    table: Name | None = None
    # The table that it copies from, moves to, is renamed to or is exchanged with.
    other: Name | None = None
    databases: list[str] = field(default_factory=list)  # of a command on a whole database
    # What a command on a database, or on all of them, leaves out.
    except_tables: list[Name] = field(default_factory=list)
    except_databases: list[str] = field(default_factory=list)
    like: tuple[str, str] | None = None  # an operator and a pattern that pick a database's tables
    partitions: list[Partition] = field(default_factory=list)
    where: Node | None = None
    assignments: list[tuple[str, Node]] = field(default_factory=list)
    column: ColumnDeclaration | None = None
    ttl: list[TtlRule] = field(default_factory=list)
    engine: str = ""  # of a table that is created
    body_at: int = 0  # where the definition of an object that is created begins
    query_at: int | None = None  # where the query of a table or view that is created begins
    # These belong to the statement.
    cluster: str = ""  # the name after ON CLUSTER
    is_parallel: bool = False  # PARALLEL WITH joins it to another
    settings: dict[str, str] = field(default_factory=dict)
    run_as: str = ""  # the account after EXECUTE AS
