"""What a segment's source looks like on one replica."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, UnreachableError, brief, is_denied
from hybridproxy.clickhouse.settings import QUIET, S3_RETRIES
from hybridproxy.clickhouse.topology import engine_of, topology_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.commits import Commits
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import Column, TableName
from hybridproxy.sql.engines import is_lake, may_forward
from hybridproxy.sql.table_functions import TableFunction
from hybridproxy.tables.definition import SegmentDefinition
from hybridproxy.tables.errors import TableError

_SOURCE_SECONDS = 20
_DESCRIBE_SETTINGS = {
    **QUIET,
    "print_pretty_type_names": "0",
    "describe_compact_output": "0",
    "s3_retry_attempts": S3_RETRIES,
}


@dataclass(frozen=True)
class SegmentSource:
    sql: str = ""  # what reads it, after FROM
    columns: tuple[Column, ...] = ()
    comments: Mapping[str, str] = field(default_factory=dict)
    engine: str = ""
    sampling_key: str = ""
    sorting_key: str = ""
    distributed: bool = False
    commit: Commit | None = None
    absent: bool = False  # the table does not exist
    problem: str = ""  # why it cannot be read, whether absent or not

    @property
    def lake(self) -> bool:
        return is_lake(self.engine)


async def describe(clickhouse: ClickHouse, what: str) -> tuple[tuple[Column, ...], dict[str, str]]:
    """The columns that can be read, and their comments."""
    rows = await clickhouse.rows(f"DESCRIBE {what}", _DESCRIBE_SETTINGS)
    rows = [row for row in rows if row[2] != "EPHEMERAL"]
    return tuple(Column(*row[:4]) for row in rows), {row[0]: row[4] for row in rows if row[4]}


async def inspect(
    clickhouse: ClickHouse, table: TableName, call: TableFunction | None = None
) -> SegmentSource:
    """`call` is the function that `table` keeps, if it is known."""
    columns, comments = await describe(clickhouse, table.sql)
    found = await engine_of(clickhouse, table)
    distributed = may_forward(found.engine)
    if distributed and (topology := await topology_of(clickhouse, table, call)).remote:
        found = await topology.engine(clickhouse)
    elif call and found.engine == "Proxy":
        found, distributed = found._replace(engine=call.local.name), not is_lake(call.name)
    keys = found.sampling_key, found.sorting_key
    return SegmentSource(table.sql, columns, comments, found.engine, *keys, distributed)


async def inspect_commit(
    clickhouse: ClickHouse, commit: Commit, catalog: Mapping[str, str]
) -> SegmentSource:
    """Through a table function, so that nothing is created."""
    function = commit.function(catalog)
    return SegmentSource(
        function, *await describe(clickhouse, function), engine="Iceberg", commit=commit
    )


async def open_source(
    clickhouse: ClickHouse,
    commits: Commits,
    segment: SegmentDefinition,
    call: TableFunction | None,
    attach: Callable[[Commit | None], Awaitable[None]] | None = None,
) -> SegmentSource:
    """A source that cannot be read has a `problem`. `attach` keeps a function or an Iceberg commit
    as the segment's table. Without it nothing is created, and they are read as functions."""
    try:
        commit = await commits.current(segment.iceberg) if segment.iceberg else None
        # An Iceberg table that is not there yet is empty. One that had rows must not pass for that.
        if segment.iceberg and segment.held_rows and not (commit and commit.has_snapshot):
            return SegmentSource(absent=True, problem=f"{segment.label} held rows, and is gone")
        if segment.iceberg and not commit:
            return SegmentSource()
        async with asyncio.timeout(_SOURCE_SECONDS):
            if attach:
                await attach(commit)
            elif commit and segment.iceberg:
                catalog = commits.config.catalogs[segment.iceberg.catalog]
                return await inspect_commit(clickhouse, commit, catalog)
            elif call:
                described = await describe(clickhouse, call.local.sql)
                return SegmentSource(call.local.sql, *described, engine=call.local.name)
            return replace(await inspect(clickhouse, segment.table, call), commit=commit)
    except TimeoutError:
        return SegmentSource(problem=f"{segment.label} gave no answer in {_SOURCE_SECONDS} s")
    except HybridError as error:
        if is_denied(error) or isinstance(error, TableError | UnreachableError):
            raise
        if isinstance(error, ClickHouseError) and error.code in GONE and not call:
            return SegmentSource(absent=True, problem=f"{segment.table} does not exist")
        return SegmentSource(problem=call.scrub(brief(error)) if call else brief(error))
