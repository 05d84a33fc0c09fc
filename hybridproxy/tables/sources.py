"""What a segment's source looks like on one replica."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from hybridproxy.clickhouse.capabilities import capabilities_of
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError, UnreachableError, brief, is_denied
from hybridproxy.clickhouse.settings import QUIET, S3_RETRIES
from hybridproxy.clickhouse.table_functions import TableFunction
from hybridproxy.clickhouse.topology import engine_of, topology_of
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.commits import Commits, IcebergError
from hybridproxy.iceberg.storage import Commit
from hybridproxy.ledger.field_map import ColumnField, FieldMap
from hybridproxy.model import Column, DataFile, EngineKeys, SkipIndex, TableName, fields_of
from hybridproxy.sql.engines import is_lake, may_forward
from hybridproxy.tables.definition import SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.predicates import columns_in

_SOURCE_SECONDS = 20
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_DESCRIBE_SETTINGS = {
    **QUIET,
    "print_pretty_type_names": "0",
    "describe_compact_output": "0",
    "s3_retry_attempts": S3_RETRIES,
}


@dataclass(frozen=True)
class SegmentSource(EngineKeys):
    sql: str = ""  # what reads it, after FROM
    columns: tuple[Column, ...] = ()
    comments: Mapping[str, str] = field(default_factory=dict)
    ephemeral: tuple[Column, ...] = ()  # those that the defaults of `columns` read
    skip_indexes: tuple[SkipIndex, ...] = ()
    local: TableName | None = None  # the table behind a Distributed one
    distributed: bool = False
    final: bool = False  # it is to be read with FINAL
    # Once `identified`, `columns` go by the hybrid table's names, and these tell their fields.
    fields: Mapping[str, ColumnField] = field(default_factory=dict)
    field_names: Mapping[str, str] = field(default_factory=dict)
    other_fields: Mapping[int, Column] = field(default_factory=dict)  # which no column claims
    commit: Commit | None = None
    # Faults of the server that reads it, as `Capabilities` describes them.
    misprunes_times: bool = False
    breaks_prewhere: bool = False
    absent: bool = False  # the table does not exist
    problem: str = ""  # why it cannot be read, whether absent or not
    went_back: bool = False  # that is the problem
    is_unlisted: bool = False  # so far back that its catalog has no rows of it
    disputed_files: tuple[DataFile, ...] = ()  # then, the ones that differ; none if any may

    @property
    def lake(self) -> bool:
        return is_lake(self.engine)

    @property
    def facts(self) -> dict[str, object]:
        """What a definition notes of it."""
        return {**fields_of(self, EngineKeys), "local": self.local, "distributed": self.distributed}

    def renamed(self, former_names: Mapping[str, str]) -> SegmentSource:
        """With the columns that still have an earlier name under their present one."""
        present = {former: name for name, former in former_names.items()}
        columns = (replace(c, name=present.get(c.name, c.name)) for c in self.columns)
        return replace(self, columns=tuple(columns), field_names=dict(former_names))

    def identified(self, fields: FieldMap | None) -> SegmentSource:
        if not fields or not self.commit:
            return self
        described = {column.name: column for column in self.columns}
        stored = {
            number: described[each.name]
            for number, each in self.commit.fields.items()
            if each.name in described
        }
        own = {name: stored[each.id] for name, each in fields.columns.items() if each.id in stored}
        claimed = {*fields.retired, *(n for each in fields.columns.values() for n in each.ids)}
        others = {number: column for number, column in stored.items() if number not in claimed}
        columns = [replace(column, name=name) for name, column in own.items()]
        # `n.a` of a Nested column may lie in another writer's list of structs.
        columns += [column for column in others.values() if column.name not in fields.columns]
        return replace(
            self,
            columns=tuple(columns),
            commit=self.commit.named(fields),
            fields=fields.columns,
            field_names={name: column.name for name, column in own.items()},
            other_fields=others,
        )


def went_back(segment: SegmentDefinition, commit: Commit) -> str:
    """How the Iceberg table has lost rows that were verified to be in it, if it has."""
    verified, ledger = segment.verified, commit.ledger
    if ledger.snapshot and not commit.ancestry.has(ledger.snapshot):
        return f"was rolled back past snapshot {ledger.snapshot.id}, which holds exported rows"
    if not verified or ledger.accepted > verified.accepted:
        return ""
    if verified.uuid != commit.uuid:
        return "is not the table that the rows were exported to"
    if not commit.ancestry.has(verified.snapshot):
        return f"has gone back to before snapshot {verified.snapshot.id}, which was verified"
    return ""


async def describe(clickhouse: ClickHouse, what: str) -> tuple[tuple[Column, ...], dict[str, str]]:
    """The columns that can be read, and their comments."""
    source = await described(clickhouse, what)
    return source.columns, dict(source.comments)


async def described(clickhouse: ClickHouse, what: str) -> SegmentSource:
    """As far as DESCRIBE tells."""
    rows = await clickhouse.rows(f"DESCRIBE {what}", _DESCRIBE_SETTINGS)
    for row in rows:
        if _NOT_UTF8.search("".join(row[:5])):
            name = row[0].encode(errors="replace").decode()
            raise HybridError(f"the definition of column {name} is not valid UTF-8. Alter it")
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
    source = replace(
        source,
        skip_indexes=found.skip_indexes,
        local=local,
        distributed=distributed,
        **fields_of(found.keys, EngineKeys),
    )
    return await _with_faults(clickhouse, source)


async def inspect_commit(
    clickhouse: ClickHouse, commit: Commit, catalog: Mapping[str, str]
) -> SegmentSource:
    """Through a table function, so that nothing is created."""
    source = await described(clickhouse, commit.function(catalog))
    return await _with_faults(clickhouse, replace(source, engine="Iceberg", commit=commit))


async def _with_faults(clickhouse: ClickHouse, source: SegmentSource) -> SegmentSource:
    if not source.lake:
        return source
    server = await capabilities_of(clickhouse)
    return replace(
        source, misprunes_times=server.misprunes_times, breaks_prewhere=server.breaks_prewhere
    )


async def _in_dispute(
    commits: Commits, segment: SegmentDefinition, commit: Commit | None, how: str
) -> SegmentSource:
    """Of a lake that went back or is gone. Its readers stay where they are, if they can."""
    problem, verified = f"{segment.label} {how}", None
    if segment.iceberg and segment.verified:
        with contextlib.suppress(IcebergError):
            verified = await commits.at(segment.iceberg, segment.verified.metadata_location)
    if not commit and not verified:
        return SegmentSource(absent=True, problem=problem)
    differing: list[DataFile] = []
    if commit and verified and not (commit.snapshot.has_deletes or verified.snapshot.has_deletes):
        then, now = (each.named(segment.fields).snapshot.files for each in (verified, commit))
        shared = {file.path for file in then} & {file.path for file in now}
        differing = [file for file in (*then, *now) if file.path not in shared]
    return SegmentSource(
        problem=problem, went_back=True, is_unlisted=not commit, disputed_files=tuple(differing)
    )


async def open_source(
    clickhouse: ClickHouse,
    commits: Commits,
    segment: SegmentDefinition,
    call: TableFunction | None,
    attach: Callable[[], Awaitable[None]] | None = None,
) -> SegmentSource:
    """A source that cannot be read has a `problem`. `attach` keeps a function as the segment's
    table. Without it nothing is created."""
    try:
        commit = await commits.current(segment.iceberg) if segment.iceberg else None
        # An Iceberg table that is not there yet is empty. One that had rows must not pass for that.
        if segment.iceberg and segment.held_rows and not (commit and commit.has_snapshot):
            return await _in_dispute(commits, segment, None, "held rows, and is gone")
        if segment.iceberg and not commit:
            return SegmentSource()
        if commit and (how := went_back(segment, commit)):
            return await _in_dispute(commits, segment, commit, how)
        async with asyncio.timeout(_SOURCE_SECONDS):
            if commit and segment.iceberg:
                catalog = commits.config.catalogs[segment.iceberg.catalog]
                return await inspect_commit(clickhouse, commit, catalog)
            if attach:
                await attach()
            elif call:
                return replace(await described(clickhouse, call.local.sql), engine=call.local.name)
            return await inspect(clickhouse, segment.table, call)
    except TimeoutError:
        return SegmentSource(problem=f"{segment.label} gave no answer in {_SOURCE_SECONDS} s")
    except HybridError as error:
        if is_denied(error) or isinstance(error, TableError | UnreachableError):
            raise
        if isinstance(error, ClickHouseError) and error.code in GONE and not call:
            return SegmentSource(absent=True, problem=f"{segment.table} does not exist")
        return SegmentSource(problem=call.scrub(brief(error)) if call else brief(error))
