"""Find the other servers that have a Replicated table, given one of them or a load balancer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.pinned import pinned_url, through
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
_CONNECTIONS = 8  # that are opened at once, to see where a URL leads
_ROUNDS = 10  # of those, until a load balancer has shown all its servers
_OWN_CLUSTERS = (
    "SELECT cluster FROM system.clusters GROUP BY cluster HAVING max(is_local) AND count() > 1"
)


class Found(NamedTuple):
    urls: tuple[str, ...]  # of the servers that get the table's objects
    standbys: Mapping[str, str]  # by URL, the name of its replica in Keeper


async def discover(table: TableName, upstream: Upstream, seed: ClickHouse, before: Found) -> Found:
    """The listed servers, and every other that has the table and that answers.

    A server's own address takes the place of a listed one that leads to it, which may be a load
    balancer's. A server that only a balancer leads to gets a pinned URL. The table is a Replicated
    one, or a Distributed one over such.
    """
    topology = await topology_of(seed, table)
    if not has_replication_log((await topology.engine(seed)).engine):
        return Found(tuple(upstream.urls), {})
    scheme = "https" if any(upstream.tls(url) for url in upstream.urls) else "http"
    candidates = await _addresses(seed, table, topology, scheme)
    # An address that has not answered would cost a time-out each time.
    pinned = {server for url in upstream.urls for server in through(url, before.urls)}
    addresses = {server: url for server, url in candidates.items() if url and server not in pinned}
    asked = sorted({*addresses.values(), *upstream.urls})
    answers = await asyncio.gather(*(server_at(upstream, url) for url in asked))
    names = dict(zip(asked, answers, strict=True))
    found = {server: url for server, url in addresses.items() if names[url] == server}
    standbys = await standbys_among(found.values(), topology.local, upstream, seed, before.standbys)
    listed = []
    for url in upstream.urls:
        hidden, is_balancer = candidates.keys() - found.keys(), bool(through(url, before.urls))
        if is_balancer or hidden - set(names.values()):
            behind = await _behind(upstream, url, hidden, is_balancer)
            found |= {server: pinned_url(url, server) for server in behind}
        if names[url] not in found:
            listed.append(url)
    return Found(tuple(sorted({*found.values(), *listed})), standbys)


async def _behind(
    upstream: Upstream, url: str, wanted: set[str], is_balancer: bool
) -> Collection[str]:
    """Those of the wanted servers that the URL leads to, if it is a load balancer's."""
    seen: set[str] = set()
    for _ in range(_ROUNDS):
        seen |= await servers_at(upstream, url)
        if not seen or (len(seen) == 1 and not is_balancer):
            return ()
        if wanted <= seen:
            break
    return wanted & seen


async def servers_at(upstream: Upstream, url: str, seconds: float = PROBE_SECONDS) -> set[str]:
    """The names of the servers that several new connections lead to."""
    asking = (server_at(upstream, url, seconds) for _ in range(_CONNECTIONS))
    return set(filter(None, await asyncio.gather(*asking)))


async def server_at(upstream: Upstream, url: str, seconds: float = PROBE_SECONDS) -> str:
    """The name of the server that a new connection leads to, or nothing if none answers."""
    with contextlib.suppress(HybridError, TimeoutError):
        async with asyncio.timeout(seconds), connect(upstream, url) as server:
            return str(await server.value(f"SELECT {SERVER_NAME}", PROMPT))
    return ""


async def _addresses(
    seed: ClickHouse, table: TableName, topology: Topology, scheme: str
) -> dict[str, str]:
    """By server, where the clusters that the seed belongs to say that it is.

    That is nowhere if it has no port for the scheme, as behind a balancer that ends TLS.
    """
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
        for asked_port in (f"getServerPort('{scheme}_port')", "0"):
            select = (
                f"SELECT {SERVER_NAME} AS server, (SELECT min(host_name) {own_entry}) AS host, "
                f"{asked_port} AS port FROM {having}"
            )
            try:
                rows = await seed.rows(Topology(table, cluster).on_every_server(select), _SETTINGS)
            except ClickHouseError as error:
                if error.code == Code.CLUSTER_DOESNT_EXIST:  # its word for a missing port
                    continue
                break  # a cluster may want another password
            for server, host, port in rows:
                if host and port:
                    found[server] = url_of(scheme, host, port)
                found.setdefault(server, "")
            break
    return found
