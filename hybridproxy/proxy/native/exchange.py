"""The way of a native query: be its session while the router runs its attempts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection

from hybridproxy.clickhouse.errors import error_name
from hybridproxy.proxy import errors
from hybridproxy.proxy.core import HEAD_SIZE, Core, QueryRun, kind_of
from hybridproxy.proxy.heads import rest_is_rows
from hybridproxy.proxy.native.answer import Answer, Recipient
from hybridproxy.proxy.native.caller import Caller, may_change_session
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.protocol import CANCEL, END_OF_STREAM, STAGE_COMPLETE
from hybridproxy.proxy.native.query import Query
from hybridproxy.proxy.native.replies import exception_packet, progress_packet
from hybridproxy.proxy.native.side_queries import NativeSideQueries, table_packets
from hybridproxy.proxy.native.uploads import ExternalTables
from hybridproxy.proxy.native.wire import WireError
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.retry import Failure
from hybridproxy.router.session import Circumstances, Sending
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.statements import awaits_data, only_reads
from hybridproxy.sql.text import decoded, encoded

_OK = 200
_HALF_DONE = "another server asks for an intermediate result"


class Exchange:
    """The router's `Session`, for one query."""

    unplannable = ""

    def __init__(
        self, core: Core, caller: Caller, client: Recipient, query: Query, tables: ExternalTables
    ) -> None:
        self.query = query
        self.is_running = True  # it counts as a query, and the client awaits more of the answer
        self.is_broken = False  # the connection must end with it
        self.takes_rows = False  # ClickHouse has sent a header, and may be waiting for blocks
        self._changed = asyncio.Event()
        self._core, self._caller, self._client, self._tables = core, caller, client, tables
        self._text, self._rest = query.text, b""
        self._kind = kind_of(query.text)
        self._is_insert = self._kind == "insert"
        if rest_is_rows(query.text):  # which are no matter for the router
            self._text, self._rest = query.text[:HEAD_SIZE], query.text[HEAD_SIZE:]
        self._statement = decoded(self._text)
        self._parameters = {
            decoded(name): unquote(decoded(value or b"''")) for name, _, value in query.parameters
        }
        self._side_queries: NativeSideQueries | None = None
        self._answer: Answer | None = None
        self._is_sent = False  # an attempt is with ClickHouse, so a Cancel goes there
        self._is_cancelled = tables.is_cancelled
        self._work: asyncio.Timeout | None = None
        self._status = self._code = 0
        self._rows_shown = 0, 0  # done and in all, of a mover's work

    @property
    def is_between_packets(self) -> bool:
        """Whether the client could read an error now."""
        return not self._answer or not self._answer.is_piped

    async def until_changed(self) -> None:
        """Until it stops running, or starts to take rows."""
        self._changed.clear()
        await self._changed.wait()

    async def run(self) -> None:
        try:
            await self._answer_and_record()
            self.is_running = False
            if self._answer and self._answer.is_piped and not self.is_broken:
                self._changed.set()
                await self._confirm_end(self._answer)
        except WireError:
            self.is_broken = True
        finally:
            self.is_running = False
            self._changed.set()

    async def _confirm_end(self, answer: Answer) -> None:
        """Raises WireError if the answer was cut short. No other may be sent behind it then."""
        await answer.pipe_rest()
        async with self._caller.turn:
            await self._caller.link.ready()

    async def _answer_and_record(self) -> None:
        caller = self._caller
        run = QueryRun(self._core, self.query.query_id, caller.user)
        searchable = b"\n".join([self._text, *map(encoded, self._parameters.values())])
        try:
            async with asyncio.timeout(None) as self._work:  # a Cancel makes it expire
                if self._is_cancelled:
                    raise TimeoutError
                await run.answer(self, self._text, searchable, caller.credentials, caller.has_state)
        except Exception as error:
            self._work = None
            if isinstance(error, TimeoutError) and self._is_cancelled:
                await self._end_cancelled()
            else:
                self._fail(run.error_for(error))
        finally:
            self._work = None
            self._leave_own_link()
            self._tables.close()
            run.record(self._status, error_name("", self._code) if self._code else "")

    async def _end_cancelled(self) -> None:
        async with self._caller.turn:
            with contextlib.suppress(WireError):
                await self._caller.link.ready()  # a side query may have been running there
        self._client.write(END_OF_STREAM)

    def _fail(self, error: errors.ProxyError) -> None:
        self._status, self._code = error.status, error.code
        if self.is_between_packets:
            self._client.write(exception_packet(error))
        # What is left of rows on their way, in either direction, cannot be told from a query.
        if not self.is_between_packets or self.takes_rows or self._caller.has_lost_state:
            self.is_broken = True

    def cancel(self) -> None:
        """The client has sent Cancel."""
        is_awaited = self._is_sent or self.takes_rows  # also after an error, in place of the rows
        self._is_cancelled, self.takes_rows = True, False
        if is_awaited and self._answer:
            self._answer.is_cancelled = True
            self._caller.link.write(CANCEL)
        elif self._work and not self._work.expired() and not self._has_responded:
            self._work.reschedule(0)

    def client_goes_on(self) -> None:
        if self._answer:
            self._answer.client_goes_on()

    @property
    def _has_responded(self) -> bool:
        return bool(self._answer and self._answer.responded)

    @property
    def replicas(self) -> list[Replica]:
        return self._caller.replicas

    def choose(self, failed: Collection[Replica]) -> Replica:
        return self._caller.choose(failed)

    async def enter(self, replica: Replica) -> None:
        if self._is_cancelled:  # an attempt was cut short, and no other is wanted
            raise TimeoutError
        await self._caller.enter(replica)

    def request(self, replica: Replica) -> QueryRequest:
        caller, query = self._caller, self.query
        self._side_queries = NativeSideQueries(caller, replica, query)
        settings = {decoded(name): decoded(value) for name, _, value in query.settings}
        if query.is_secondary:  # ClickHouse takes it that the first server has resolved them
            settings["enable_positional_arguments"] = "0"
        return QueryRequest(
            self._statement,
            self._side_queries,
            complete=not self._rest and not (self._is_insert and awaits_data(self._statement)),
            database="" if caller.has_state else decoded(caller.greeting.hello.database),
            parameters=self._parameters,
            settings=settings,
            in_session=caller.has_state,
            session_version=caller.session_version,
            identity=caller.identity,
            replica=replica.url,
            external_tables=frozenset(self._tables.names),
            keeps_its_shape="" if query.stage == STAGE_COMPLETE else _HALF_DONE,
            repeatable=True,
        )

    async def send(self, replica: Replica, sending: Sending) -> Failure | None:
        self._leave_own_link()
        async with self._caller.turn:
            link = self._caller.link
            try:
                await link.ready()
                return await self._send_and_relay(link, sending)
            except WireError:
                link.close()
                return Failure.CONNECTION_LOST

    def _leave_own_link(self) -> None:
        if self._side_queries:
            self._side_queries.may_use_own_link = False

    async def _send_and_relay(self, link: Link, sending: Sending) -> Failure | None:
        on_header = self._expect_rows if self._may_insert() else None
        self._answer = answer = Answer(link, self._client, self.query, sending, on_header)
        try:
            await self._write_attempt(link, sending)
        except BaseException:
            link.close()  # in the middle of a packet
            raise
        if may_change_session(self._statement, self._kind):
            self._caller.session_changes()
        self._is_sent = True
        try:
            if sending.confirm and not await sending.confirm():
                return Failure.UNCONFIRMED
            await answer.relay()
        finally:
            self._is_sent = False
            if not answer.has_ended and not answer.responded:
                link.abandon(self.query)
            elif not answer.has_ended:
                link.close()
        if answer.responded:
            self._code = answer.error_code
            self._status = errors.status_of(answer.error_code) if answer.error_code else _OK
            if not answer.error_code:  # after an error, ClickHouse still reads the rest
                self.takes_rows = False
        return None

    async def _write_attempt(self, link: Link, sending: Sending) -> None:
        query, attempt = self.query, sending.attempt
        if attempt.statement is not None:
            query = query._replace(text=encoded(attempt.statement) + self._rest)
        start = [query.encode(link.revision)]
        for table in attempt.external_tables:
            start += table_packets(table, query.is_compressed)
        pieces = self._tables.pieces()
        link.write(b"".join([*start, next(pieces)]))
        for piece in pieces:
            await link.writable.wait()
            link.write(piece)

    def _may_insert(self) -> bool:
        """Also after WITH, or beside another statement."""
        if self._is_insert:
            return True
        return b"INSERT" in self._text.upper() and not only_reads(self._statement)

    def _expect_rows(self) -> None:
        self.takes_rows = not self._is_cancelled
        self._changed.set()

    def circumstances(self) -> Circumstances:
        return Circumstances(
            self._statement,
            repeatable=True,
            responded=self._has_responded,
            in_session=self._caller.has_state,
        )

    def has_failed(self) -> bool:
        return not self._answer or bool(self._answer.error_code)

    def show_progress(self, rows_done: int, rows_total: int) -> None:
        done, total = self._rows_shown
        self._rows_shown = max(rows_done, done), max(rows_total, total)
        if self.is_between_packets:
            more = max(rows_done - done, 0), max(rows_total - total, 0)
            self._client.write(progress_packet(*more, self._caller.link.revision))

    def finish(self) -> None:
        if self._answer and self._answer.held_end:
            self._client.write(self._answer.held_end)
