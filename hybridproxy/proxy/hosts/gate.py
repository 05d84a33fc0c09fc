"""Refuses a caller whose account may not log in from the caller's address.

ClickHouse sees every caller at the proxy's address, unless it has auth_use_forwarded_address. Then
it checks the address that the proxy forwards over HTTP, and there is nothing to do here.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachetools import TTLCache

from hybridproxy.clickhouse.client import ROWS_FORMAT, json_rows
from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.server import Upstream
from hybridproxy.proxy import errors
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.hosts.allowed import AllowedHosts, parse_address
from hybridproxy.proxy.upstream.message import Outgoing, param
from hybridproxy.proxy.upstream.replica import Collector, Replica
from hybridproxy.readings import Reading
from hybridproxy.router.recent import Recent
from hybridproxy.sql.quote import readable
from hybridproxy.sql.text import encoded

log = logging.getLogger(__name__)

UNNAMED = ""  # stands for the server's default account

_TRUSTED_SECONDS = 2
_LOG_SECONDS = 60
_MAX_RESULT = 64 * 2**20
_MARKED_PORT = 7  # no connection comes from it
_USERS = "SELECT name, host_ip, host_names, host_names_regexp, host_names_like FROM system.users"
_DEFAULT_USER = "SELECT value FROM system.server_settings WHERE name = 'default_session_user'"
_OWN_ADDRESS = "SELECT toString(address), port FROM system.processes WHERE query_id = queryID()"


class Login(NamedTuple):
    """What a caller says of itself. ClickHouse has not checked it yet."""

    user: str
    accounts: set[str] | None  # as which ClickHouse could take it; None if that cannot be told
    is_forwarded: bool  # whether the protocol tells ClickHouse the caller's address


class Restrictions(NamedTuple):
    """Of one replica."""

    hosts: Mapping[str, AllowedHosts]  # by user; empty if they cannot be read
    uses_forwarded_address: bool
    problem: str = ""  # why they cannot be read


class HostGate:
    def __init__(self) -> None:
        self._upstream: Upstream | None = None
        self._readings: dict[Replica, Reading[Restrictions]] = {}
        self._recent: Recent[Restrictions] = Recent(_TRUSTED_SECONDS)
        self._verdicts: Recent[bool] = Recent(_TRUSTED_SECONDS)  # they may cost a DNS query
        self._logged: TTLCache[str, bool] = TTLCache(1024, _LOG_SECONDS)

    async def check(
        self, client: Client, login: Login, replica: Replica, upstream: Upstream
    ) -> None:
        """Raises ProxyError. A caller on the proxy's own host has the proxy's address anyway."""
        if client.is_local:
            return
        reading = self._reading(replica, upstream)
        await self._recent.get(reading, reading.read)
        users = login.accounts
        if users and not users <= reading.last.hosts.keys():
            await reading.read()  # the account may be new
        restrictions, address = reading.last, client.address
        if login.is_forwarded and restrictions.uses_forwarded_address:
            return
        if restrictions.problem:
            self._warn(
                f"Callers from other hosts are refused, since {replica.url} does not tell which "
                f"hosts each account allows: {restrictions.problem}. Run: GRANT SELECT ON "
                f"system.users TO {readable(upstream.user)}"
            )
            raise errors.hosts_unknown()
        if users is None:
            raise errors.not_authenticated(login.user)
        for user in sorted(users & restrictions.hosts.keys()):
            hosts = restrictions.hosts[user]
            admit = functools.partial(hosts.admit, parse_address(address))
            if not hosts.is_any and not await self._verdicts.get((hosts, address), admit):
                self._warn(f"The account {user or 'default'!r} may not log in from {address}.")
                raise errors.not_authenticated(user or "default")

    def _reading(self, replica: Replica, upstream: Upstream) -> Reading[Restrictions]:
        if upstream is not self._upstream:
            self._upstream, self._readings = upstream, {}
        if replica not in self._readings:
            fetch = functools.partial(_read_restrictions, replica, upstream)
            self._readings[replica] = Reading(fetch, Restrictions({}, False, "it was not asked"))
        return self._readings[replica]

    def _warn(self, message: str) -> None:
        if message not in self._logged:
            self._logged[message] = True
            log.warning("%s", message)


async def _read_restrictions(replica: Replica, upstream: Upstream) -> Restrictions:
    try:
        rows = await _rows(replica, upstream, _USERS)
    except ClickHouseError as error:
        return Restrictions({}, await _uses_forwarded_address(replica, upstream), brief(error))
    hosts = {name: AllowedHosts(*map(tuple, lists)) for name, *lists in rows}
    default = "default"
    with contextlib.suppress(ClickHouseError):
        for [name] in await _rows(replica, upstream, _DEFAULT_USER):
            default = name
    hosts[UNNAMED] = hosts.get(default, AllowedHosts())
    return Restrictions(hosts, await _uses_forwarded_address(replica, upstream))


async def _uses_forwarded_address(replica: Replica, upstream: Upstream) -> bool:
    """No table has that setting. So forward our own address, which logs in either way, with a
    marked port, and see whether the server believes it."""
    with contextlib.suppress(ClickHouseError):
        for [text, _] in await _rows(replica, upstream, _OWN_ADDRESS):
            address = parse_address(text)
            host = f"[{address}]" if address.version == 6 else str(address)
            seen = await _rows(replica, upstream, _OWN_ADDRESS, f"{host}:{_MARKED_PORT}")
            return [port for _, port in seen] == [_MARKED_PORT]
    return False


async def _rows(
    replica: Replica, upstream: Upstream, query: str, forwarded_for: str = ""
) -> list[list[Any]]:
    """As the proxy's account, but by the way that callers' requests take."""
    login = f"{upstream.user or 'default'}:{upstream.password.get_secret_value()}"
    headers = b"User-Agent: hybridproxy\r\nAuthorization: Basic %b\r\n" % base64.b64encode(
        encoded(login)
    )
    if forwarded_for:
        headers += b"X-Forwarded-For: %b\r\n" % forwarded_for.encode()
    settings = {**QUIET, **ROWS_FORMAT, "query": query}
    target = b"/?" + b"&".join(param(n.encode(), v.encode()) for n, v in settings.items())
    connection = await replica.connect()
    try:
        message = Outgoing("GET", target, b"HTTP/1.1", headers)
        connection.send(message, Collector(connection, _MAX_RESULT))
        await connection.wait()
        head, content = connection.head, bytes(connection.content)
        if not head or not connection.complete:
            raise UnreachableError(f"ClickHouse at {replica.url} closed the connection")
        if head.code or head.status != 200:
            raise ClickHouseError(head.code, content.decode(errors="replace"), head.status)
        return json_rows(content)
    finally:
        replica.release(connection)
