"""What system.mutations tells of a hot table's columns, and what each change does to a field."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.ledger.field_map import ColumnField, Conversion, FieldMap
from hybridproxy.model import Column, TableName
from hybridproxy.sql.ddl import parse_mutation
from hybridproxy.sql.engines import is_replicated
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.quote import literal, readable
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.substitution import substituted

_COLUMN_MUTATION = "match(command, '^\\\\(?(RENAME|DROP|CLEAR|MATERIALIZE|MODIFY) COLUMN')"


@dataclass(frozen=True)
class ColumnMutation:
    number: int
    verb: str  # RENAME, DROP, CLEAR, MATERIALIZE or MODIFY
    column: str
    new_name: str = ""
    new_type: str = ""
    default: str = ""  # that came with the new type
    in_partition: bool = False  # then it changes rows, and not the column


@dataclass(frozen=True)
class ColumnHistory:
    table_uuid: str = ""
    types: Mapping[str, str] = field(default_factory=dict)  # in the table that stores the rows
    mutations: Sequence[ColumnMutation] = ()
    before_first: int = 0  # less than any mutation's number. A Replicated table counts from 0.


async def history_of(clickhouse: ClickHouse, table: TableName) -> ColumnHistory:
    topology = await topology_of(clickhouse, table)
    ours = topology.local.condition("table")
    select = (
        "SELECT toString(uuid) AS id, engine, "
        f"(SELECT groupArray([name, type]) FROM system.columns WHERE {ours}) AS types, "
        "(SELECT groupArray([mutation_id, command]) FROM system.mutations "
        f"WHERE {ours} AND {_COLUMN_MUTATION}) AS commands "
        f"FROM system.tables WHERE {topology.local.condition()}"
    )
    try:
        found = await clickhouse.rows(select, QUIET)
        if not found and topology.cluster:
            found = sorted(await clickhouse.rows(topology.on_every_shard(select), QUIET))
    except ClickHouseError as error:
        if not is_denied(error):
            raise
        found = []
    if not found:
        return ColumnHistory()
    uuid, engine, types, commands = found[0]
    mutations = [_parsed(int(re.sub(r"\D", "", name)), command) for name, command in commands]
    spelled = await _as_described(clickhouse, {each.new_type for each in mutations} - {""})
    mutations = [replace(each, new_type=spelled.get(each.new_type, "")) for each in mutations]
    mutations.sort(key=lambda each: each.number)
    return ColumnHistory(uuid, dict(types), mutations, -1 if is_replicated(engine) else 0)


def _parsed(number: int, text: str) -> ColumnMutation:
    try:
        command = parse_mutation(text)[0]
    except SqlError:
        if not text.lstrip("(").startswith("MODIFY"):
            raise
        # The column's present type still tells of the last change.
        return ColumnMutation(number, "MODIFY", "")
    declared = command.column
    assert declared
    return ColumnMutation(
        number,
        verb=command.kind.split()[1],
        column=declared.name,
        new_name=declared.new_name,
        new_type=declared.type,
        default=text[declared.default.start : declared.default.end] if declared.default else "",
        in_partition=bool(command.partitions),
    )


async def _as_described(clickhouse: ClickHouse, types: Collection[str]) -> dict[str, str]:
    """A mutation has a type as it was written, such as BIGINT for Int64."""
    if not types:
        return {}
    names = ", ".join(f"toTypeName(defaultValueOfTypeName({literal(each)}))" for each in types)
    [described] = await clickhouse.rows(f"SELECT {names}", QUIET)
    return dict(zip(types, described, strict=True))


@dataclass
class Replay:
    """Carries the mutations that are news out on `fields`."""

    fields: FieldMap
    columns: Mapping[str, Column]  # the stored ones, as they are now
    materialized: set[str] = field(default_factory=set)  # by an expression that is yet to be told
    overtaken: set[str] = field(default_factory=set)  # of those, the ones whose inputs changed next
    undermined: set[str] = field(default_factory=set)  # their `filled` reads values that are gone

    def run(self, history: ColumnHistory) -> None:
        fields = self.fields
        follows_on = fields.table_uuid == history.table_uuid
        if follows_on:
            news = [each for each in history.mutations if each.number > fields.mutation]
        else:
            news = [each for each in history.mutations if each.column not in self.columns]
        if not (follows_on and fields.counts_types):  # they may be older than the lake's rows
            news = [each for each in news if each.verb != "MODIFY"]
        if not self._agrees_with(history, news):
            return
        for mutation in news:
            if not mutation.in_partition:
                self._apply(mutation, follows_on)
        if history.table_uuid:
            numbers = [each.number for each in history.mutations]
            if follows_on and fields.mutation:
                numbers.append(fields.mutation)
            fields.mutation = max(numbers, default=history.before_first)
            fields.table_uuid, fields.counts_types = history.table_uuid, True

    def retype(self, name: str, new_type: str, default: str) -> None:
        column = self.fields.columns[name]
        old_type = column.present_type
        if not old_type or old_type == new_type:
            column.type = column.type or new_type
            return
        is_lossless = _widens(parse_type(old_type), parse_type(new_type))
        if not is_lossless:
            self.note_changed_values(name)
        if column.filled:
            column.filled_types.append(old_type)
        if not column.id or (is_lossless and not column.conversions):
            column.type = new_type
        else:
            column.conversions.append(Conversion(type=new_type, default=default))

    def note_changed_values(self, name: str) -> None:
        """Cold rows can no longer compute what was materialized from this column."""
        for other, column in self.fields.columns.items():
            if other != name and name in columns_in(column.filled):
                self.undermined.add(other)
            if other != name and other in self.materialized and name in columns_in(column.default):
                self.overtaken.add(other)

    def _agrees_with(self, history: ColumnHistory, news: Sequence[ColumnMutation]) -> bool:
        """False between the ALTER of a shard's table and that of the Distributed one."""
        if not history.types:
            return True
        if not history.types.keys() >= self.columns.keys():
            return False
        retyped = {each.column for each in news if each.new_type} & self.columns.keys()
        return all(history.types[name] == self.columns[name].type for name in retyped)

    def _apply(self, mutation: ColumnMutation, follows_on: bool) -> None:
        known, name = self.fields.columns, mutation.column
        if mutation.verb == "RENAME":
            if follows_on or not known.get(mutation.new_name, ColumnField()).id:
                self._rename(name, mutation.new_name)
        elif mutation.verb == "MODIFY":
            if name in known and mutation.new_type:
                self.retype(name, mutation.new_type, mutation.default or known[name].default)
        elif mutation.verb == "MATERIALIZE":
            if follows_on:
                self.materialized.add(name)
        else:
            nested = [each for each in known if each.startswith(f"{name}.")]
            if name in known or not nested:
                self._drop(name)
            else:
                for each in nested:
                    self._drop(each)

    def _rename(self, old: str, new: str) -> None:
        if old in self.fields.columns:
            self.fields.columns[new] = self.fields.columns.pop(old)
        for names in (self.materialized, self.overtaken, self.undermined):
            if old in names:
                names.remove(old)
                names.add(new)
        renamed = {old: readable(new)}
        for column in self.fields.columns.values():
            column.default = substituted(column.default, renamed)
            column.filled = substituted(column.filled, renamed)
            for conversion in column.conversions:
                conversion.default = substituted(conversion.default, renamed)

    def _drop(self, name: str) -> None:
        self.note_changed_values(name)
        self.fields.retired += self.fields.columns.pop(name, ColumnField()).ids
        for names in (self.materialized, self.overtaken, self.undermined):
            names.discard(name)


def _widens(old: Type, new: Type) -> bool:
    """Whether values written in the old type read the same in the new, and their field can grow."""
    if old.nullable and not new.nullable:
        return False
    old, new = old.core, new.core
    if old.is_container and (old.name, old.fields) == (new.name, new.fields):
        same = len(old.args) == len(new.args) and all(map(_widens, old.args, new.args))
        return same and all(
            (a.nullable, a.core.name) == (b.nullable, b.core.name) and a.core.name != "Decimal"
            for a, b in zip(old.walk(), new.walk(), strict=False)
        )
    if old.is_enum and new.is_enum:
        return set(old.parameters) <= set(new.parameters)
    if old.name == new.name == "Decimal":
        precisions = int(old.parameters[0]), int(new.parameters[0]), 38
        return old == new or (
            old.parameters[1] == new.parameters[1] and list(precisions) == sorted(precisions)
        )
    if old.is_time and (old.name, old.scale) == (new.name, new.scale):
        return True
    return old == new or new.name in _WIDER.get(old.name, "").split()


_WIDER = {
    "Int8": "Int16 Int32 Int64",
    "Int16": "Int32 Int64",
    "Int32": "Int64",
    "UInt8": "UInt16 UInt32 Int16 Int32 Int64",
    "UInt16": "UInt32 Int32 Int64",
    "UInt32": "Int64",
    "Float32": "Float64",
    "Date": "Date32",
}
