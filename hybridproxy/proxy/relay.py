"""The way of a request: read, admit, plan, send, relay."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.proxy import errors, side_queries
from hybridproxy.proxy.admission import Admission
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.frontend.connection import Connection
from hybridproxy.proxy.frontend.parser import HttpMessage
from hybridproxy.proxy.frontend.request import Request
from hybridproxy.proxy.frontend.response import PASSTHROUGH, ResponseWriter
from hybridproxy.proxy.frontend.statement import RequestStatement, read
from hybridproxy.proxy.upstream import cancel, outgoing
from hybridproxy.proxy.upstream.balancer import Balancer
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.outgoing import Outgoing
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.request import Route
from hybridproxy.router.router import Router
from hybridproxy.sql.text import decoded

log = logging.getLogger(__name__)

# Other paths may name a database, a table or a custom handler, which changes what a query means.
_QUERY_PATHS = (b"/", b"/query")
_PAGES = (b"/ping", b"/replicas_status", b"/play", b"/dashboard", b"/favicon.ico")
_RECORDED_TEXT = 4096
_CLIENT_LEFT = 499
_READONLY = 164
_PLANS = 3  # that may go unconfirmed, before the view is used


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
        self.record = record
        self.long_bodies: set[Request] = set()  # the requests that hold one

    async def handle(self, client: Connection, message: HttpMessage) -> None:
        await _Exchange(self, Request(client, message)).run()


class _LostError(Exception):
    """The connection to ClickHouse ended before the response did."""


class _Exchange:
    def __init__(self, relay: Relay, request: Request) -> None:
        self._relay, self._request = relay, request
        self._delivery = ResponseWriter(request)
        self._statement = RequestStatement(b"")
        self._concerns = False
        self._planning_seconds = 0.0
        self._next: Route | None = None  # what to send after an error that was withheld
        self._add_readonly = False

    async def run(self) -> None:
        request, delivery = self._request, self._delivery
        started, clock = time.time(), time.perf_counter()
        is_query = not (
            request.method == "OPTIONS"
            or (request.path in _PAGES and request.read_only)
            or (request.target == b"/" and request.all_held)
        )
        try:
            if not request.all_arrived and "Expect" in request.headers:
                request.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await (self._query() if is_query else self._balance())
        except ProxyError as error:
            delivery.refuse(error)
        except asyncio.CancelledError:
            if request.client.interruption:
                request.client.reusable = False
                delivery.refuse(request.client.interruption)
            raise
        except Exception:
            log.exception("Cannot serve the query %s.", decoded(request.query_id))
            delivery.refuse(errors.internal())
        finally:
            self._relay.long_bodies.discard(request)
            delivery.withhold = None  # it refers back here
            if is_query:
                self._relay.record(self._record(started, time.perf_counter() - clock))

    async def _query(self) -> None:
        relay, request = self._relay, self._request
        self._statement = statement = await read(request, relay.long_bodies)
        self._concerns = relay.router.concerns(side_queries.searchable(request, statement))
        if statement.is_kill:  # it must get through when every place is taken
            await self._balance(await self._kill_target())
            return
        ticket = await relay.admission.enter(request.user)
        try:
            await self._balance()
        finally:
            relay.admission.leave(ticket)

    async def _kill_target(self) -> Replica | None:
        balancer = self._relay.balancer
        if len(balancer.replicas) == 1:
            return None
        return await cancel.find_target(self._statement.text, balancer.replicas, balancer.upstream)

    async def _balance(self, preferred: Replica | None = None) -> None:
        """A replica that cannot be reached is skipped. Only a read is ever sent twice."""
        request, resent, why = self._request, False, ""
        failed: list[Replica] = []
        while replica := preferred or self._relay.balancer.choose(request, failed):
            preferred = None
            replica.running += 1
            try:
                await self._serve_on(replica)
                return
            except UnreachableError as error:
                why = str(error)
                failed.append(replica)
            except _LostError:
                if resent or not self._may_resend():
                    raise errors.replica_lost(replica.url) from None
                resent, why = True, f"ClickHouse at {replica.url} closed the connection"
                if len(self._relay.balancer.replicas) > len(failed) + 1:
                    failed.append(replica)
            finally:
                replica.running -= 1
        raise errors.no_replica(why)

    def _may_resend(self) -> bool:
        request = self._request
        return (
            not self._delivery.status
            and self._statement.complete
            and request.all_held
            and not request.session  # the next server would lack the session's state
            and (request.read_only or self._statement.only_reads)
        )

    async def _serve_on(self, replica: Replica) -> None:
        for _ in range(_PLANS):
            route = await self._plan(replica) if self._concerns else PASSTHROUGH
            if await self._follow(replica, route):
                return
        changing = NotApplicable("stale", "row policies or the definition keep changing")
        await self._follow(replica, self._unplanned(changing))

    def _unplanned(self, declined: NotApplicable) -> Route:
        text = side_queries.searchable(self._request, self._statement)
        return self._relay.router.unplanned(decoded(text), declined)

    async def _follow(self, replica: Replica, first: Route) -> bool:
        """Send a route and its fallbacks. False, with nothing delivered, if it is not confirmed."""
        delivery, confirm = self._delivery, first.confirm
        if confirm and (first.refusal or not self._request.all_held):
            if not await confirm():
                return False
            confirm = None
        self._next, self._add_readonly = first, True
        while route := self._next:
            self._next, delivery.route, delivery.withheld = None, route, False
            if route.refusal:
                raise errors.of_query(route.refusal)
            try:
                if not await self._send(replica, self._outgoing(route), confirm):
                    return False
            finally:
                if route.finished:
                    await route.finished()
            confirm = None
        delivery.finish()
        return True

    async def _plan(self, replica: Replica) -> Route:
        request, statement = self._request, self._statement
        unplannable = statement.unplannable
        if request.path not in _QUERY_PATHS or request.method not in ("GET", "POST"):
            unplannable = "it is not a GET or a POST to /"
        if unplannable:
            return self._unplanned(NotApplicable("request", f"not planned, because {unplannable}"))
        call = side_queries.make_call(request, statement, replica, self._relay.balancer.upstream)
        try:
            route = await self._relay.router.route(call)
        except UnreachableError:
            raise
        except Exception:
            log.exception("Cannot plan the query %s.", decoded(request.query_id))
            return self._unplanned(NotApplicable("error", "planning failed; see the proxy's log"))
        self._planning_seconds = route.planning_seconds  # a fallback route does not repeat it
        return route

    def _outgoing(self, route: Route) -> Outgoing:
        request = self._request
        if route.statement is None and not route.external_tables:
            self._add_readonly = False
            message = outgoing.as_it_came(request)
        else:
            self._add_readonly = (
                self._add_readonly
                and request.read_only
                and bool(route.external_tables)
                and request.first.get(b"readonly", b"0") == b"0"
            )
            message = outgoing.rewritten(request, self._statement, route, self._add_readonly)
        may_retry = (route.retry or self._add_readonly) and request.all_held
        self._delivery.withhold = self._try_next if may_retry else None
        return message

    def _try_next(self, code: int) -> bool:
        route = self._delivery.route
        if code == _READONLY and self._add_readonly:
            self._next, self._add_readonly = route, False  # the account is read-only as it is
        elif route.retry:
            self._next, self._add_readonly = route.retry(code), True
        return self._next is not None

    async def _send(
        self, replica: Replica, message: Outgoing, confirm: Callable[[], Awaitable[bool]] | None
    ) -> bool:
        client = self._request.client
        link = await replica.connect()
        link.send(message, self._delivery)
        try:
            if confirm:  # while ClickHouse is already at work
                link.hold()
                if not await confirm():
                    return False
            client.producer = link.transport
            if confirm:
                link.resume()
            await (link.wait() if message.stream is None else _upload_and_wait(link, message))
        finally:
            client.producer = None
            if link.ended:
                replica.release(link)
            else:
                upstream = self._relay.balancer.upstream
                await cancel.stop(link, replica, self._request, self._request.query_id, upstream)
        if not link.complete and not self._delivery.withheld:
            raise _LostError
        return True

    def _record(self, started: float, seconds: float) -> QueryRecord:
        request, route = self._request, self._delivery.route
        named = route.kind != "passthrough"
        return QueryRecord(
            started,
            seconds,
            decoded(request.query_id),
            request.user,
            self._delivery.status or _CLIENT_LEFT,
            route.kind,
            self._statement.text[:_RECORDED_TEXT].decode(errors="replace") if named else "",
            route.read,
            route.pruned,
            route.reason,
            route.detail,
            route.cache,
            self._planning_seconds,
        )


async def _upload_and_wait(link: UpstreamConnection, message: Outgoing) -> None:
    """ClickHouse may answer, with progress or an error, long before the body has ended."""
    upload = asyncio.create_task(link.upload(message))
    upload.add_done_callback(lambda _: None if link.sent else link.wake())
    try:
        await link.wait()
    finally:
        upload.cancel()
    if upload.done() and not upload.cancelled():
        upload.result()
