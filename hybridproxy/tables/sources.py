"""What a segment's source looks like on one replica."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET, S3_RETRIES
from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import Column, TableName
from hybridproxy.sql.engines import is_lake, may_forward
from hybridproxy.sql.table_functions import TableFunction

_DESCRIBE_SETTINGS = {
    **QUIET,
    "print_pretty_type_names": "0",
    "describe_compact_output": "0",
    "s3_retry_attempts": S3_RETRIES,
}


class _Engine(NamedTuple):
    """As system.tables has it. Empty if the table is not there."""

    engine: str = ""
    engine_full: str = ""
    sampling_key: str = ""
    sorting_key: str = ""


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
    found = await _engine(clickhouse, "system.tables", table)
    distributed = may_forward(found.engine)
    if distributed and (remote := await remote_table(clickhouse, table, call)):
        found = await _remote_engine(clickhouse, *remote)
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


async def remote_table(
    clickhouse: ClickHouse, table: TableName, call: TableFunction | None
) -> tuple[TableName, TableFunction] | None:
    """The table that `table` forwards to, and a function for its servers' system.tables."""
    if call is None:
        found = await _engine(clickhouse, "system.tables", table)
        call = TableFunction.parse(found.engine_full) if found.engine == "Distributed" else None
    return call.remote_table() if call else None


async def _remote_engine(clickhouse: ClickHouse, table: TableName, where: TableFunction) -> _Engine:
    # A twin on this server needs no further grant, and no shard to be up.
    places = ["system.tables", where.sql] if where.name == "cluster" else [where.sql]
    for place in places:
        try:
            found = await _engine(clickhouse, place, table)
        except ClickHouseError as error:
            if not is_denied(error):
                raise
        else:
            if found.engine:
                return found
    return _Engine()


async def _engine(clickhouse: ClickHouse, place: str, table: TableName) -> _Engine:
    select = f"SELECT {', '.join(_Engine._fields)} FROM {place} WHERE {table.condition()} LIMIT 1"
    rows = await clickhouse.rows(select, QUIET)
    return _Engine(*rows[0]) if rows else _Engine()
