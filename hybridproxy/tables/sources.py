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
from hybridproxy.model import Column, SkipIndex, TableName
from hybridproxy.sql.engines import is_lake, may_forward
from hybridproxy.sql.table_functions import TableFunction
from hybridproxy.tables.definition import SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.predicates import columns_in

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
    ephemeral: tuple[Column, ...] = ()  # those that the defaults of `columns` read
    skip_indexes: tuple[SkipIndex, ...] = ()
    local: TableName | None = None  # the table behind a Distributed one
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
    source = await described(clickhouse, what)
    return source.columns, dict(source.comments)


async def described(clickhouse: ClickHouse, what: str) -> SegmentSource:
    """As far as DESCRIBE tells."""
    rows = await clickhouse.rows(f"DESCRIBE {what}", _DESCRIBE_SETTINGS)
    columns = [Column(*row[:4]) for row in rows if row[2] != "EPHEMERAL"]
    unread = [Column(*row[:4]) for row in rows if row[2] == "EPHEMERAL"]
    ephemeral: list[Column] = []
    while unread:
        named = columns_in(" ".join(each.default_expression for each in [*columns, *ephemeral]))
        if not (read := [each for each in unread if each.name in named]):
            break
        ephemeral += read
        unread = [each for each in unread if each not in read]
    comments = {row[0]: row[4] for row in rows if row[4] and row[2] != "EPHEMERAL"}
    return SegmentSource(what, tuple(columns), comments, tuple(ephemeral))


async def inspect(
    clickhouse: ClickHouse, table: TableName, call: TableFunction | None = None
) -> SegmentSource:
    """`call` is the function that `table` keeps, if it is known."""
    source = await described(clickhouse, table.sql)
    found = await engine_of(clickhouse, table)
    distributed, local = may_forward(found.engine), None
    if distributed and (topology := await topology_of(clickhouse, table, call)).remote:
        found, local = await topology.engine(clickhouse), topology.local
    elif call and found.engine == "Proxy":
        found, distributed = found._replace(engine=call.local.name), not is_lake(call.name)
    return replace(
        source,
        skip_indexes=found.skip_indexes,
        local=local,
        engine=found.engine,
        sampling_key=found.sampling_key,
        sorting_key=found.sorting_key,
        distributed=distributed,
    )


async def inspect_commit(
    clickhouse: ClickHouse, commit: Commit, catalog: Mapping[str, str]
) -> SegmentSource:
    """Through a table function, so that nothing is created."""
    function = commit.function(catalog)
    return replace(await described(clickhouse, function), engine="Iceberg", commit=commit)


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
                return replace(await described(clickhouse, call.local.sql), engine=call.local.name)
            return replace(await inspect(clickhouse, segment.table, call), commit=commit)
    except TimeoutError:
        return SegmentSource(problem=f"{segment.label} gave no answer in {_SOURCE_SECONDS} s")
    except HybridError as error:
        if is_denied(error) or isinstance(error, TableError | UnreachableError):
            raise
        if isinstance(error, ClickHouseError) and error.code in GONE and not call:
            return SegmentSource(absent=True, problem=f"{segment.table} does not exist")
        return SegmentSource(problem=call.scrub(brief(error)) if call else brief(error))
