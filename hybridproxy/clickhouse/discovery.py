"""Find the other servers that have a Replicated table, given one of them or a load balancer."""

from __future__ import annotations

import asyncio
import contextlib
from urllib.parse import urlsplit

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.servers import SERVER_NAME, url_of
from hybridproxy.clickhouse.settings import PROMPT
from hybridproxy.clickhouse.topology import Topology, topology_of
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.sql.engines import has_replication_log
from hybridproxy.sql.quote import literal

_ANSWER_SECONDS = 3
_SETTINGS = {**PROMPT, "skip_unavailable_shards": "1"}
_OWN_CLUSTERS = (
    "SELECT cluster FROM system.clusters GROUP BY cluster HAVING max(is_local) AND count() > 1"
)
_KEEPER_PATH = "concat(zookeeper_name, ':', zookeeper_path)"


async def with_replicas_of(table: TableName, upstream: Upstream, seed: ClickHouse) -> Upstream:
    """The upstream, with every server that has the table and that answers.

    A server's own address takes the place of a listed one that leads to it, which may be a load
    balancer's. The table is a Replicated one, or a Distributed one over such.
    """
    topology = await topology_of(seed, table)
    if not has_replication_log((await topology.engine(seed)).engine):
        return upstream
    candidates = await _addresses(seed, table, topology)
    asked = [*candidates.values(), *upstream.urls]
    answers = await asyncio.gather(*(_server_at(upstream, url) for url in asked))
    server_at = dict(zip(asked, answers, strict=True))
    found = {server: url for server, url in candidates.items() if server_at[url] == server}
    listed = [url for url in upstream.urls if server_at[url] not in found]
    first, *others = sorted({*found.values(), *listed})
    return upstream.model_copy(update={"url": first, "replicas": tuple(others)})


async def _addresses(seed: ClickHouse, table: TableName, topology: Topology) -> dict[str, str]:
    """By server, where the clusters that the seed belongs to say that it is."""
    if topology.cluster:
        clusters = [topology.cluster]
        having = f"system.tables WHERE {table.condition()} AND engine = 'Distributed'"
    else:
        ours = f"system.replicas WHERE {table.condition('table')}"
        paths = await seed.rows(f"SELECT {_KEEPER_PATH} FROM {ours}", PROMPT)
        if not paths:
            return {}
        clusters = [name for [name] in await seed.rows(_OWN_CLUSTERS, PROMPT)]
        having = f"{ours} AND {_KEEPER_PATH} = {literal(paths[0][0])}"
    scheme = urlsplit(seed.url).scheme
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


async def _server_at(upstream: Upstream, url: str) -> str:
    """Its name, or nothing if it does not answer."""
    with contextlib.suppress(HybridError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS), connect(upstream, url) as server:
            return str(await server.value(f"SELECT {SERVER_NAME}", PROMPT))
    return ""
