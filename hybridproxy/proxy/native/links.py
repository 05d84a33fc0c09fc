"""Opens a worker's links, and keeps those for side queries between their uses."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.proxy.native.handshake import Hello
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.ports import ADVICE, NativePorts
from hybridproxy.proxy.upstream.balancer import Balancer
from hybridproxy.proxy.upstream.replica import Replica

_MAX_IDLE_SECONDS = 5  # an idle connection holds one of ClickHouse's threads


class Greeting(NamedTuple):
    """All that a client said as it logged in. Links that were opened with the same are alike."""

    hello: Hello
    addendum: bytes


class Links:
    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._ports = NativePorts()
        self._idle: dict[tuple[Replica, Greeting], dict[Link, asyncio.TimerHandle]] = {}

    async def open(self, replica: Replica, hello: Hello) -> Link:
        """Raises UnreachableError or LoginError."""
        address = await self._ports.address_of(replica.url, self._balancer.upstream)
        try:
            return await Link.open(replica, address, hello)
        except UnreachableError as error:
            self._ports.forget()
            raise UnreachableError(f"{error}. {ADVICE}") from error

    async def open_again(self, replica: Replica, greeting: Greeting) -> Link:
        """For a client that has logged in already, and expects the revision of that time."""
        link = await self.open(replica, greeting.hello)
        if link.revision != greeting.hello.revision:
            link.close()
            raise UnreachableError(f"ClickHouse at {replica.url} speaks only {link.revision}")
        link.write(greeting.addendum)
        return link

    def borrow(self, replica: Replica, greeting: Greeting) -> Link | None:
        """An idle link that has run nothing but side queries."""
        while idle := self._idle.get((replica, greeting)):
            link = next(reversed(idle))
            self._remove(link, greeting)
            if not link.closed:
                return link
        return None

    def give_back(self, link: Link, greeting: Greeting) -> None:
        def expire() -> None:
            self._remove(link, greeting)
            link.close()

        timer = asyncio.get_running_loop().call_later(_MAX_IDLE_SECONDS, expire)
        self._idle.setdefault((link.replica, greeting), {})[link] = timer

    def _remove(self, link: Link, greeting: Greeting) -> None:
        idle = self._idle[link.replica, greeting]
        idle.pop(link).cancel()
        if not idle:
            del self._idle[link.replica, greeting]
