"""Check that a source can be read in the hybrid table's types, and say which column cannot."""

from __future__ import annotations

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import Column
from hybridproxy.sql.casts import UncastableError, exactly
from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl import views
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.sources import SegmentSource
from hybridproxy.tables.validate.coverage import key_columns

_SAMPLE_ROWS = 1000
_SETTINGS = {**QUIET, "max_threads": "1", "max_execution_time": "20"}


def _misfit(definition: Definition, segment: SegmentDefinition, problem: object) -> TableError:
    message = f"segment {segment.name} ({segment.label}): {problem}."
    return TableError(definition.name, message, "segments", definition.index(segment))


def _strictly(read: str, column: Column, source: SegmentSource, definition: Definition) -> str:
    """The cast, made to fail where it would wrap a number round. UInt64 in a long is meant to."""
    stored_type = next((c.type for c in source.columns if c.name == column.name), "Nothing")
    stored, wanted = parse_type(stored_type).core, parse_type(column.type).core
    converted = column.name in source.fields and source.fields[column.name].type != column.type
    narrows = stored.name != wanted.name.removeprefix("U") and not converted
    if stored.is_integer and wanted.is_integer and narrows:
        name = source.field_names.get(column.name, column.name)
        value = f"ifNull({views.stored_column(name)}, 0)"
        return f"accurateCast({value}, {literal(wanted.name)})"
    return exactly(read, column.type, definition.timezone)


async def check_casts(
    clickhouse: ClickHouse,
    definition: Definition,
    segment: SegmentDefinition,
    source: SegmentSource,
) -> None:
    """Tries the casts on the first rows. A source that cannot be read at all is not judged."""
    try:
        reads = views.casts(definition, source)
    except UncastableError as error:
        raise _misfit(definition, segment, error) from None
    for key in key_columns(definition, [segment.where]):
        if key.name not in reads and not key.default_expression:
            raise _misfit(
                definition, segment, f"it has no column {key.name}, which its where needs"
            )

    async def failure(statement: str) -> str:
        try:
            await clickhouse.execute(f"{statement} FORMAT Null", _SETTINGS)
        except ClickHouseError as error:
            if is_denied(error):
                raise
            return brief(error)
        return ""

    async def sample(*expressions: str) -> str:
        return await failure(f"{views.select_from(source, expressions)} LIMIT {_SAMPLE_ROWS}")

    stored = {column.name: column.type for column in source.columns}
    changed = {
        column: _strictly(reads[column.name], column, source, definition)
        for column in definition.columns
        if column.name in reads and stored.get(column.name) != column.type
    }
    if changed and await sample(*changed.values()):
        if await sample("*"):
            return
        problems = [
            f"column {column.name}: {stored.get(column.name)} cannot be read as {column.type} "
            f"({why})"
            for column, expression in changed.items()
            if (why := await sample(expression))
        ]
        raise _misfit(definition, segment, "; ".join(problems))
    if why := await failure(f"DESCRIBE ({views.segment_select(definition, segment, source)})"):
        raise _misfit(definition, segment, f"its settings or a column's default fail: {why}")
