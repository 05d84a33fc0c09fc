"""The text of the views: one typed view for a segment, and the hybrid view over them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from hybridproxy.ledger.field_map import Conversion
from hybridproxy.model import Column, TableName
from hybridproxy.sql.casts import (
    UncastableError,
    exactly,
    explicit_type,
    read_as,
    read_exact,
    zero,
)
from hybridproxy.sql.engines import merging_mode
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import Type, parse_type
from hybridproxy.tables.ddl.failing import failing_rows
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.fence.row_filter import RowFilter
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.sources import SegmentSource
from hybridproxy.tables.witness.views import with_bypasses

CLUSTER_SETTING = "object_storage_cluster"
_STORED = "_stored"
# Settings that change how a segment is read, and not which rows it gives.
_OF_SPEED = re.compile(
    rf"{CLUSTER_SETTING}|priority|load_balancing|prefer_localhost_replica"
    r"|max_(block_size|memory_usage|execution_time|bytes_before_\w+|\w*(threads|bandwidth|buffer_size))"
    r"|(optimize|query_plan|log|s3|remote|connect|send|receive)_\w+"
    r"|\w*(cache|prefetch|pruning|push_down|parallel_replicas|native_reader)\w*"
)


def hybrid_view(definition: Definition, condition: str = "") -> str:
    """What follows the name in CREATE VIEW. Each branch has the `condition`, if one is given.

    ClickHouse does not tell a view that it is read with FINAL. So it always gives the rows that
    FINAL does, which a reader without FINAL must expect too, since a merge may come at any time.
    """
    names = ", ".join(identifier(column.name) for column in _stored(definition))
    final_views = {each.name: each.final_view for each in definition.segments}
    disputed, branches = definition.disputed_segments(), []
    for segment in definition.to_table().segments:
        relation = (final_views.get(segment.name) or segment.relation).sql
        if segment.direct and merging_mode(segment.engine):
            relation += " FINAL"
        where = f"({segment.where}) AND {segment.final}" if segment.final else segment.where
        if condition:
            where = f"({where}) AND {condition}"
        rows = f"SELECT {names} FROM {relation} WHERE {where}"
        branches.append(failing_rows(names, rows, segment.missing) if segment in disputed else rows)
    select = with_bypasses(definition, _stored(definition), " UNION ALL ".join(branches))
    return _view(definition, select, definition.definer)


def reading(definition: Definition, relation: TableName) -> str:
    """What follows the name in CREATE VIEW, for a view that gives what another gives."""
    return _view(definition, f"SELECT {definition.merging.names} FROM {relation.sql}")


def segment_views(
    definition: Definition, segment: SegmentDefinition, source: SegmentSource
) -> dict[TableName, str]:
    """What follows each name in CREATE VIEW, for a segment other than Iceberg."""
    bodies = {segment.relation: segment_view(definition, segment, source)}
    if segment.final_view:
        bodies[segment.final_view] = segment_view(definition, segment, replace(source, final=True))
    return bodies


def segment_view(definition: Definition, segment: SegmentDefinition, source: SegmentSource) -> str:
    """Unfiltered. With no source it is empty, or fails with the reason if rows would be lost."""
    if source.columns:
        return _view(definition, segment_select(definition, segment, source))
    zeros = ", ".join(f"{zero(c.type)} AS {identifier(c.name)}" for c in _stored(definition))
    reason = segment.missing or source.problem
    message = literal(f"Segment {segment.name} of {definition.name} cannot be read: {reason}")
    # A scalar subquery runs before any filter can show that no row is wanted.
    condition = f"(SELECT throwIf(1, {message}))" if reason else "0"
    return _view(definition, f"SELECT {zeros} FROM system.one WHERE {condition}")


def lake_view(
    definition: Definition, segment: SegmentDefinition, select: str, fence: RowFilter
) -> str:
    """Of an Iceberg segment, under the hot table's access rules and its meaning of `final`."""
    select = fence.around(definition.merging.as_final_has_it(select), definition.columns)
    definition = definition.but(columns=fence.declared(definition.columns))
    return _view(definition, _with_settings(select, definition, segment), bool(segment.access))


def finished(definition: Definition, select: str) -> str:
    """Hand a view the columns of a `standalone` select, whose times name the server's zone."""
    items = (
        f"{read_as(identifier(c.name), explicit_type(c.type, definition.timezone), c.type)} "
        f"AS {_alias(definition, number)}"
        for number, c in enumerate(_stored(definition))
    )
    outer = (
        f"{_alias(definition, i)} AS {identifier(c.name)}"
        for i, c in enumerate(_stored(definition))
    )
    return f"SELECT {', '.join(outer)} FROM (SELECT {', '.join(items)} FROM ({select}))"


def segment_select(
    definition: Definition, segment: SegmentDefinition, source: SegmentSource
) -> str:
    return _with_settings(typed_select(definition, source), definition, segment)


def typed_select(definition: Definition, source: SegmentSource, *, standalone: bool = False) -> str:
    """`standalone` is for use outside a view: every cast is finished, and `_path` is added."""
    reads = casts(definition, source)
    exact = {
        column.name: _with_default(definition, source, column, reads.get(column.name))
        for column in definition.columns
    }
    stored, origin = _stored(definition), f"FROM {source.sql} AS {_STORED}"
    if source.final:
        origin += " FINAL"
    typed = [f"{sql} AS {identifier(name)}" for name, sql in exact.items()]
    unstored = ", ".join(
        f"{_with_default(definition, source, column, None)} AS {identifier(column.name)}"
        for column in definition.ephemeral
    )
    select = f"WITH {unstored} SELECT" if unstored else "SELECT"
    if standalone:
        typed += [
            f"{stored_column(column.name)} AS _hp_other_{number}"
            for number, column in source.other_fields.items()
        ]
        plain = " SETTINGS optimize_move_to_prewhere = 0" if source.breaks_prewhere else ""
        return f"{select} {', '.join(typed)}, {_STORED}._path AS _path {origin}{plain}"
    computed = [c for c in stored if c.name not in reads or _needs_default(definition, source, c)]
    if not any(_default_of(source, column) for column in computed):
        items = (f"{reads.get(c.name, zero(c.type))} AS {identifier(c.name)}" for c in stored)
        return f"SELECT {', '.join(items)} {origin}"
    # Default expressions must see the other columns in their finished types, and the view must
    # not, so the two spellings stand side by side in a subquery.
    for column in computed:
        finished_type = explicit_type(column.type, definition.timezone)
        reads[column.name] = read_as(identifier(column.name), finished_type, column.type)
    inner = [*typed, *(f"{reads[c.name]} AS {_alias(definition, i)}" for i, c in enumerate(stored))]
    outer = (f"{_alias(definition, i)} AS {identifier(c.name)}" for i, c in enumerate(stored))
    return f"SELECT {', '.join(outer)} FROM ({select} {', '.join(inner)} {origin})"


def casts(definition: Definition, source: SegmentSource) -> dict[str, str]:
    """How to read each column that the source stores. Raises UncastableError, naming them all."""
    types = {column.name: column.type for column in source.columns}
    reads, problems = {}, []
    for column in _stored(definition):
        try:
            if found := _find(column.name, types, source.field_names):
                reads[column.name] = _read(definition, source, column, *found)
        except UncastableError as error:
            problems.append(f"column {column.name}: {error}")
    if problems:
        raise UncastableError("; ".join(problems))
    return reads


def _read(
    definition: Definition, source: SegmentSource, column: Column, sql: str, stored_type: str
) -> str:
    """Values that were exported in another type are converted as the hot table's were."""
    field, zone = source.fields.get(column.name), definition.timezone
    written = field.type if field else column.type
    if source.misprunes_times:
        sql = _apart_from_its_month(sql, parse_type(stored_type).core, zone)
    if source.lake and (kind := parse_type(written).core).is_time and not kind.zone:
        # ClickHouse would skip files by what toDate() gives in the session's zone.
        sql = f"if(timezone() = {literal(zone)}, {sql}, identity({sql}))"
    if field and field.readable:
        sql = read_exact(sql, stored_type, written)
    else:
        sql = read_as(sql, stored_type, written, lake=source.lake)
    if not field or not field.is_converted(column.type):
        return sql
    sql, before = exactly(sql, written, zone), written
    present = Conversion(type=column.type, default=column.default_expression)
    for conversion in field.conversions or [present]:
        after = conversion.type
        if parse_type(before).nullable and not parse_type(after).nullable:
            converted = exactly(sql, f"Nullable({parse_type(after).core})", zone)
            sql = f"ifNull({converted}, {conversion.default or zero(after)})"
        sql, before = exactly(sql, after, zone), after
    return read_as(sql, explicit_type(column.type, zone), column.type)


def _apart_from_its_month(sql: str, stored: Type, zone: str) -> str:
    """Under a function, a time still skips files by their bounds, but not by their partition."""
    if stored.is_time:
        return f"toTimeZone({sql}, {literal(stored.zone or zone)})"
    return f"addDays({sql}, 0)" if stored.is_date else sql


def _alias(definition: Definition, number: int) -> str:
    taken = any(column.name.startswith("_column") for column in definition.columns)
    return f"_hp_column{number}" if taken else f"_column{number}"


def _default_of(source: SegmentSource, column: Column) -> str:
    """For rows that were exported before the column was added."""
    field = source.fields.get(column.name)
    return (field and field.filled) or column.default_expression or _like_sibling(source, column)


def _like_sibling(source: SegmentSource, column: Column) -> str:
    """An array that is added to a Nested column is as long as the others, in every row."""
    parent, dot, _ = column.name.partition(".")
    if not dot or not source.commit or not column.type.startswith("Array("):
        return ""
    arrays = {each.name for each in source.columns if each.type.startswith("Array(")}
    complete = (arrays & source.fields.keys()) - source.commit.lacking.keys()
    siblings = sorted(name for name in complete if name.startswith(f"{parent}."))
    if not siblings or column.name in complete:
        return ""
    return f"arrayResize({zero(column.type)}, length({identifier(siblings[0])}))"


def cast_alone(definition: Definition, source: SegmentSource) -> dict[str, str]:
    """The stored types of the columns that no default can stand in for, in any commit."""
    types = {column.name: column.type for column in source.columns}
    found = {}
    for column in _stored(definition):
        name, field = column.name, source.fields.get(column.name)
        if name not in types or source.field_names.get(name, name) != name:
            continue
        if field and field.is_converted(column.type):
            continue
        if source.misprunes_times and "Date" in column.type:
            continue
        if not (_default_of(source, column) and _may_be_unset(types[name])):
            found[name] = types[name]
    return found


def _may_be_unset(stored_type: str) -> bool:
    kind = parse_type(stored_type)
    return kind.nullable or kind.core.is_container


def select_from(source: SegmentSource, expressions: Collection[str]) -> str:
    """For expressions that `casts` gave."""
    return f"SELECT {', '.join(expressions)} FROM {source.sql} AS {_STORED}"


def stored_column(name: str) -> str:
    """Qualified, since the cast column's alias shadows the bare name."""
    return f"{_STORED}.{identifier(name)}"


def column_list(columns: Collection[Column], comments: Mapping[str, str]) -> str:
    return ", ".join(
        f"{identifier(column.name)} {column.type}"
        + (f" {column.default_kind} {column.default_expression}" if column.default_kind else "")
        + (f" COMMENT {literal(comments[column.name])}" if column.name in comments else "")
        for column in columns
    )


def _find(name: str, types: Mapping[str, str], names: Mapping[str, str]) -> tuple[str, str] | None:
    """The stored column and its type. `n.a` of a Nested column may lie in a list of structs."""
    if name in types:
        return stored_column(names.get(name, name)), types[name]
    parent, _, field = name.partition(".")
    kind = parse_type(types.get(parent, "Nothing")).plain
    if kind.name != "Array" or field not in (struct := kind.args[0].core).fields:
        return None
    element = struct.args[struct.fields.index(field)]
    return f"tupleElement({stored_column(parent)}, {literal(field)})", f"Array({element})"


def _stored(definition: Definition) -> list[Column]:
    """ALIAS columns are left to each view's own column list, which computes them."""
    return [column for column in definition.columns if column.default_kind != "ALIAS"]


def _view(definition: Definition, select: str, definer: bool = False) -> str:
    security = "DEFINER = CURRENT_USER SQL SECURITY DEFINER" if definer else "SQL SECURITY INVOKER"
    columns = column_list(definition.columns + definition.ephemeral, definition.comments)
    return f"({columns}) {security} AS ({select})"


def _with_default(
    definition: Definition, source: SegmentSource, column: Column, read: str | None
) -> str:
    default = f"({_default_of(source, column) or zero(column.type)})"
    if field := source.fields.get(column.name):
        for kind in field.filled_types:
            default = exactly(default, kind, definition.timezone)
    default = exactly(default, column.type, definition.timezone)
    if read is None:
        return default
    value = exactly(read, column.type, definition.timezone)
    older = _needs_default(definition, source, column)
    return f"if({older}, {default}, {value})" if older else value


def _needs_default(definition: Definition, source: SegmentSource, column: Column) -> str:
    """A condition for rows written before the column was added, if there can be any."""
    stored = next((parse_type(c.type) for c in source.columns if c.name == column.name), None)
    if not stored or not _default_of(source, column) or not source.lake:
        return ""
    written = source.fields[column.name].type if column.name in source.fields else column.type
    if stored.nullable and not parse_type(written).nullable:
        if source.commit:
            possible = column.name in source.commit.with_null
        else:  # a predicate's column has always been there, and must stay fit for pruning files
            possible = not any(column.name in columns_in(s.where) for s in definition.segments)
        name = source.field_names.get(column.name, column.name)
        return f"isNull({stored_column(name)})" if possible else ""
    # Here NULL, or an empty array, is also a true value. Only the file tells them apart.
    files = source.commit.lacking.get(column.name, ()) if source.commit else ()
    hashes = sorted(int(hashlib.md5(name.encode()).hexdigest()[:16], 16) for name in files)
    file = f"splitByChar('/', {_STORED}._path)[-1]"  # a column of the table may be named _file
    return f"halfMD5({file}) IN ({', '.join(map(str, hashes))})" if hashes else ""


def _with_settings(select: str, definition: Definition, segment: SegmentDefinition) -> str:
    """Under readonly = 1 ClickHouse drops them without a word, so there some must fail."""
    select += _settings(segment.settings)
    if not (needed := [name for name in segment.settings if not _OF_SPEED.fullmatch(name)]):
        return select
    message = (
        f"Segment {segment.name} of {definition.name} needs the setting {', '.join(needed)}, "
        "which ClickHouse ignores for an account with readonly = 1. Give it readonly = 2"
    )
    honoured = f"throwIf(getSetting('readonly') = 1, {literal(message)}) = 0"
    return f"SELECT * FROM ({select}) WHERE {honoured}"


def _settings(settings: Mapping[str, str]) -> str:
    pairs = dict(settings)
    if cluster := pairs.pop(CLUSTER_SETTING, ""):
        # Stock ClickHouse has no such setting. These make it share the files out the same way.
        pairs |= {
            "enable_parallel_replicas": "1",
            "parallel_replicas_for_cluster_engines": "1",
            "cluster_for_parallel_replicas": cluster,
        }
    listed = ", ".join(f"{name} = {literal(value)}" for name, value in pairs.items())
    return f" SETTINGS {listed}" if listed else ""
