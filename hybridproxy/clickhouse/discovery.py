"""Find the other servers that have a Replicated table, given one of them or a load balancer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.servers import SERVER_NAME, url_of
from hybridproxy.clickhouse.settings import PROBE_SECONDS, PROMPT
from hybridproxy.clickhouse.standbys import KEEPER_PATH, standbys_among
from hybridproxy.clickhouse.topology import Topology, topology_of
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.sql.engines import has_replication_log
from hybridproxy.sql.quote import literal

_SETTINGS = {**PROMPT, "skip_unavailable_shards": "1"}
_OWN_CLUSTERS = (
    "SELECT cluster FROM system.clusters GROUP BY cluster HAVING max(is_local) AND count() > 1"
)


class Found(NamedTuple):
    urls: tuple[str, ...]  # of the servers that get the table's objects
    standbys: Mapping[str, str]  # by URL, the name of its replica in Keeper


async def discover(table: TableName, upstream: Upstream, seed: ClickHouse, before: Found) -> Found:
    """The listed servers, and every other that has the table and that answers.

    A server's own address takes the place of a listed one that leads to it, which may be a load
    balancer's. The table is a Replicated one, or a Distributed one over such.
    """
    topology = await topology_of(seed, table)
    if not has_replication_log((await topology.engine(seed)).engine):
        return Found(tuple(upstream.urls), {})
    scheme = "https" if any(upstream.tls(url) for url in upstream.urls) else "http"
    candidates = await _addresses(seed, table, topology, scheme)
    asked = sorted({*candidates.values(), *upstream.urls})
    answers = await asyncio.gather(*(server_at(upstream, url) for url in asked))
    names = dict(zip(asked, answers, strict=True))
    found = {server: url for server, url in candidates.items() if names[url] == server}
    listed = [url for url in upstream.urls if names[url] not in found]
    standbys = await standbys_among(found.values(), topology.local, upstream, seed, before.standbys)
    return Found(tuple(sorted({*found.values(), *listed})), standbys)


async def server_at(upstream: Upstream, url: str, seconds: float = PROBE_SECONDS) -> str:
    """The name of the server that a new connection leads to, or nothing if none answers."""
    with contextlib.suppress(HybridError, TimeoutError):
        async with asyncio.timeout(seconds), connect(upstream, url) as server:
            return str(await server.value(f"SELECT {SERVER_NAME}", PROMPT))
    return ""


async def _addresses(
    seed: ClickHouse, table: TableName, topology: Topology, scheme: str
) -> dict[str, str]:
    """By server, where the clusters that the seed belongs to say that it is."""
    if topology.cluster:
        clusters = [topology.cluster]
        having = f"system.tables WHERE {table.condition()} AND engine = 'Distributed'"
    else:
        ours = f"system.replicas WHERE {table.condition('table')}"
        paths = await seed.rows(f"SELECT {KEEPER_PATH} FROM {ours}", PROMPT)
        if not paths:
            return {}
        clusters = [name for [name] in await seed.rows(_OWN_CLUSTERS, PROMPT)]
        having = f"{ours} AND {KEEPER_PATH} = {literal(paths[0][0])}"
    found: dict[str, str] = {}
    for cluster in sorted(clusters):
        own_entry = f"FROM system.clusters WHERE cluster = {literal(cluster)} AND is_local"
        select = (
            f"SELECT {SERVER_NAME} AS server, (SELECT min(host_name) {own_entry}) AS host, "
            f"getServerPort('{scheme}_port') AS port FROM {having}"
        )
        # A cluster may want another password, and a server may have no such port.
        with contextlib.suppress(ClickHouseError):
            rows = await seed.rows(Topology(table, cluster).on_every_server(select), _SETTINGS)
            found |= {server: url_of(scheme, host, port) for server, host, port in rows if host}
    return found
