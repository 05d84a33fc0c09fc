"""What a segment's source looks like on one replica."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridproxy.clickhouse import ClickHouse, ClickHouseError
from hybridproxy.model import Column, TableName
from hybridproxy.sql.quote import literal
from hybridproxy.tables.functions import Call
from hybridproxy.tables.grants import is_denied
from hybridproxy.tables.objects import QUIET
from hybridproxy.tables.storage import S3_RETRIES, Commit

# UNKNOWN_TABLE, UNKNOWN_DATABASE
GONE = (60, 81)
_FILE_ENGINES = (
    "iceberg",
    "deltalake",
    "hudi",
    "paimon",
    "s3",
    "gcs",
    "azure",
    "hdfs",
    "file",
    "url",
)
_MAY_FORWARD = ("Distributed", "View", "MaterializedView", "Merge", "Buffer", "Alias", "Proxy")
_DESCRIBE_SETTINGS = {
    **QUIET,
    "print_pretty_type_names": "0",
    "describe_compact_output": "0",
    "s3_retry_attempts": S3_RETRIES,
}
_FACTS = (
    "SELECT engine, sampling_key, engine_full FROM {} WHERE database = {} AND name = {} LIMIT 1"
)


@dataclass(frozen=True)
class Source:
    sql: str = ""  # what reads it, after FROM
    columns: tuple[Column, ...] = ()
    comments: Mapping[str, str] = field(default_factory=dict)
    engine: str = ""
    sampling_key: str = ""
    distributed: bool = False
    commit: Commit | None = None
    absent: bool = False  # the table does not exist
    problem: str = ""  # why it cannot be read, whether absent or not

    @property
    def lake(self) -> bool:
        return is_lake(self.engine)


def is_lake(engine: str) -> bool:
    return engine.lower().startswith(_FILE_ENGINES)


async def describe(clickhouse: ClickHouse, what: str) -> tuple[tuple[Column, ...], dict[str, str]]:
    """The columns that can be read, and their comments."""
    rows = await clickhouse.rows(f"DESCRIBE {what}", _DESCRIBE_SETTINGS)
    rows = [row for row in rows if row[2] != "EPHEMERAL"]
    return tuple(Column(*row[:4]) for row in rows), {row[0]: row[4] for row in rows if row[4]}


async def inspect(clickhouse: ClickHouse, table: TableName, call: Call | None = None) -> Source:
    """`call` is the function that `table` keeps, if it is known."""
    columns, comments = await describe(clickhouse, table.sql)
    engine, sampling_key, _ = await _facts(clickhouse, "system.tables", table)
    distributed = engine in _MAY_FORWARD
    if distributed and (remote := await remote_table(clickhouse, table, call)):
        engine, sampling_key = await _remote_facts(clickhouse, *remote)
    elif call and engine == "Proxy":
        engine, distributed = call.local.name, not is_lake(call.name)
    return Source(table.sql, columns, comments, engine, sampling_key, distributed)


async def inspect_commit(
    clickhouse: ClickHouse, commit: Commit, catalog: Mapping[str, str]
) -> Source:
    """Through a table function, so that nothing is created."""
    function = commit.function(catalog)
    return Source(function, *await describe(clickhouse, function), engine="Iceberg", commit=commit)


async def remote_table(
    clickhouse: ClickHouse, table: TableName, call: Call | None
) -> tuple[TableName, Call] | None:
    """The table that `table` forwards to, and a function for its servers' system.tables."""
    if call is None:
        engine, _, written = await _facts(clickhouse, "system.tables", table)
        call = Call.parse(written) if engine == "Distributed" else None
    return call.remote_table() if call else None


async def _remote_facts(clickhouse: ClickHouse, table: TableName, where: Call) -> tuple[str, str]:
    # A twin on this server needs no further grant, and no shard to be up.
    places = ["system.tables", where.sql] if where.name == "cluster" else [where.sql]
    for place in places:
        try:
            engine, sampling_key, _ = await _facts(clickhouse, place, table)
        except ClickHouseError as error:
            if not is_denied(error):
                raise
        else:
            if engine:
                return engine, sampling_key
    return "", ""


async def _facts(clickhouse: ClickHouse, place: str, table: TableName) -> list[str]:
    rows = await clickhouse.rows(_FACTS.format(place, *map(literal, table)), QUIET)
    return rows[0] if rows else ["", "", ""]
