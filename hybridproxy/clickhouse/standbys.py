"""Which of a table's servers may take queries while those that the file lists are down."""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.clickhouse.settings import PROBE_SECONDS, PROMPT
from hybridproxy.config.server import Upstream
from hybridproxy.model import TableName

KEEPER_PATH = "concat(zookeeper_name, ':', zookeeper_path)"
_POLICIES = (
    "SELECT toString(sum(cityHash64(database, table, ifNull(select_filter, ''), is_restrictive, "
    "apply_to_all, arraySort(apply_to_list), arraySort(apply_to_except)))) "
    "FROM system.row_policies WHERE NOT startsWith(short_name, 'hybridproxy')"
)


class _Standing(NamedTuple):
    path: str  # of the table in Keeper; empty if the server stores none of its rows
    replica: str
    replicas: list[str]  # all that Keeper knows; none if it cannot be asked
    policies: str  # a digest of all row policies but ours


def is_as_safe(url: str, upstream: Upstream) -> bool:
    """Whether a password is exposed there no more than at any address that the file gives."""
    if upstream.tls(url):  # whose name is then checked against the same authorities
        return True
    given = [*upstream.urls, *upstream.native_urls.values()]
    if any(upstream.tls(each) for each in given):
        return False
    return _is_loopback(url) or not all(map(_is_loopback, given))


async def standbys_among(
    urls: Collection[str],
    table: TableName,
    upstream: Upstream,
    seed: ClickHouse,
    before: Mapping[str, str],
) -> dict[str, str]:
    """The servers that are of the seed's shard and have its row policies, with their replicas'
    names. One from `before` that does not answer stays for as long as Keeper knows it."""
    asked = [url for url in sorted({*urls, *before}) if url not in upstream.urls]
    asked = [url for url in asked if is_as_safe(url, upstream)]
    if not asked:
        return {}
    try:
        own = await _standing(seed, table)
    except ClickHouseError:  # it may not read the policies
        return {}

    async def replica_at(url: str) -> str | None:
        try:
            async with asyncio.timeout(PROBE_SECONDS), connect(upstream, url) as server:
                other = await _standing(server, table)
        except (UnreachableError, TimeoutError):
            name = before.get(url)
            return name if name in own.replicas or not own.replicas else None
        except ClickHouseError:
            return None
        is_alike = own.path in ("", other.path) and own.policies == other.policies
        return other.replica if is_alike else None

    names = await asyncio.gather(*map(replica_at, asked))
    return {url: name for url, name in zip(asked, names, strict=True) if name is not None}


async def _standing(server: ClickHouse, table: TableName) -> _Standing:
    [row] = await server.rows(
        f"SELECT any({KEEPER_PATH}), any(replica_name), any(mapKeys(replica_is_active)), "
        f"({_POLICIES}) FROM system.replicas WHERE {table.condition('table')}",
        {**PROMPT, "empty_result_for_aggregation_by_empty_set": "0"},
    )
    return _Standing(*row)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
