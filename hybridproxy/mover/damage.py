"""Read the lake's files as they are in storage, and name those that cannot be read."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.model import TableName
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.sql.quote import among

# No cache and no statistic stands in for a file, and no file is passed over.
_FROM_STORAGE = {
    "enable_filesystem_cache": "0",
    "use_page_cache_for_disks_without_file_cache": "0",
    "use_page_cache_for_local_disks": "0",
    "use_page_cache_for_object_storage": "0",
    "read_through_distributed_cache": "0",
    "use_columns_cache": "0",
    "use_parquet_metadata_cache": "0",
    "use_iceberg_metadata_files_cache": "0",
    "use_query_condition_cache": "0",
    "use_cache_for_count_from_files": "0",
    "optimize_count_from_files": "0",
    "optimize_trivial_count_query": "0",
    "input_format_parquet_verify_checksums": "1",
    "s3_ignore_file_doesnt_exist": "0",
    "s3_skip_empty_files": "0",
    "engine_file_skip_empty_files": "0",
}
_FILES_LISTED = 10


class DamagedFilesError(HybridError):
    """`files` says what is wrong with each, by its location."""

    def __init__(self, table: TableName, files: Mapping[str, str]) -> None:
        lines = [f"{table}: files of the lake cannot be read. Any hot copy of their rows stays."]
        lines += [f"  {path} {fault}." for path, fault in sorted(files.items())[:_FILES_LISTED]]
        if len(files) > _FILES_LISTED:
            lines.append(f"  So it is with {len(files) - _FILES_LISTED:,} more files.")
        lines.append(
            "Restore the files, or export their rows from the hot table once more with: "
            f"{command_line('trim', table, '--export-again')}"
        )
        super().__init__("\n".join(lines))
        self.files = dict(files)


class _WithSettings(ClickHouse):
    """Sends each statement over another connection, with further settings."""

    def __init__(self, connection: ClickHouse, settings: Mapping[str, str]) -> None:
        super().__init__(connection.url, connection.user)
        self._connection, self._settings = connection, settings

    def stream(  # type: ignore[override]
        self, statement: str, settings: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        return self._connection.stream(statement, {**(settings or {}), **self._settings})


async def from_storage(pair: TierPair, where: str = "") -> Comparison:
    """Like `pair.comparison`, but its queries go past all of ClickHouse's caches."""
    known = await pair.clickhouse.rows(
        f"SELECT name FROM system.settings WHERE {among('name', _FROM_STORAGE)} "
        "AND NOT is_obsolete",
        EXACT,
    )
    settings = {name: _FROM_STORAGE[name] for [name] in known}
    comparison = await pair.comparison(where)
    return replace(comparison, clickhouse=_WithSettings(pair.clickhouse, settings))


async def check_sizes(pair: TierPair) -> None:
    """Raises if a data file is missing, or is not of the size that its manifest gives."""
    assert pair.lake
    if files := await in_thread(pair.lake.missized_files):
        raise DamagedFilesError(pair.definition.name, files)


@contextlib.asynccontextmanager
async def naming_damage(*pairs: TierPair) -> AsyncIterator[None]:
    """Where ClickHouse fails on a data file within the block, say which, and what to do."""
    try:
        yield
    except ClickHouseError as error:
        for pair in pairs:
            if files := await _damaged(pair, error):
                raise DamagedFilesError(pair.definition.name, files) from None
        raise


async def _damaged(pair: TierPair, error: ClickHouseError) -> dict[str, str]:
    if not pair.lake or is_denied(error):
        return {}
    paths = (await in_thread(pair.lake.contents)).data
    named = [path for path in paths if path.rpartition("/")[2] in _without_statement(error)]
    files = await in_thread(pair.lake.missized_files)  # the error for an empty one has no name
    if len(named) == 1 and error.code not in NOT_ABOUT_THE_STATEMENT:
        files.setdefault(named[0], f"is damaged: {brief(error).partition(': (in file')[0]}")
    return files


def _without_statement(error: ClickHouseError) -> str:
    """Our own statements name files too."""
    return str(error).partition("In scope")[0]
