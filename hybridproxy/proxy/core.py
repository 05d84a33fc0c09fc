"""The way of a query that both front ends share: admit it, run its attempts, and record it."""

from __future__ import annotations

import itertools
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.proxy import errors
from hybridproxy.proxy.admission import Admission
from hybridproxy.proxy.hosts.gate import HostGate
from hybridproxy.proxy.upstream.balancer import Balancer
from hybridproxy.proxy.upstream.kill_target import find_target
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.attempts import AttemptLoop, ReplicaLostError
from hybridproxy.router.route import Attempt
from hybridproxy.router.router import Router
from hybridproxy.router.session import RefusedError, Session
from hybridproxy.router.standby import StandbyGate
from hybridproxy.sql.statements import StatementKind, classify
from hybridproxy.sql.text import decoded

log = logging.getLogger(__name__)

HEAD_SIZE = 2**18  # enough for any statement under ClickHouse's default max_query_size
_RECORDED_TEXT = 4096
_CLIENT_LEFT = 499
# Ids shaped like ClickHouse's own, and far cheaper than a new UUID for each query.
_ID_START, _id_numbers = str(uuid.uuid4())[:-12].encode(), itertools.count()


def new_query_id() -> bytes:
    return _ID_START + b"%012x" % next(_id_numbers)


def kind_of(text: bytes) -> StatementKind:
    return classify(decoded(text[:HEAD_SIZE]))


class _DeclinedError(UnreachableError):
    """The replica answers, but might not give the usual answer."""


@dataclass(frozen=True)
class Core:
    """What all the queries of one worker share."""

    router: Router
    balancer: Balancer
    admission: Admission
    record: Callable[[QueryRecord], None]
    standby_gate: StandbyGate | None = None
    hosts: HostGate = field(default_factory=HostGate)


class QueryRun:
    """One query, from its arrival to its record."""

    def __init__(self, core: Core, query_id: bytes, user: str) -> None:
        self._core, self._query_id, self._user = core, decoded(query_id), user
        self._loop: AttemptLoop[Replica] = AttemptLoop(core.router, self._query_id)
        self._started, self._clock = time.time(), time.perf_counter()
        self._text = b""
        self._objections: list[str] = []

    @property
    def attempt(self) -> Attempt:
        return self._loop.attempt

    async def answer(
        self,
        session: Session[Replica],
        text: bytes,
        searchable: bytes,
        credentials: str,
        in_session: bool,
    ) -> None:
        """Admit the statement and run it. `searchable` is all that could name a table."""
        core, kind = self._core, kind_of(text)
        self._text = text
        is_routed = core.router.concerns(searchable, kind, in_session)
        if kind == "kill":  # it must get through when every place is taken
            target = await find_target(text, list(session.replicas), core.balancer.upstream)
            await self._loop.run(session, is_routed, target)
            return
        ticket = await core.admission.enter(credentials)
        try:
            await self._loop.run(session, is_routed, admit=self._admit)
        finally:
            core.admission.leave(ticket)

    async def _admit(self, session: Session[Replica], replica: Replica) -> None:
        core = self._core
        if not core.standby_gate or not core.balancer.is_in_doubt(replica):
            return
        request, is_legible = session.request(replica), not session.unplannable
        if why := await core.standby_gate.objection(request, replica.is_standby, is_legible):
            self._objections.append(f"{replica.url} cannot take this, since {why}")
            raise _DeclinedError

    async def relay(self, session: Session[Replica]) -> None:
        """For a request that holds no statement."""
        await self._loop.run(session, is_routed=False)

    def error_for(self, error: Exception) -> errors.ProxyError:
        """What the client is told of anything that `answer` raises."""
        if isinstance(error, errors.ProxyError):
            return error
        if isinstance(error, RefusedError):
            return errors.of_query(error.error)
        if isinstance(error, ReplicaLostError):
            return errors.replica_lost(error.url)
        if isinstance(error, UnreachableError):
            cause = "No listed server can answer" if isinstance(error, _DeclinedError) else error
            return errors.no_replica(". ".join([str(cause), *self._objections]))
        if isinstance(error, ClickHouseError):
            return errors.relayed(error)
        log.error("Cannot serve the query %s.", self._query_id, exc_info=error)
        return errors.internal()

    def record(self, status: int, error: str = "") -> None:
        """`status` is HTTP's, or what it would be. It is 0 if the client was told nothing."""
        attempt, text = self.attempt, ""
        if attempt.kind != "passthrough":
            text = self._text[:_RECORDED_TEXT].decode(errors="replace")
        record = QueryRecord(
            self._started,
            time.perf_counter() - self._clock,
            self._query_id,
            self._user,
            status or _CLIENT_LEFT,
            attempt.kind,
            text,
            attempt.read,
            attempt.pruned,
            attempt.reason,
            attempt.detail,
            attempt.cache,
            self._loop.route.planning_seconds,
            error,
            attempt.sources,
        )
        self._core.record(record)
