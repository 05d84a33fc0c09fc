"""Chooses the replica for a request."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Collection

from hybridproxy.config.server import Upstream
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.sql.text import encoded

_CHECK_SECONDS = 1
_MAX_SESSIONS = 50_000


class Balancer:
    def __init__(
        self,
        upstream: Upstream,
        serves: Callable[[str], bool],
        session_moved: Callable[[bytes, str], None],
    ) -> None:
        self.replicas: list[Replica] = []
        self._serves, self._session_moved = serves, session_moved
        self._sessions: OrderedDict[bytes, str] = OrderedDict()
        self._turn = 0
        self.apply(upstream)

    def apply(self, upstream: Upstream) -> None:
        wanted = [(url, upstream.tls(url)) for url in upstream.urls]
        known = {(replica.url, replica.tls): replica for replica in self.replicas}
        self.upstream = upstream
        self.replicas = [known.pop(key) if key in known else Replica(*key) for key in wanted]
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
        left = [replica for replica in left if self._serves(replica.url)] or left
        self._turn += 1
        start = self._turn % len(left)
        return min(left[start:] + left[:start], key=lambda replica: replica.running)

    def is_usable(self, replica: Replica) -> bool:
        """Whether a connection that is logged in there had better stay."""
        return replica in self.replicas and replica.healthy and self._serves(replica.url)

    def _for_session(self, session: bytes, usable: list[Replica]) -> Replica:
        """Choose a session's replica, and tell the other workers if it has moved.

        Hashing makes every worker and proxy agree. Memory keeps a moved session where it is.
        """

        def rank(replica: Replica) -> bytes:
            return _digest(session, replica.url.encode())

        before = self._sessions.get(session)
        chosen = next((r for r in usable if r.url == before), None) or max(usable, key=rank)
        self.pin(session, chosen.url)
        if chosen.url != before and (before or chosen is not max(self.replicas, key=rank)):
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

    def close(self) -> None:
        for replica in self.replicas:
            replica.retire()


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=12).digest()
