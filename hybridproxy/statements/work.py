"""What a statement leaves to do for a table's cold rows, in terms that any mover can finish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.model import Column, TableName, digest
from hybridproxy.sql.commands import Command
from hybridproxy.sql.lexer import columns_in, tokens_of, unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.tree import Node
from hybridproxy.statements.effects import Effect, effect_of, joined
from hybridproxy.statements.verdicts import RULES, Reach
from hybridproxy.statements.volatility import Dependence, NatureOf, depends_on


@dataclass(frozen=True)
class Alteration:
    command: str  # what follows the table's name, such as UPDATE v = v + 1 WHERE id = 7
    where: str  # true of every row that it may change
    # It removes all of those rows, so a file that has no others is dropped without a rewrite.
    removes: bool = False
    # Of its record. A run that is given the same id passes over the files that have had it.
    id: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    sets: tuple[str, ...] = ()  # the columns that it names as its targets

    @classmethod
    def deleting(cls, predicate: str) -> Alteration:
        """It needs no id, since no row is deleted twice."""
        return cls(f"DELETE WHERE {predicate}", predicate, removes=True)


@dataclass(frozen=True)
class ColdChange:
    """One statement's work on one tiered table."""

    table: TableName
    kind: str  # for people, such as "ALTER DELETE". It quotes nothing of the statement.
    reach: str = "0"  # true of every row that it may change
    alterations: tuple[Alteration, ...] = ()  # for the lake, in order
    drops: str = ""  # true of the rows that go all at once, as a partition does
    brings_back: str = ""  # true of the rows that the hot table must hold when it runs
    changes_columns: bool = False
    materializes: tuple[str, ...] = ()  # new columns whose values must be fixed at once
    is_repeatable: bool = True  # equal rows fare alike, in the hot table and in the lake
    subqueries: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()  # a `signature` of each mutation that has no WHERE to mark
    cluster: str = ""  # as ON CLUSTER names it
    # If the table may lose its name: the names that it may get.
    successors: tuple[TableName, ...] | None = None

    @property
    def is_mutation(self) -> bool:
        return bool(self.alterations) and not self.drops


@dataclass(frozen=True)
class Order:
    """A caller's statement, which is not sent until its changes are recorded."""

    id: str
    query_id: str
    changes: tuple[ColdChange, ...]
    is_async: bool  # the caller does not wait for it, as under mutations_sync = 0


def mutation_of(
    text: str,
    commands: Sequence[Command],
    partition_key: str,
    nature_of: NatureOf | None = None,
    settings: Mapping[str, str] = {},
) -> Alteration:
    """The commands as those of one ALTER TABLE."""
    effects = [
        effect_of(text, each, RULES[each.kind].reach, partition_key, nature_of) for each in commands
    ]
    pairs = zip(commands, effects, strict=True)
    command = ", ".join(_as_in_alter(text, *pair) for pair in pairs)
    # A row that only a later command picks was changed by an earlier one, which picks it too.
    where = joined("OR", [effect.steady for effect in effects])
    removes = all(
        each.removes == each.predicate and "volatile" not in each.depends_on for each in effects
    )
    if removes:
        where = joined("OR", [effect.removes for effect in effects])
    sets = sorted({name for each in commands for name in changed_columns(each, ())})
    return Alteration(command, f"({where})", removes, settings=dict(settings), sets=tuple(sets))


def expressions_of(command: Command) -> list[Node]:
    """In the order of the text."""
    nodes = [value for _, value in command.assignments]
    nodes += [partition.value for partition in command.partitions if partition.value]
    return [*nodes, command.where] if command.where else nodes


def dependences_of(
    commands: Sequence[Command], nature_of: NatureOf | None = None
) -> set[Dependence]:
    nodes = (node for command in commands for node in expressions_of(command))
    return {each for node in nodes for each in depends_on(node, nature_of)}


def changed_columns(command: Command, columns: Sequence[Column]) -> set[str]:
    """Those that it sets, and those that ClickHouse computes from them."""
    changed = {name for name, _ in command.assignments}
    if command.column:
        changed.add(command.column.name)
    for column in columns:
        if column.hidden and changed & columns_in(column.default_expression):
            changed.add(column.name)
    return changed


def signature(text: str, command: Command) -> str:
    """Equal for a command on a column, and for the way in which system.mutations lists it."""
    values = (each.value for each in command.partitions if each.value)
    words = [unquote(token.text) for node in values for token in tokens_of(_span(text, node))]
    return digest(command.kind, command.column and command.column.name, words)[:8]


def _as_in_alter(text: str, command: Command, effect: Effect) -> str:
    if not command.where:
        return text[command.start : command.end]
    rows = f"WHERE {_span(text, command.where)}"
    if command.partitions:
        words = {"value": "", "id": "ID ", "all": "ALL"}
        listed = (
            words[each.kind] + (_span(text, each.value) if each.value else "")
            for each in command.partitions
        )
        rows = f"IN PARTITION {', '.join(listed)} {rows}"
    if effect.reach is Reach.DELETES:
        return f"DELETE {rows}"
    assigned = (f"{identifier(name)} = {_span(text, value)}" for name, value in command.assignments)
    return f"UPDATE {', '.join(assigned)} {rows}"


def _span(text: str, node: Node) -> str:
    return text[node.start : node.end]
