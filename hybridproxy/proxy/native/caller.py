"""A client that has logged in: its link, and whether it has state there."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import re
import secrets
from collections.abc import Collection

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.core import Core
from hybridproxy.proxy.native.handshake import Hello
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.links import Greeting, Links
from hybridproxy.proxy.native.wire import WireError
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.sql.statements import StatementKind, only_reads
from hybridproxy.sql.text import decoded

_MAY_LEAVE_STATE = re.compile("TEMPORARY|PARALLEL", re.IGNORECASE)


def may_change_session(statement: str, kind: StatementKind) -> bool:
    """Whether its connection may be other than a new one afterwards, as after SET or USE."""
    if kind == "other":
        return True
    if not _MAY_LEAVE_STATE.search(statement):
        return False
    return kind != "read" or not only_reads(statement)


class Caller:
    """Until its session has state, any link that is logged in alike can stand in for its own."""

    def __init__(self, core: Core, links: Links, client: Client, hello: Hello, link: Link) -> None:
        self.links, self.link = links, link
        self.greeting = Greeting(dataclasses.replace(hello, revision=link.revision), b"")
        self.user = hello.login.user
        self.credentials = f"{decoded(hello.user)}\n{decoded(hello.password)}"
        self.identity = hashlib.sha256(ascii((hello.user, hello.password)).encode()).hexdigest()
        self.session_version = ""  # another after each change. Empty while there is no state.
        self.turn = asyncio.Lock()  # to use `link`
        self._core, self._client = core, client

    @classmethod
    async def log_in(cls, core: Core, links: Links, client: Client, hello: Hello) -> Caller:
        """On the first replica that answers. Raises UnreachableError, LoginError or ProxyError."""
        balancer = core.balancer
        failed: list[Replica] = []
        while True:
            replica = balancer.choose(failed)
            try:
                await core.hosts.check(client, hello.login, replica, balancer.upstream)
                return cls(core, links, client, hello, await links.open(replica, hello))
            except UnreachableError:
                failed.append(replica)
                if all(each in failed for each in balancer.replicas):
                    raise

    def add(self, addendum: bytes) -> None:
        self.greeting = self.greeting._replace(addendum=addendum)
        self.link.write(addendum)

    @property
    def has_state(self) -> bool:
        return bool(self.session_version)

    @property
    def has_lost_state(self) -> bool:
        return self.has_state and self.link.closed

    def session_changes(self) -> None:
        self.session_version = secrets.token_hex(8)

    @property
    def replicas(self) -> list[Replica]:
        return [self.link.replica] if self.has_state else self._core.balancer.replicas

    def choose(self, failed: Collection[Replica]) -> Replica:
        balancer, own = self._core.balancer, self.link.replica
        if self.has_state or (own not in failed and balancer.is_usable(own)):
            return own
        return balancer.choose(failed)

    async def enter(self, replica: Replica) -> None:
        """Have a link there that is ready for a query. Raises as `log_in` does."""
        core = self._core
        async with self.turn:
            if replica is self.link.replica:
                with contextlib.suppress(WireError):
                    await self.link.ready()
                    return
            if self.has_state:
                raise UnreachableError(f"ClickHouse at {replica.url} has closed the session")
            login = self.greeting.hello.login
            await core.hosts.check(self._client, login, replica, core.balancer.upstream)
            link = await self.links.open_again(replica, self.greeting)
            self.link.close()
            self.link = link
