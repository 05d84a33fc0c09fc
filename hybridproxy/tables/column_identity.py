"""Follow the hot table's columns through renames, drops, changes of type and MATERIALIZE COLUMN.

    RENAME COLUMN v TO amount    amount reads the field that v was exported to
    DROP COLUMN v, ADD COLUMN v  the new v has no field, and reads as its default
    MODIFY COLUMN v Float32      v reads its field through that cast, whatever type comes next
    MATERIALIZE COLUMN v         rows without a value keep to the expression of that moment

ClickHouse gives a column no id, but lists such changes in system.mutations.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.iceberg.storage import Commit
from hybridproxy.ledger.field_map import EXACT_SUFFIX, NOTE, ColumnField, FieldMap
from hybridproxy.model import Column, TableName
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.column_history import ColumnHistory, Replay, history_of
from hybridproxy.tables.handover import FIRST_BLOCK, LAST_BLOCK, LAST_MUTATION


@dataclass(frozen=True)
class Filling:
    """What a MATERIALIZE COLUMN may have written."""

    expression: str
    overwrites: bool  # also the rows that had a value
    is_present: bool  # the column still has this expression


@dataclass
class Identified:
    fields: FieldMap
    # What could not be followed: columns that left, and columns that came, with no word of how.
    gone: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # their fields were dropped in Iceberg
    former: dict[str, ColumnField] = field(default_factory=dict)  # the fields of `gone`
    # Columns that were materialized, but nothing tells with what. Each has its possibilities.
    unfilled: dict[str, list[Filling]] = field(default_factory=dict)

    @property
    def is_renamed_without_trace(self) -> bool:
        return bool(self.gone and self.new)

    @property
    def doubted(self) -> list[str]:
        """The columns whose cold values are not known."""
        renamed = self.new if self.is_renamed_without_trace else []
        return [*self.lost, *renamed, *self.unfilled]

    @property
    def problem(self) -> str:
        problems = []
        if self.lost:
            problems.append(f"the Iceberg field of column {', '.join(self.lost)} has been dropped")
        if self.is_renamed_without_trace:
            problems.append(
                f"column {', '.join(self.gone)} is gone and {', '.join(self.new)} is new, and "
                "nothing tells whether that was a rename"
            )
        if self.unfilled:
            problems.append(
                f"column {', '.join(self.unfilled)} was materialized in the hot rows alone, and "
                "its expression or a column that it read has changed since"
            )
        return "; ".join(problems)

    def fill(self, name: str, filling: Filling) -> None:
        """Settle what MATERIALIZE COLUMN wrote."""
        self.unfilled.pop(name, None)
        column = self.fields.columns[name]
        if filling.overwrites:
            self.fields.retired += column.ids
            self.fields.columns[name] = ColumnField(
                type=column.present_type,
                default=column.default,
                is_materialized=column.is_materialized,
                redefined=not filling.is_present,
                filled=filling.expression,
            )
        elif not column.filled:
            column.filled = filling.expression


async def follow_columns(
    clickhouse: ClickHouse,
    table: TableName,
    columns: Collection[Column],
    known: FieldMap | None,
    commit: Commit,
) -> Identified:
    """Bring the map up to the hot table's columns."""
    found = identify(known, columns, commit, await history_of(clickhouse, table))
    await _fill_as_hot_rows_show(clickhouse, table, columns, found)
    return found


def identify(
    known: FieldMap | None, columns: Collection[Column], commit: Commit, history: ColumnHistory
) -> Identified:
    """`known` is the definition's map. Without any, a column is the field of its name."""
    stored = {column.name: column for column in columns if column.default_kind != "ALIAS"}
    committed = commit.ledger.fields
    if committed and (not known or known.serial != committed.serial):
        known = committed
    fields = known.model_copy(deep=True) if known else _by_name(stored, commit)
    replay = Replay(fields, stored)
    replay.run(history)
    seen = set(fields.columns) if known else set()
    found = _matched(replay, commit, is_known=bool(known))
    for name, column in stored.items():
        replay.retype(name, column.type, column.default_expression)
    incomplete = incomplete_columns(fields, commit)
    for name, column in stored.items():
        each = fields.columns[name]
        fillings = _fillings(each, column) if name in replay.materialized else []
        is_unchanged = name in seen and _is_as_seen(each, column)
        if name in seen and not is_unchanged and (each.id or each.filled):
            each.redefined = True
        each.default = column.default_expression
        each.is_materialized = column.default_kind == "MATERIALIZED"
        if name not in incomplete or name in replay.undermined:
            each.filled, each.filled_types = "", []
        is_open = name in incomplete and not each.filled
        if name in replay.undermined and is_open:
            found.unfilled[name] = []
        elif name in replay.materialized and (is_open or any(f.overwrites for f in fillings)):
            found.unfilled[name] = fillings
            if is_unchanged and fillings and name not in replay.overtaken:
                found.fill(name, fillings[0])
        if each.id and each.id not in commit.fields:
            found.lost.append(name)
    fields.columns = {name: fields.columns[name] for name in stored}
    return found


def incomplete_columns(fields: FieldMap, commit: Commit) -> list[str]:
    """Those that some cold rows have no value of, since they left before it was added."""
    if not commit.snapshot.files:
        return []
    named = commit.named(fields)

    def is_incomplete(name: str, column: ColumnField) -> bool:
        if column.id not in commit.fields or name in named.lacking:
            return True
        # Another engine's compaction writes NULL for what a file lacked.
        is_ours = commit.fields[column.id].doc.startswith(NOTE)
        return is_ours and name in named.with_null and not parse_type(column.type).nullable

    return [name for name, column in fields.columns.items() if is_incomplete(name, column)]


async def _fill_as_hot_rows_show(
    clickhouse: ClickHouse, table: TableName, columns: Collection[Column], found: Identified
) -> None:
    """Tell what MATERIALIZE COLUMN wrote, from the oldest part that holds only mutated rows.

    system.mutations does not have the expression, nor any change of it.
    """
    if not any(found.unfilled.values()):
        return
    mutated = f"{LAST_BLOCK} < {LAST_MUTATION}"
    oldest = await clickhouse.rows(
        f"SELECT _part FROM {table.sql} WHERE {mutated} GROUP BY _part "
        f"ORDER BY {FIRST_BLOCK}, _part LIMIT 1",
        EXACT,
    )
    for column in columns:
        fillings = found.unfilled.get(column.name, [])
        if oldest:
            rows = f"FROM {table.sql} WHERE _part = {literal(oldest[0][0])}"
            fillings = [f for f in fillings if await _gives(clickhouse, rows, column, f.expression)]
        if len(fillings) == 1:
            found.fill(column.name, fillings[0])


async def _gives(clickhouse: ClickHouse, rows: str, column: Column, expression: str) -> bool:
    """Whether each of the rows has the expression's value in the column."""
    stored, computed = (
        f"formatRow('RowBinary', CAST({each}, toTypeName({identifier(column.name)})))"
        for each in (identifier(column.name), f"({expression})")
    )
    try:
        return not await clickhouse.value(f"SELECT countIf({stored} != {computed}) {rows}", EXACT)
    except ClickHouseError as error:
        if error.code in NOT_ABOUT_THE_STATEMENT:
            raise
        return False  # it reads a column that is gone


def _fillings(seen: ColumnField, column: Column) -> list[Filling]:
    """The column's expression, and the one that it had when it was last seen."""
    is_unchanged = _is_as_seen(seen, column)
    fillings = []
    if column.default_expression:
        is_new = seen.redefined or not is_unchanged
        overwrites = column.default_kind == "MATERIALIZED" and is_new
        fillings.append(Filling(column.default_expression, overwrites, is_present=True))
    if seen.default and not is_unchanged:
        overwrites = bool(seen.is_materialized) and seen.redefined
        fillings.append(Filling(seen.default, overwrites, is_present=False))
    return fillings


def _is_as_seen(seen: ColumnField, column: Column) -> bool:
    """Whether the column's expression has changed at most in the quoting of names."""
    if seen.is_materialized not in (None, column.default_kind == "MATERIALIZED"):
        return False
    left, right = (
        [unquote(token.text) if token.kind == "quoted" else token.text for token in tokens_of(each)]
        for each in (seen.default, column.default_expression)
    )
    return left == right


def _by_name(stored: Collection[str], commit: Commit) -> FieldMap:
    fields = FieldMap()
    ours = {
        each.name.removesuffix(EXACT_SUFFIX)
        for each in commit.fields.values()
        if each.doc.startswith(NOTE)
    }
    for name in sorted(ours.union(stored)):
        fields.columns[name] = ColumnField()
        _adopt(fields, name, commit)
    return fields


def _matched(replay: Replay, commit: Commit, *, is_known: bool) -> Identified:
    """Give the map exactly the table's columns, and note what no mutation explains."""
    fields, stored = replay.fields, replay.columns
    gone = [name for name in fields.columns if name not in stored]
    found = Identified(
        fields,
        gone=[name for name in gone if fields.columns[name].id and is_known],
        new=[name for name in stored if name not in fields.columns],
    )
    for name in gone:  # its field may have been given the new name by hand
        replay.note_changed_values(name)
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
        dropped = fields.columns.pop(name)
        if is_known:
            fields.retired += dropped.ids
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
