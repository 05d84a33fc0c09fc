"""Follow the hot table's columns through renames, drops and changes of type.

    RENAME COLUMN v TO amount    amount reads the field that v was exported to
    DROP COLUMN v, ADD COLUMN v  the new v has no field, and reads as its default

ClickHouse gives a column no id, but lists such changes in system.mutations.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.iceberg.field_map import EXACT_SUFFIX, NOTE, ColumnField, FieldMap
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import Column, TableName
from hybridproxy.sql.lexer import Token, tokens_of, unquote
from hybridproxy.sql.types import Type, parse_type

COLUMN_MUTATION = "match(command, '^\\\\(?(RENAME|DROP|CLEAR|MATERIALIZE) COLUMN')"


@dataclass(frozen=True)
class ColumnHistory:
    table_uuid: str = ""
    names: frozenset[str] = frozenset()  # of the table that stores the rows
    mutations: Sequence[tuple[int, str]] = ()


@dataclass
class Identified:
    fields: FieldMap
    # What could not be followed: columns that left, and columns that came, with no word of how.
    gone: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # their fields were dropped in Iceberg
    former: dict[str, ColumnField] = field(default_factory=dict)  # the fields of `gone`

    @property
    def problem(self) -> str:
        if self.lost:
            return f"the Iceberg field of column {', '.join(self.lost)} has been dropped"
        if self.gone and self.new:
            return (
                f"column {', '.join(self.gone)} is gone and {', '.join(self.new)} is new, and "
                "nothing tells whether that was a rename"
            )
        return ""


async def history_of(clickhouse: ClickHouse, table: TableName) -> ColumnHistory:
    topology = await topology_of(clickhouse, table)
    ours = topology.local.condition("table")
    select = (
        f"SELECT toString(uuid) AS id, (SELECT groupArray(name) FROM system.columns WHERE {ours}) "
        "AS names, (SELECT groupArray([mutation_id, command]) FROM system.mutations "
        f"WHERE {ours} AND {COLUMN_MUTATION}) AS commands "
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
    uuid, names, commands = found[0]
    numbered = [(int(re.sub(r"\D", "", name)), command) for name, command in commands]
    return ColumnHistory(uuid, frozenset(names), sorted(numbered, key=lambda each: each[0]))


def identify(
    known: FieldMap | None, columns: Collection[Column], commit: Commit, history: ColumnHistory
) -> Identified:
    """`known` is the definition's map. Without any, a column is the field of its name."""
    stored = {column.name: column for column in columns if column.default_kind != "ALIAS"}
    committed = commit.ledger.fields
    if committed and (not known or known.serial != committed.serial):
        known = committed
    if known:
        fields = known.model_copy(deep=True)
    else:
        fields = FieldMap()
        ours = {
            each.name.removesuffix(EXACT_SUFFIX)
            for each in commit.fields.values()
            if each.doc.startswith(NOTE)
        }
        for name in sorted(ours.union(stored)):
            fields.columns[name] = ColumnField()
            _adopt(fields, name, commit)
    # Between the ALTER of a shard's table and that of the Distributed one, the two disagree.
    if not history.names or history.names >= stored.keys():
        _replay(fields, stored, history)
    gone = [name for name in fields.columns if name not in stored]
    found = Identified(
        fields,
        gone=[name for name in gone if fields.columns[name].id and known],
        new=[name for name in stored if name not in fields.columns],
    )
    for name in gone:  # its field may have been given the new name by hand
        each = fields.columns[name]
        renamed = commit.fields[each.readable or each.id].name if each.id in commit.fields else ""
        if renamed in found.new:
            fields.columns[renamed], fields.columns[name] = each, ColumnField()
            found.gone = [other for other in found.gone if other != name]
    for name in stored:
        fields.columns.setdefault(name, ColumnField())
        _adopt(fields, name, commit)
    found.former = {name: fields.columns[name] for name in found.gone}
    found.new = [name for name in found.new if not fields.columns[name].id]
    for name in gone:
        fields.retired += fields.columns.pop(name).ids * bool(known)
    for name, column in stored.items():
        each = fields.columns[name]
        if not each.id or not each.type or _widens(parse_type(each.type), parse_type(column.type)):
            each.type = column.type
        each.default = column.default_expression
        if each.id and each.id not in commit.fields:
            found.lost.append(name)
    fields.columns = {name: fields.columns[name] for name in stored}
    return found


def _adopt(fields: FieldMap, name: str, commit: Commit) -> None:
    """A column that has no field takes the free one of its name."""
    taken = {*fields.retired, *(n for each in fields.columns.values() for n in each.ids)}
    free = {each.name: number for number, each in commit.fields.items() if number not in taken}
    column = fields.columns[name]
    if column.id or name not in free:
        return
    column.id, column.name = free[name], name
    exact = free.get(name + EXACT_SUFFIX)
    if exact and commit.fields[exact].doc == commit.fields[column.id].doc != "":
        kind = parse_type(commit.fields[exact].doc.removeprefix(NOTE))
        if kind.needs_exact_field:
            column.id, column.readable = exact, column.id


def _replay(fields: FieldMap, stored: dict[str, Column], history: ColumnHistory) -> None:
    follows_on = fields.table_uuid == history.table_uuid
    for number, command in history.mutations:
        tokens = tokens_of(command.removeprefix("(").removesuffix(")"))
        words = "".join("\n" if t.key == "TO" else unquote(t.text) for t in _names(tokens))
        verb, (name, _, target) = tokens[0].key, words.partition("\n")
        is_news = number > fields.mutation if follows_on else name not in stored
        if not is_news or any(token.key == "PARTITION" for token in tokens):
            continue
        nested = [each for each in fields.columns if each.startswith(f"{name}.")]
        for each in [name] if name in fields.columns else nested:
            column = fields.columns[each]
            if verb == "RENAME":
                if follows_on or not fields.columns.get(target, ColumnField()).id:
                    fields.columns[target] = fields.columns.pop(each)
            elif verb != "MATERIALIZE":
                fields.retired += fields.columns.pop(each).ids
            elif each in stored and stored[each].default_kind == "MATERIALIZED":
                if column.default != stored[each].default_expression:  # every row is computed anew
                    fields.retired += fields.columns.pop(each).ids
            else:
                column.filled = column.filled or column.default
    if history.table_uuid:
        last = max((number for number, _ in history.mutations), default=0)
        fields.mutation = max(last, fields.mutation * follows_on)
        fields.table_uuid = history.table_uuid


def _names(tokens: Sequence[Token]) -> Sequence[Token]:
    return tokens[4:] if tokens[2].key == "IF" and len(tokens) > 4 else tokens[2:]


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
