"""Gather what a statement's commands mean for one table's cold rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.changes.cold_rows import ColdRows
from hybridproxy.planner.changes.columns import ColumnWork
from hybridproxy.planner.changes.refusals import RefusedError, cold_rows, move_back, refusal
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import Change
from hybridproxy.sql.commands import Command
from hybridproxy.sql.lexer import columns_in, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.tree import Call, Name, Subquery, walk
from hybridproxy.statements.effects import effect_of, joined
from hybridproxy.statements.verdicts import Reach
from hybridproxy.statements.ways import Handling, Way, grants_for
from hybridproxy.statements.work import (
    Alteration,
    ColdChange,
    changed_columns,
    dependences_of,
    expressions_of,
    mutation_of,
    signature,
)


class Draft:
    """`text` is the statement as `statements/portable.py` makes it, and commands are its own."""

    def __init__(self, text: str, cold: ColdRows, functions: Functions, zone: str) -> None:
        self._text, self._cold, self._functions, self._zone = text, cold, functions, zone
        self._table: HybridTable = cold.table
        self._partition_key = cold.table.segments[0].partition_key
        self._commands: list[Command] = []
        self._mutations: list[Command] = []
        self._reach: list[str] = []  # of the commands that may meet a cold row
        self._drops: list[str] = []
        self._brings_back: list[str] = []
        self._materializes: list[str] = []
        self._grants: list[str] = []
        self._changes_columns = self._is_certain = False
        self._successors: tuple[TableName, ...] | None = None

    def add_rows(self, command: Command, handling: Handling, named: TableName) -> None:
        """For a command on rows or partitions. Raises RefusedError."""
        effect = effect_of(
            self._text, command, Reach.DELETES, self._partition_key, self._functions.nature
        )
        way, meets_cold_rows = handling.way, self._cold.may_meet(effect.steady)
        if way is Way.MUTATE:  # an earlier command may make rows match that no look can find
            self._mutations.append(command)
        if not meets_cold_rows:
            return
        if command.kind == "ALTER REPLACE PARTITION" and command.partitions[0].kind == "all":
            why = "it is not known here which partitions it replaces"
            raise RefusedError(refusal(command, why, "Name each of them"))
        self._note(command, handling, named)
        self._reach.append(effect.steady)
        if Way.BRING_BACK in way or self._changes_segment(command):
            self._brings_back.append(effect.steady)
        if Way.DROP in way:
            if not effect.removes or dependences_of([command], self._functions.nature):
                why = f"it is not certain which of the {cold_rows(self._table)} it means"
                raise RefusedError(refusal(command, why, "Write the partition's value out"))
            self._drops.append(_dropped(effect.removes, effect.predicate))

    def add_column(
        self, command: Command, handling: Handling, named: TableName, work: ColumnWork
    ) -> None:
        self._changes_columns = True
        if not work.needs_record:
            return
        self._note(command, handling, named)
        self._is_certain = True
        self._reach.append("1")
        if work.materializes and command.column:
            self._materializes.append(command.column.name)
        if work.is_mutation:
            self._mutations.append(command)

    def add_parting(
        self, command: Command, handling: Handling, successors: Sequence[TableName]
    ) -> None:
        self._note(command, handling, self._table.name)
        self._is_certain, self._successors = True, tuple(successors)

    def change(self) -> Change | None:
        """None if the segments' predicates rule every cold row out. Raises RefusedError."""
        if not self._commands:
            return None
        first, nature_of = self._commands[0], self._functions.nature
        dependences = dependences_of(self._mutations, nature_of)
        reach = joined("OR", self._reach) if self._reach else "0"
        is_zoned = any(map(self._is_zoned, self._mutations))
        is_taken_back = any(map(self._changes_segment, self._mutations))
        cold = ColdChange(
            self._table.name,
            ", ".join(dict.fromkeys(each.kind for each in self._commands)),
            reach="1" if is_zoned else f"({reach})",
            alterations=self._alterations(is_zoned, is_taken_back),
            drops=f"({joined('OR', self._drops)})" if self._drops else "",
            brings_back=self._rows_to_bring_back(reach, is_zoned, is_taken_back),
            changes_columns=self._changes_columns,
            materializes=tuple(self._materializes),
            is_repeatable=not (dependences or is_zoned or self._brings_back),
            subqueries=tuple(self._subqueries()),
            unmarked=tuple(signature(self._text, c) for c in self._mutations if not c.where),
            cluster=first.cluster,
            successors=self._successors,
        )
        # Only a look at the rows as they will be when it runs can tell that it meets none.
        can_look = not (self._is_certain or self._cold.hidden_by or self._table.is_changing)
        return Change(
            cold,
            tuple(dict.fromkeys(self._grants)),
            looks=tuple(self._cold.questions(reach)) if can_look else (),
            trial=self._trial() if dependences - {"clock"} else "",
        )

    def _note(self, command: Command, handling: Handling, named: TableName) -> None:
        self._commands.append(command)
        self._grants += grants_for(command, handling, named)

    def _alterations(self, is_zoned: bool, is_taken_back: bool) -> tuple[Alteration, ...]:
        """ClickHouse runs a statement's mutation before its commands on partitions."""
        found = []
        if self._mutations and not is_taken_back:
            nature_of = self._functions.nature
            mutation = mutation_of(self._text, self._mutations, self._partition_key, nature_of)
            if is_zoned:  # servers differ on the zone in which they read a mutation's times
                settings = {"session_timezone": self._zone}
                mutation = dataclasses.replace(
                    mutation, where="1", removes=False, settings=settings
                )
            found.append(mutation)
        if self._drops:
            found.append(Alteration.deleting(f"({joined('OR', self._drops)})"))
        return tuple(found)

    def _rows_to_bring_back(self, reach: str, is_zoned: bool, is_taken_back: bool) -> str:
        if is_taken_back:
            return "1" if is_zoned else f"({reach})"
        return f"({joined('OR', self._brings_back)})" if self._brings_back else ""

    def _changes_segment(self, command: Command) -> bool:
        """Whether it may take a row to another segment. ClickHouse refuses to update a key."""
        first = self._table.segments[0]
        changed = changed_columns(command, self._table.columns)
        keys = columns_in(f"{first.sorting_key} {first.partition_key}")
        return bool(changed & columns_in(first.where) - keys)

    def _is_zoned(self, command: Command) -> bool:
        """Whether the caller's session_timezone may bear on it. Raises RefusedError."""
        times = {column.name for column in self._table.columns if "DateTime" in column.type}
        nodes = [node for root in expressions_of(command) for node in walk(root)]
        names = {node.parts[0] for node in nodes if isinstance(node, Name)}
        names |= {name for name, _ in command.assignments}
        calls = any(isinstance(node, Call) and not node.operator for node in nodes)
        if not self._zone or not (calls or names & times):
            return False
        if command.kind == "UPDATE":
            why = f"session_timezone would not hold for the {cold_rows(self._table)}"
            raise RefusedError(
                refusal(command, why, f"Leave it unset, or {move_back(self._table)}")
            )
        return True

    def _subqueries(self) -> list[str]:
        roots = (root for command in self._mutations for root in expressions_of(command))
        nodes = (node for root in roots for node in walk(root, into_queries=False))
        return [self._text[node.start : node.end] for node in nodes if isinstance(node, Subquery)]

    def _trial(self) -> str:
        """A query that needs every right which the mutation's expressions do, and reads no row."""
        nodes = [value for command in self._mutations for _, value in command.assignments]
        nodes += [command.where for command in self._mutations if command.where]
        listed = ", ".join(self._text[node.start : node.end] for node in nodes)
        types = {"_partition_id": "String"} | {c.name: c.type for c in self._table.columns}
        columns = ", ".join(
            f"materialize(defaultValueOfTypeName({literal(kind)})) AS {identifier(name)}"
            for name, kind in types.items()
        )
        return f"SELECT ignore({listed}) FROM (SELECT {columns} WHERE materialize(0))"


def _dropped(exact: str, wide: str) -> str:
    """Where the two differ, a row between them stops the statement before anything changes."""
    if exact == wide:
        return exact
    message = literal("It is not certain whether a cold row lies in this partition")
    is_doubtful = f"ifNull(({wide}) AND NOT ifNull({exact}, 0), 0)"
    return f"({wide}) AND (({exact}) OR throwIf({is_doubtful}, {message}))"


def zone_of(command: Command, settings: Mapping[str, str], server_timezone: str) -> str:
    """The caller's session_timezone, if it is another than the server's."""
    zone = settings.get("session_timezone", "")
    if "session_timezone" in command.settings:
        zone = unquote(command.settings["session_timezone"])
    return "" if zone == server_timezone else zone
