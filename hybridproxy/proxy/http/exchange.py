"""The way of an HTTP request: read it, and be its session while the router runs its attempts."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from hybridproxy.config.server import Limits
from hybridproxy.planner.plan import QueryError
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.core import Core, QueryRun
from hybridproxy.proxy.http import cancel, outgoing, translate
from hybridproxy.proxy.http.claims import login_of
from hybridproxy.proxy.http.connection import Connection
from hybridproxy.proxy.http.held import HeldResponse, ProgressHeaders
from hybridproxy.proxy.http.parser import HttpMessage
from hybridproxy.proxy.http.request import Request
from hybridproxy.proxy.http.response import ResponseWriter
from hybridproxy.proxy.http.side_queries import HttpSideQueries
from hybridproxy.proxy.http.statement import RequestStatement, read
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.message import Outgoing
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.retry import Failure, Step
from hybridproxy.router.session import Circumstances, RefusedError, Sending
from hybridproxy.sql.text import decoded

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
_TOO_LONG = QueryError(
    "NOT_IMPLEMENTED",
    "The statement is past limits.max_statement_size, or too many long ones have come at once. "
    "So it is not known whether it names a table that is tiered in place\nNothing was done",
)


class HttpFrontEnd:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._long_bodies: set[Request] = set()  # the requests that hold one

    def connect(self, connections: set[Client], limits: Limits) -> Connection:
        return Connection(self._handle, connections, limits)

    async def _handle(self, client: Connection, message: HttpMessage) -> None:
        await _Exchange(self._core, Request(client, message)).run(self._long_bodies)


class _Exchange:
    """The router's `Session`, for one request."""

    def __init__(self, core: Core, request: Request) -> None:
        self._core, self._request = core, request
        self._writer = ResponseWriter(request)
        self._statement = RequestStatement(b"")
        self._logs_in = False  # ClickHouse will take it under an account
        self._repeatable = self._adds_readonly = False
        self._held: HeldResponse | None = None
        self._progress: ProgressHeaders | None = None

    async def run(self, long_bodies: set[Request]) -> None:
        request, writer = self._request, self._writer
        query = QueryRun(self._core, request.query_id, request.user)
        is_query = not (
            request.method == "OPTIONS"
            or (request.path in _PAGES and request.read_only)
            or (request.target == b"/" and request.all_held)
        )
        self._logs_in = is_query or b"query" in request.first or not request.all_held
        try:
            if not request.all_arrived and "Expect" in request.headers:
                request.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if is_query:
                self._statement = statement = await read(request, long_bodies)
                if statement.is_cut_short and self._core.router.has_tables_in_place:
                    raise RefusedError(_TOO_LONG)
                searchable = translate.searchable(request, statement)
                in_session = request.session is not None
                await query.answer(
                    self, statement.text, searchable, request.credentials, in_session
                )
            else:
                await query.relay(self)
        except asyncio.CancelledError:
            if request.client.interruption:
                request.client.reusable = False
                writer.fail(request.client.interruption)
            raise
        except Exception as error:
            writer.attempt = query.attempt
            writer.fail(query.error_for(error))
        finally:
            long_bodies.discard(request)
            if is_query:
                query.record(writer.status, writer.error)

    @property
    def replicas(self) -> list[Replica]:
        return self._core.balancer.replicas

    @property
    def unplannable(self) -> str:
        request = self._request
        if request.path not in _QUERY_PATHS or request.method not in ("GET", "POST"):
            return "it is not a GET or a POST to /"
        return self._statement.unplannable

    def choose(self, failed: Collection[Replica]) -> Replica:
        return self._core.balancer.choose(failed, self._request.user, self._request.session)

    async def enter(self, replica: Replica) -> None:
        core, client = self._core, self._request.client
        if self._logs_in and not client.is_local:
            login = login_of(self._request)
            await core.hosts.check(client, login, replica, core.balancer.upstream)

    def request(self, replica: Replica) -> QueryRequest:
        request, statement = self._request, self._statement
        side_queries = HttpSideQueries(request, statement, replica, self._core.balancer.upstream)
        return translate.query_request(request, statement, replica.url, side_queries)

    async def send(self, replica: Replica, sending: Sending) -> Failure | None:
        request, writer, attempt = self._request, self._writer, sending.attempt
        writer.attempt = attempt
        writer.holds_end = sending.holds_end
        writer.withhold, writer.withheld = sending.withhold, False
        self._repeatable = self._statement.complete and request.all_held
        may_add = bool(attempt.external_tables) and sending.step is not Step.WITHOUT_READONLY
        self._adds_readonly = may_add and outgoing.needs_readonly(request)
        message = outgoing.of_attempt(request, self._statement, attempt, self._adds_readonly)
        client = request.client
        connection = await replica.connect()
        self._held = HeldResponse(writer) if sending.holds_all else None
        connection.send(message, self._held or writer)
        try:
            if sending.confirm:  # while ClickHouse is already at work
                connection.hold()
                if not await sending.confirm():
                    return Failure.UNCONFIRMED
            client.producer = connection.transport
            if sending.confirm:
                connection.resume()
            await (_upload_and_wait(connection, message) if message.stream else connection.wait())
        finally:
            client.producer = None
            if connection.ended:
                replica.release(connection)
            else:
                upstream = self._core.balancer.upstream
                await cancel.stop(connection, replica, request, request.query_id, upstream)
        if self._held and not connection.complete:
            self._held.release()  # it may end in ClickHouse's own words for a late error
        return None if connection.complete or writer.withheld else Failure.CONNECTION_LOST

    def circumstances(self) -> Circumstances:
        return Circumstances(
            decoded(self._statement.text),
            repeatable=self._repeatable,
            responded=bool(self._writer.status),
            in_session=bool(self._request.session),
            read_only=self._request.read_only,
            added_readonly=self._adds_readonly,
        )

    def has_failed(self) -> bool:
        return not self._held or not self._held.has_succeeded

    def show_progress(self, rows_done: int, rows_total: int) -> None:
        self._progress = self._progress or ProgressHeaders(self._request, self._writer)
        self._progress.show(rows_done, rows_total)

    def finish(self) -> None:
        if self._held:
            self._held.release()
        self._writer.finish()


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
