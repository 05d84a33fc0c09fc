"""Changes to a column. The views convert or compute cold values until the lake has the new ones.

Where that would not give a plain table's values, the statement is recorded and a mover sees to it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from hybridproxy.errors import command_line
from hybridproxy.model import Column
from hybridproxy.planner.changes.cold_rows import ColdRows
from hybridproxy.planner.changes.refusals import (
    RefusedError,
    cold_rows,
    move_back,
    refusal,
    stop_tiering,
)
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import Check
from hybridproxy.sql.commands import Command
from hybridproxy.sql.lexer import SqlError, columns_in, tokens_of
from hybridproxy.sql.quote import identifier, literal, readable
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.statements.volatility import depends_on

_WITH_A_VALUE = ("DEFAULT", "MATERIALIZED")


@dataclass
class ColumnWork:
    checks: list[Check] = field(default_factory=list)  # what must be asked of the cold rows first
    needs_record: bool = False
    materializes: bool = False  # the column is new, and its expression gives other values each time
    is_mutation: bool = False  # the lake's rows must get the very command


class ColumnChange:
    def __init__(self, text: str, command: Command, cold: ColdRows, functions: Functions) -> None:
        assert command.column
        self._command, self._cold, self._functions = command, cold, functions
        self._table, self._declared = cold.table, command.column
        default = command.column.default
        self._expression = text[default.start : default.end] if default else ""
        self._name = readable(command.column.name)
        self._rows = f"the {cold_rows(cold.table)}"
        self._work = ColumnWork()
        # Between the ALTER of the shards' tables and that of the Distributed one, no mover works.
        self._can_record = cold.table.takes_statements and not cold.table.segments[0].distributed

    def work(self) -> ColumnWork:
        """Raises RefusedError."""
        is_kept = self._command.kind.split()[1] in ("ADD", "MODIFY", "MATERIALIZE")
        segments = self._table.segments
        if not is_kept and any(self._declared.name in columns_in(s.where) for s in segments):
            why = f"{self._name} tells which rows of {self._table.name} are cold"
            raise RefusedError(refusal(self._command, why, stop_tiering(self._table)))
        try:
            self._work.checks = self._checks()
        except RefusedError as refused:
            return ColumnWork(self._cold.unless_there_are_none(refused.error))
        return self._work

    def _checks(self) -> list[Check]:
        declared, kind = self._declared, self._command.kind
        column = next((each for each in self._table.columns if each.name == declared.name), None)
        if declared.ttl:
            raise self._refused(f"the TTL of {self._name} would never reach {self._rows}")
        is_new = not column or column.default_kind == "ALIAS"
        if is_new and declared.default_kind in _WITH_A_VALUE:
            self._work.materializes = self._varies(self._expression)
        sets_default = declared.default_kind in _WITH_A_VALUE or declared.removes in _WITH_A_VALUE
        if not column and kind == "ALTER MODIFY COLUMN" and sets_default:
            why = f"{self._table.view} shows no column {self._name}"
            raise self._refused(why, "If it has just been added, try again in a moment")
        if not column or kind == "ALTER ADD COLUMN":
            return []
        if kind == "ALTER MODIFY COLUMN":
            self._follow_default(column)
            return self._retyped(column)
        if kind == "ALTER MATERIALIZE COLUMN":
            if column.default_kind == "MATERIALIZED" or column.name in self._table.computed_columns:
                self._varies(column.default_expression)
            return []
        if kind != "ALTER RENAME COLUMN":
            self._keep_source(column)
        if kind == "ALTER CLEAR COLUMN":
            self._follow_materialized(column)
        return []

    def _refused(self, why: str, first: str = "Add a column under another name") -> RefusedError:
        return RefusedError(refusal(self._command, why, f"{first}, or {move_back(self._table)}"))

    def _record_or_raise(self, error: RefusedError) -> None:
        if not self._can_record:
            raise error
        self._work.needs_record = True

    def _varies(self, expression: str) -> bool:
        try:
            varies = bool(expression and depends_on(expression, self._functions.nature))
        except SqlError:
            varies = True
        if varies:
            why = f"{self._name} would have another value at each query in {self._rows}"
            first = (
                "Give it a constant default, run MATERIALIZE COLUMN, and then change the default"
            )
            self._record_or_raise(self._refused(why, first))
        return varies

    def _follow_default(self, column: Column) -> None:
        """Rows from before the column was added have no value but its expression's, and a row
        that both sides hold may lack it on one side alone."""
        declared = self._declared
        differs = _words(self._expression) not in ([], _words(column.default_expression))
        if declared.default_kind == "ALIAS" or not (differs or declared.removes in _WITH_A_VALUE):
            return
        if column.name not in self._table.computed_columns:
            self._work.needs_record |= self._can_record
            return
        first = f"Run ALTER TABLE ... MATERIALIZE COLUMN {self._name} first"
        why = (
            f"{self._name} was added after some of {self._rows}, and another default would "
            "change its values there"
        )
        anew = "Add the column anew, with its default"
        self._record_or_raise(self._refused(why, first if column.default_expression else anew))
        self._work.materializes = self._varies(self._expression)

    def _keep_source(self, column: Column) -> None:
        """A recorded statement begins by writing such columns into the lake."""
        if column.name in self._table.materialized_from:
            why = f"other columns are still computed from {self._name} in {self._rows}"
            watermark = next(iter(self._table.watermarks.items()), ())
            write = command_line("move", self._table.name, *watermark)
            instead = f"A move writes their values into the lake. First run: {write}"
            self._record_or_raise(RefusedError(refusal(self._command, why, instead)))

    def _follow_materialized(self, column: Column) -> None:
        """ClickHouse computes anew the MATERIALIZED columns that read a cleared one."""
        for other in self._table.columns:
            is_materialized = other.default_kind == "MATERIALIZED"
            if is_materialized and column.name in columns_in(other.default_expression):
                why = f"{readable(other.name)} would not follow in {self._rows}"
                self._record_or_raise(self._refused(why))
                self._work.is_mutation = True

    def _retyped(self, column: Column) -> list[Check]:
        """The question gives no row. It fails where ClickHouse's own conversion would."""
        new = self._declared.type
        if not new or _words(new) == _words(column.type):
            return []
        self._keep_source(column)
        old_type, new_type = parse_type(column.type), _parsed(new)
        if column.default_kind == "ALIAS" or _always_converts(old_type, new_type):
            return []
        if hidden := self._cold.hidden_by:
            raise self._refused(f"{self._rows}, must be read first, and {hidden}")
        if old_type.nullable and not new_type.nullable:  # a NULL becomes the default
            new = f"Nullable({new_type.core})"
        converted = f"CAST({identifier(column.name)}, {literal(new)})"
        why = f"a value of {self._name} does not fit the new type in {self._rows}"
        error = self._refused(why, "Update or delete those rows first").error
        return self._cold.checks(f"empty(toString(tuple({converted})))", error)


def _words(text: str) -> list[str]:
    return [token.text for token in tokens_of(text)]


def _parsed(name: str) -> Type:
    try:
        return parse_type(name)
    except IndexError:  # not a type, as ClickHouse will say
        return Type(name)


def _always_converts(old: Type, new: Type) -> bool:
    old, new = old.core, new.core
    if old.is_enum and new.is_enum:
        return set(old.parameters) <= set(new.parameters)
    return old == new or (old.is_integer and (new.is_integer or new.is_float))
