"""The way of an HTTP request: read it, admit it, route it, and run the route's attempts.

A native-protocol front end would stand beside `_Exchange`. It would share the router, admission
and `retry.decide`, and bring its own way to read a query, send an attempt and write a result.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.proxy import errors
from hybridproxy.proxy.admission import Admission
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.frontend import translate
from hybridproxy.proxy.frontend.connection import Connection
from hybridproxy.proxy.frontend.parser import HttpMessage
from hybridproxy.proxy.frontend.request import Request
from hybridproxy.proxy.frontend.response import ResponseWriter
from hybridproxy.proxy.frontend.statement import RequestStatement, kind_of, read
from hybridproxy.proxy.hosts.gate import HostGate
from hybridproxy.proxy.retry import Failure, Situation, Step, decide
from hybridproxy.proxy.side_queries import SideQueries
from hybridproxy.proxy.upstream import cancel, outgoing
from hybridproxy.proxy.upstream.balancer import Balancer
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.outgoing import Outgoing
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.route import PASSTHROUGH, Attempt, Route
from hybridproxy.router.router import Router
from hybridproxy.sql.text import decoded

log = logging.getLogger(__name__)

# Other paths may name a database, a table or a custom handler, which changes what a query means.
_QUERY_PATHS = (b"/", b"/query")
_PAGES = (
    b"/ping",
    b"/replicas_status",
    b"/play",
    b"/dashboard",
    b"/favicon.ico",
    b"/js/uplot.js",
    b"/js/lz-string.js",
)
_RECORDED_TEXT = 4096
_CLIENT_LEFT = 499
_KEEPS_CHANGING = NotApplicable("stale", "row policies or the definition keep changing")
_PLANNING_FAILED = NotApplicable("error", "planning failed; see the proxy's log")


class Relay:
    """What all the requests of one worker share."""

    def __init__(
        self,
        router: Router,
        balancer: Balancer,
        admission: Admission,
        record: Callable[[QueryRecord], None],
    ) -> None:
        self.router, self.balancer, self.admission = router, balancer, admission
        self.record, self.hosts = record, HostGate()
        self.long_bodies: set[Request] = set()  # the requests that hold one

    async def handle(self, client: Connection, message: HttpMessage) -> None:
        await _Exchange(self, Request(client, message)).run()


class _Exchange:
    def __init__(self, relay: Relay, request: Request) -> None:
        self._relay, self._request = relay, request
        self._writer = ResponseWriter(request)
        self._statement = RequestStatement(b"")
        self._logs_in = False  # ClickHouse will take it under an account
        self._is_for_router = False  # whether the router has a say
        self._route = PASSTHROUGH
        self._attempts: Sequence[Attempt] = PASSTHROUGH.attempts  # this one, and those after it
        self._failures: list[Failure | int] = []
        self._failed_replicas: list[Replica] = []
        self._step = Step.PLAN_ANEW
        self._repeatable = self._adds_readonly = False

    async def run(self) -> None:
        request, writer = self._request, self._writer
        started, clock = time.time(), time.perf_counter()
        is_query = not (
            request.method == "OPTIONS"
            or (request.path in _PAGES and request.read_only)
            or (request.target == b"/" and request.all_held)
        )
        self._logs_in = is_query or b"query" in request.first or not request.all_held
        try:
            if not request.all_arrived and "Expect" in request.headers:
                request.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await (self._query() if is_query else self._serve())
        except ProxyError as error:
            writer.fail(error)
        except asyncio.CancelledError:
            if request.client.interruption:
                request.client.reusable = False
                writer.fail(request.client.interruption)
            raise
        except Exception:
            log.exception("Cannot serve the query %s.", decoded(request.query_id))
            writer.fail(errors.internal())
        finally:
            self._relay.long_bodies.discard(request)
            writer.withhold = None  # it refers back here
            if is_query:
                self._relay.record(self._record(started, time.perf_counter() - clock))

    async def _query(self) -> None:
        relay, request, balancer = self._relay, self._request, self._relay.balancer
        self._statement = statement = await read(request, relay.long_bodies)
        kind = kind_of(statement.text)
        self._is_for_router = relay.router.concerns(
            translate.searchable(request, statement), kind, request.session is not None
        )
        if kind == "kill":  # it must get through when every place is taken
            target = await cancel.find_target(statement.text, balancer.replicas, balancer.upstream)
            await self._serve(target)
            return
        ticket = await relay.admission.enter(request.credentials)
        try:
            await self._serve()
        finally:
            relay.admission.leave(ticket)

    async def _serve(self, preferred: Replica | None = None) -> None:
        """The one loop that runs attempts. `_prepare_retry` sets each further step."""
        self._replica = preferred or self._relay.balancer.choose(self._request, ())
        self._writer.withhold = self._prepare_retry
        while True:
            replica = self._replica
            replica.running += 1
            try:
                if self._logs_in:
                    upstream = self._relay.balancer.upstream
                    await self._relay.hosts.check(self._request, replica, upstream)
                if await self._attempt(replica):
                    self._writer.finish()
                    return
            except UnreachableError as error:
                if not self._prepare_retry(Failure.UNREACHABLE):
                    raise errors.no_replica(error) from None
            finally:
                replica.running -= 1

    def _prepare_retry(self, failure: Failure | int) -> bool:
        """Ask `decide`, get ready for the step that it names, and tell whether there is one."""
        request, router, balancer = self._request, self._relay.router, self._relay.balancer
        attempts = [self._attempts[0], *router.still_valid(self._route, self._attempts[1:])]
        failed = [*self._failed_replicas, self._replica]
        situation = Situation(
            decoded(self._statement.text),
            attempts,
            self._failures,
            other_replica=any(replica not in failed for replica in balancer.replicas),
            repeatable=self._repeatable,
            responded=bool(self._writer.status),
            in_session=bool(request.session),
            read_only=request.read_only,
            added_readonly=self._adds_readonly,
            confirms_first=bool(self._route.premises and self._route.premises.before_sending),
        )
        self._step = decide(failure, situation)
        self._failures.append(failure)
        if self._step is Step.NEXT_ATTEMPT:
            router.abandon(attempts[0])
            self._attempts = attempts[1:]
        elif self._step is Step.OTHER_REPLICA:
            self._failed_replicas, self._replica = failed, balancer.choose(request, failed)
        return self._step is not Step.GIVE_UP

    async def _attempt(self, replica: Replica) -> bool:
        """Whether the client has its response. If not, the next step is set."""
        request, writer, router = self._request, self._writer, self._relay.router
        unconfirmed = None
        if self._is_for_router and self._step not in (Step.NEXT_ATTEMPT, Step.WITHOUT_READONLY):
            side_query = SideQueries(
                request, self._statement, replica, self._relay.balancer.upstream
            )
            query = translate.query_request(request, self._statement, replica.url, side_query.run)
            self._route = await self._plan(query)
            self._attempts, premises = self._route.attempts, self._route.premises
            if premises and request.all_held and not premises.before_sending:
                unconfirmed = query
            elif premises and not await router.confirm(query, self._route):
                return not self._prepare_retry(Failure.UNCONFIRMED)
        attempt = self._attempts[0]
        writer.attempt = attempt
        writer.holds_end = self._route.alters
        writer.withheld = False
        if attempt.error:
            raise errors.of_query(attempt.error)
        self._repeatable = self._statement.complete and request.all_held
        may_add = bool(attempt.external_tables) and self._step is not Step.WITHOUT_READONLY
        self._adds_readonly = may_add and outgoing.needs_readonly(request)
        message = outgoing.of_attempt(request, self._statement, attempt, self._adds_readonly)
        try:
            failure = await self._send(replica, message, unconfirmed)
        finally:
            if self._route.alters:
                await router.catch_up()
        if failure and not self._prepare_retry(failure):
            raise errors.replica_lost(replica.url)
        return not failure and not writer.withheld

    async def _plan(self, query: QueryRequest) -> Route:
        request, router, why = self._request, self._relay.router, self._statement.unplannable
        if request.path not in _QUERY_PATHS or request.method not in ("GET", "POST"):
            why = "it is not a GET or a POST to /"
        if why:
            return await router.unplanned(
                query, NotApplicable("request", f"not planned, because {why}")
            )
        if self._step is Step.USE_VIEW:
            return await router.unplanned(query, _KEEPS_CHANGING)
        try:
            return await router.route(query)
        except UnreachableError:
            raise
        except ClickHouseError as error:
            raise errors.relayed(error) from None
        except Exception:
            log.exception("Cannot plan the query %s.", decoded(request.query_id))
            return await router.unplanned(query, _PLANNING_FAILED)

    async def _send(
        self, replica: Replica, message: Outgoing, unconfirmed: QueryRequest | None
    ) -> Failure | None:
        request, client = self._request, self._request.client
        connection = await replica.connect()
        connection.send(message, self._writer)
        try:
            if unconfirmed:  # while ClickHouse is already at work
                connection.hold()
                if not await self._relay.router.confirm(unconfirmed, self._route):
                    return Failure.UNCONFIRMED
            client.producer = connection.transport
            if unconfirmed:
                connection.resume()
            await (_upload_and_wait(connection, message) if message.stream else connection.wait())
        finally:
            client.producer = None
            if connection.ended:
                replica.release(connection)
            else:
                upstream = self._relay.balancer.upstream
                await cancel.stop(connection, replica, request, request.query_id, upstream)
        return None if connection.complete or self._writer.withheld else Failure.CONNECTION_LOST

    def _record(self, started: float, seconds: float) -> QueryRecord:
        request, attempt = self._request, self._writer.attempt
        named = attempt.kind != "passthrough"
        return QueryRecord(
            started,
            seconds,
            decoded(request.query_id),
            request.user,
            self._writer.status or _CLIENT_LEFT,
            attempt.kind,
            self._statement.text[:_RECORDED_TEXT].decode(errors="replace") if named else "",
            attempt.read,
            attempt.pruned,
            attempt.reason,
            attempt.detail,
            attempt.cache,
            self._route.planning_seconds,
        )


async def _upload_and_wait(connection: UpstreamConnection, message: Outgoing) -> None:
    """ClickHouse may respond, with progress or an error, long before the body has ended."""
    upload = asyncio.create_task(connection.upload(message))
    upload.add_done_callback(lambda _: None if connection.sent else connection.wake())
    try:
        await connection.wait()
    finally:
        upload.cancel()
    if upload.done() and not upload.cancelled():
        upload.result()
