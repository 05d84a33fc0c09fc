"""Run a statement on each server that stores a table's rows, with no Keeper and no open port.

ClickHouse can send a SELECT to a shard, but not an ALTER. So the initiator posts it to that
server's HTTP port, through url(), which hides the credentials from the query log.
"""

from __future__ import annotations

import contextlib
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.pinned import SERVER_NAME as SERVER_NAME
from hybridproxy.clickhouse.sessions import in_turn
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import Topology
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.sql.quote import literal

# url() reads no further than the status line.
_TO_THE_END = {"wait_end_of_query": "1", "send_progress_in_http_headers": "0"}


def url_of(scheme: str, host: str, port: int) -> str:
    address = f"[{host}]" if ":" in host else host
    return f"{scheme}://{address}:{port}"


@dataclass
class Server:
    name: str
    shard: int
    clickhouse: ClickHouse  # the server itself, or the initiator that relays to `url`
    url: str = ""
    headers: str = field(default="", repr=False)

    async def rows(self, select: str, settings: Mapping[str, str] = EXACT) -> list[list[str]]:
        """Every column of `select` must be a String."""
        if not self.url:
            return await self.clickhouse.rows(select, settings)
        query = f"SELECT [*] FROM ({select}) FORMAT RowBinary"
        target = self._target({**settings, "query": query})
        found = await self.clickhouse.rows(
            f"SELECT * FROM url({target}, RowBinary, 'row Array(String)', {self.headers})",
            {"http_max_tries": "1", "http_make_head_request": "0", "http_receive_timeout": "3600"},
        )
        return [row for [row] in found]

    async def execute(self, statement: str, settings: Mapping[str, str]) -> None:
        """Returns when the statement has ended. In a session, it waits for the one before it."""
        await in_turn(lambda: self._send(statement, {**settings, **_TO_THE_END}))

    async def _send(self, statement: str, settings: Mapping[str, str]) -> None:
        if not self.url:
            await self.clickhouse.execute(statement, settings)
            return
        await self.clickhouse.execute(
            f"INSERT INTO FUNCTION url({self._target(settings)}, RawBLOB, 'statement String', "
            f"{self.headers}) SELECT {literal(statement)}",
            {"async_insert": "0", "http_max_tries": "1", "http_receive_timeout": "600"},
        )

    def _target(self, parameters: Mapping[str, str]) -> str:
        return literal(f"{self.url}/?{urllib.parse.urlencode(parameters)}")


@contextlib.asynccontextmanager
async def servers_of(
    topology: Topology, clickhouse: ClickHouse, upstream: Upstream
) -> AsyncIterator[list[Server]]:
    """Every replica of every shard. Raises unless all of them answer."""
    async with contextlib.AsyncExitStack() as connections:
        if topology.cluster:
            yield await _through(clickhouse, topology, upstream)
            return
        servers = {}
        for url in upstream.urls:
            replica = await connections.enter_async_context(connect(upstream, url))
            name = await replica.value(f"SELECT {SERVER_NAME}")
            servers[name] = Server(name, 1, replica)
        yield list(servers.values())


async def _through(initiator: ClickHouse, topology: Topology, upstream: Upstream) -> list[Server]:
    scheme, ports = await _http_ports(initiator, topology)
    headers = (
        f"headers('User-Agent' = 'hybridproxy', 'X-ClickHouse-User' = {literal(upstream.user)}, "
        f"'X-ClickHouse-Key' = {literal(upstream.password.get_secret_value())})"
    )
    members = await initiator.rows(
        "SELECT shard_num, host_name, port FROM system.clusters "
        f"WHERE cluster = {literal(topology.cluster)} ORDER BY shard_num, replica_num"
    )
    servers = []
    for shard, host, native_port in members:
        # Replicas on one host differ by their ports; on separate hosts they share them.
        offered = {http for name, http in ports.items() if name.endswith(f":{native_port}")}
        failure = "it has no HTTP port"
        for port in sorted(offered or set(ports.values())):
            server = Server("", shard, initiator, url_of(scheme, host, port), headers)
            try:
                [[server.name]] = await server.rows(
                    f"SELECT {SERVER_NAME} FROM system.tables WHERE {topology.local.condition()}"
                )
            except (ClickHouseError, ValueError) as error:
                failure = str(error)
            else:
                servers.append(server)
                break
        else:
            raise HybridError(
                f"The initiator cannot reach {topology.local} on {host} over HTTP as "
                f"{upstream.user}, and trim must reach every replica: {failure}"
            )
    if sorted(server.name for server in servers) != sorted(ports):
        raise HybridError(
            f"The HTTP ports of cluster {topology.cluster} lead to other servers than its native "
            "ports do, or two of its servers have the same host name and port. Nothing is trimmed."
        )
    return servers


async def _http_ports(initiator: ClickHouse, topology: Topology) -> tuple[str, dict[str, int]]:
    """The scheme that the initiator itself is reached by comes first."""

    async def ports(scheme: str) -> tuple[str, dict[str, int]]:
        select = f"SELECT {SERVER_NAME} AS server, getServerPort('{scheme}_port') AS port"
        return scheme, dict(
            map(tuple, await initiator.rows(topology.on_every_server(select), EXACT))
        )

    first, second = ("https", "http") if initiator.url.startswith("https") else ("http", "https")
    try:
        return await ports(first)
    except ClickHouseError as error:
        if error.code != Code.CLUSTER_DOESNT_EXIST:  # how it says that there is no such port
            raise
    return await ports(second)
