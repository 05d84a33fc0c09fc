"""Chooses the replica for a request."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection

from hybridproxy.config.server import Upstream
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.sql.text import encoded

_CHECK_SECONDS = 1
_CATCH_UP_SECONDS = 0.1
_MAX_SESSIONS = 50_000


class Balancer:
    def __init__(
        self,
        upstream: Upstream,
        serves: Callable[[str], bool],
        session_moved: Callable[[bytes, str], None],
    ) -> None:
        self.replicas: list[Replica] = []  # those that the file lists, and then the standbys
        self._serves, self._session_moved = serves, session_moved
        self._sessions: OrderedDict[bytes, str] = OrderedDict()
        self._turn = 0
        self.apply(upstream)

    def apply(self, upstream: Upstream, standbys: Collection[str] = ()) -> None:
        wanted = [(url, upstream.tls(url), False) for url in upstream.urls]
        wanted += [(url, upstream.tls(url), True) for url in standbys if url not in upstream.urls]
        known = {(each.url, each.tls, each.is_standby): each for each in self.replicas}
        replicas = []
        for key in wanted:
            if not (replica := known.pop(key, None)):
                replica = Replica(*key)
                replica.is_behind = len(upstream.urls) > 1
            replicas.append(replica)
        self.upstream, self.replicas = upstream, replicas
        for replica in known.values():
            replica.retire()

    def choose(
        self, failed: Collection[Replica], user: str = "", session: bytes | None = None
    ) -> Replica:
        """The session's replica, or else the least busy. One must be left that has not failed."""
        left = [replica for replica in self.replicas if replica not in failed]
        if len(self.replicas) == 1:
            return left[0]
        # With none known to be healthy, trying is the quickest way to see one come back.
        left = [replica for replica in left if replica.healthy] or left
        if session:
            return self._for_session(_digest(encoded(user), session), left)
        left = _preferred(left)
        if left[0].is_standby:  # always the same, so that a query sees the insert before it
            return left[0]
        left = [replica for replica in left if self._serves(replica.url)] or left
        self._turn += 1
        start = self._turn % len(left)
        return min(left[start:] + left[:start], key=lambda replica: replica.running)

    def is_usable(self, replica: Replica) -> bool:
        """Whether a connection that is logged in there had better stay."""
        healthy = [each for each in self.replicas if each.healthy]
        return replica in _preferred(healthy) and self._serves(replica.url)

    def is_in_doubt(self, replica: Replica) -> bool:
        """Whether it must be asked before each query if it can give the usual answer."""
        return replica.is_standby or (replica.is_behind and self.replicas[-1].is_standby)

    def _for_session(self, session: bytes, usable: list[Replica]) -> Replica:
        """Choose a session's replica, and tell the other workers if it has moved.

        Hashing makes every worker and proxy agree. Memory keeps a moved session where it is.
        """

        def rank(replica: Replica) -> bytes:
            return _digest(session, replica.url.encode())

        before = self._sessions.get(session)
        chosen = next((r for r in usable if r.url == before), None)
        chosen = chosen or max(_preferred(usable), key=rank)
        self.pin(session, chosen.url)
        listed = (replica for replica in self.replicas if not replica.is_standby)
        if chosen.url != before and (before or chosen is not max(listed, key=rank)):
            self._session_moved(session, chosen.url)
        return chosen

    def pin(self, session: bytes, url: str) -> None:
        self._sessions[session] = url
        self._sessions.move_to_end(session)
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)

    async def watch(self) -> None:
        while True:
            await asyncio.gather(*(replica.check() for replica in self.replicas))
            await asyncio.sleep(_CHECK_SECONDS)

    async def bring_in(self, has_caught_up: Callable[[str], Awaitable[bool]]) -> None:
        """For ever, notice the listed replicas that are no longer behind."""

        async def ask(replica: Replica) -> None:
            if await has_caught_up(replica.url):
                replica.is_behind = not replica.healthy
            else:
                await asyncio.sleep(_CHECK_SECONDS)

        while True:
            behind = [r for r in self.replicas if r.is_behind and r.healthy and not r.is_standby]
            if len(self.replicas) > 1:
                await asyncio.gather(*map(ask, behind))
            await asyncio.sleep(_CATCH_UP_SECONDS)

    def close(self) -> None:
        for replica in self.replicas:
            replica.retire()


def _preferred(replicas: list[Replica]) -> list[Replica]:
    listed = [replica for replica in replicas if not replica.is_standby]
    return [replica for replica in listed if not replica.is_behind] or listed or replicas


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=12).digest()
