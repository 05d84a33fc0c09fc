"""The file system cache in which a server keeps what it has read from a lake on S3."""

from __future__ import annotations

import contextlib

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET

# A disk's cache was sized for the parts on that disk, and an erasure would have to empty it.
_LARGEST_OF_NO_DISK = (
    "SELECT cache_name FROM system.filesystem_cache_settings "
    "WHERE path NOT IN (SELECT cache_path FROM system.disks) "
    "ORDER BY max_size DESC, cache_name LIMIT 1"
)


async def cache_for_lakes(server: ClickHouse) -> str:
    """Its name. Empty if the server has none, or the account may not see it."""
    with contextlib.suppress(ClickHouseError):
        for [name] in await server.rows(_LARGEST_OF_NO_DISK, QUIET):
            return str(name)
    return ""
