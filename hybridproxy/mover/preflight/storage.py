"""Try the lake's storage as a move uses it: hybridproxy writes a file, and ClickHouse reads it."""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.iceberg import side_files
from hybridproxy.iceberg.catalog import open_catalog
from hybridproxy.iceberg.commits import without_secrets
from hybridproxy.iceberg.storage import parquet_function
from hybridproxy.iceberg.table import FILE_PREFIX
from hybridproxy.iceberg.threads import StorageError, in_thread
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import literal
from hybridproxy.tables.errors import TableError

_PATH_ACCESS_DENIED = 481


async def check_storage(pair: TierPair) -> list[str]:
    """Raises if a move would fail there. Gives warnings where that cannot be told yet."""
    assert pair.cold.iceberg
    config, name = pair.deployment.config, pair.cold.iceberg.catalog
    own = config.catalogs[name]
    if pair.lake:
        io, folder = pair.lake.table.io, f"{pair.lake.table.location().rstrip('/')}/data"
        # A lake that only others fill may well be read-only to us.
        must_write = pair.lake.ledger.exports > 0 or _has_policy(pair)
    else:
        catalog = await in_thread(open_catalog, config, name)
        folder = own.get("warehouse", "").rstrip("/")
        must_write = not side_files.places_tables_itself(catalog)
        if not side_files.is_local(folder) and "://" not in folder:
            return [f"catalog {name} names no storage, so none is tried until a table exists."]
        io = await in_thread(side_files.warehouse_io, catalog, folder)
    try:
        location, token = await in_thread(
            side_files.write_probe, io, f"{folder}/{FILE_PREFIX}check"
        )
        try:
            await _read_back(pair, io.properties, location, token)
        finally:
            await in_thread(side_files.delete, io, location)
    except StorageError as error:
        cause = without_secrets(error.cause, {**io.properties, **own})
        problem = f"hybridproxy cannot list, write and delete files in {folder}: {cause}"
        if must_write:
            advice = f"Mend the keys or the warehouse of {name}."
            if side_files.is_denied(error.cause):
                advice += f" {side_files.RIGHTS}"
            raise _fault(pair, f"{problem}\n{advice}") from None
        return [problem]
    return []


async def _read_back(
    pair: TierPair, properties: Mapping[str, str], location: str, token: str
) -> None:
    assert pair.cold.iceberg
    own = pair.deployment.config.catalogs[pair.cold.iceberg.catalog]
    select = f"SELECT token FROM {parquet_function(location, properties, own)}"
    is_local = side_files.is_local(location)
    for replica in pair.replicas.awake:
        try:
            if is_local:
                await _try_iceberg_local(replica, location)
            if await replica.rows(select, {**EXACT, "s3_retry_attempts": "1"}) == [[token]]:
                continue
            cause = "it finds no row in it"
        except ClickHouseError as error:
            cause = without_secrets(brief(error), own)
        advice = (
            "A local warehouse must be on the server's machine, below its user_files folder."
            if is_local
            else "Give ClickHouse an address and keys that work for it: clickhouse.endpoint and "
            "clickhouse.named-collection, in the catalog's entry."
        )
        raise _fault(
            pair,
            f"ClickHouse at {replica.url} cannot read a file that was written to "
            f"{location.rpartition('/')[0]}: {cause}.\n{advice}",
        )


async def _try_iceberg_local(replica: ClickHouse, location: str) -> None:
    """That function may be confined to fewer folders than file(). It finds no table in ours."""
    path = location.removeprefix("file://").removeprefix("file:").removesuffix(".parquet")
    try:
        await replica.execute(f"DESCRIBE icebergLocal({literal(path)})", QUIET)
    except ClickHouseError as error:
        if error.code == _PATH_ACCESS_DENIED:
            raise


def _has_policy(pair: TierPair) -> bool:
    return pair.deployment.config.hybrid_tables[pair.definition.name].has_upkeep


def _fault(pair: TierPair, problem: str) -> TableError:
    keys = "segments", pair.definition.index(pair.cold), "iceberg"
    return TableError(pair.definition.name, problem, *keys)
