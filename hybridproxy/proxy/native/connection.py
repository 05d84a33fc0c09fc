"""A native client's connection: its login, its packets in turn, and its time limits."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math

from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.core import Core, new_query_id
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.native.caller import Caller
from hybridproxy.proxy.native.exchange import Exchange
from hybridproxy.proxy.native.flow import Inbox
from hybridproxy.proxy.native.handshake import read_addendum, read_hello
from hybridproxy.proxy.native.link import Link, LoginError
from hybridproxy.proxy.native.links import Links
from hybridproxy.proxy.native.protocol import PING, PONG, FromClient, FromServer
from hybridproxy.proxy.native.query import read_query
from hybridproxy.proxy.native.replies import exception_packet, skip_tables_status
from hybridproxy.proxy.native.uploads import WITH_BLOCK, ExternalTables, skip_rows_packet
from hybridproxy.proxy.native.wire import MAX_ITEMS, ClosedError, Reader, WireError, within

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1  # a link that was used within this time needs no Ping to be believed
_LINGER_SECONDS = 1
_STARTS_OF_HTTP = b"GPO"
_WRONG_PORT = (
    b"HTTP/1.0 400 Bad Request\r\n\r\n"
    b"This is hybridproxy's port for the native protocol (native_listen).\r\n"
    b"HTTP is served on the port of `listen`.\r\n"
)


class NativeFrontEnd:
    def __init__(self, core: Core) -> None:
        self._core, self._links = core, Links(core.balancer)

    def connect(self, connections: set[Client], limits: Limits) -> NativeConnection:
        return NativeConnection(self._core, self._links, connections, limits)


class NativeConnection(Client):
    """Its task reads the client's packets. Each query's answer is relayed by another."""

    def __init__(self, core: Core, links: Links, connections: set[Client], limits: Limits) -> None:
        super().__init__(connections, limits)
        self._core, self._links = core, links
        self._reader = Reader(self._receive)
        self._writable = asyncio.Event()
        self._writable.set()
        self._caller: Caller | None = None
        self._exchange: Exchange | None = None  # while it runs, or may be sent more rows
        self._answering: asyncio.Task[None] | None = None
        self._uploading_to: Link | None = None
        self._in_packet = True
        self._waiting_since = math.inf  # for the client to send; infinite when not
        self._login_deadline = self._loop.time() + limits.slow_client_timeout
        self._link_used_at = self._loop.time()

    async def _serve(self) -> None:
        try:
            if (await self._reader.peek(1)) in _STARTS_OF_HTTP:
                self.write(_WRONG_PORT)
            else:
                await self._serve_packets(await self._log_in())
        except asyncio.CancelledError:
            if self.interruption:
                self._refuse(self.interruption)
            raise
        except Exception as error:
            self._refuse(_error_for(error))
        finally:
            if self._answering:
                self._answering.cancel()
            if self._caller:
                self._caller.link.close()
        await self._linger()

    def _refuse(self, error: ProxyError | LoginError) -> None:
        if isinstance(error, LoginError):
            self.write(error.packet)
        elif not self._exchange or self._exchange.is_between_packets:
            self.write(exception_packet(error))

    async def _linger(self) -> None:
        """Closing on a client that is still sending would wipe out the error before it is read."""
        if self._socket.can_write_eof() and not self._socket.is_closing():
            self._socket.write_eof()
            with contextlib.suppress(TimeoutError, WireError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while True:
                        await self._inbox.get()

    async def _log_in(self) -> Caller:
        hello = await read_hello(self._reader)
        self._caller = caller = await Caller.log_in(self._core, self._links, self, hello)
        self.write(caller.link.server_hello)
        caller.add(await read_addendum(self._reader, caller.link.revision))
        self._login_deadline = math.inf
        return caller

    async def _serve_packets(self, caller: Caller) -> None:
        reader = self._reader
        while True:
            self._in_packet = False
            [kind] = await reader.peek(1)
            self._in_packet = True
            exchange = self._exchange
            if kind == FromClient.CANCEL:
                await reader.byte()
                if exchange:
                    exchange.cancel()
            elif kind in WITH_BLOCK:
                await self._pass_block(caller)
            elif (
                kind == FromClient.PING and exchange and exchange.is_running and exchange.takes_rows
            ):
                await reader.byte()
                caller.link.write(PING)
            elif kind in (FromClient.PING, FromClient.QUERY, FromClient.TABLES_STATUS_REQUEST):
                await reader.byte()
                await self._serve_request(caller, kind)
            else:
                raise WireError(f"packet {kind} is unknown, or out of place")
            if reader.buffered:
                await asyncio.sleep(0)  # let the other clients go on

    async def _serve_request(self, caller: Caller, kind: int) -> None:
        """One that is sent ahead of time waits here for the answer before it to end."""
        if (exchange := self._exchange) and self._answering:
            exchange.client_goes_on()
            while exchange.is_running:
                if exchange.takes_rows:
                    raise WireError(f"packet {kind} stands among the rows of an INSERT")
                await exchange.until_changed()
            await self._answering
            if exchange.is_broken:
                raise WireError("a packet was sent before the last answer had ended")
        await self.until_writable()  # it may ask on without reading the answers
        if self._socket.is_closing():
            raise ClosedError("no answer could reach the client")
        if kind == FromClient.QUERY:
            await self._start_query(caller)
        elif kind == FromClient.PING:
            await self._pong(caller)
        else:
            await self._tell_tables_status(caller)

    async def _start_query(self, caller: Caller) -> None:
        revision = caller.link.revision
        query = await read_query(self._reader, revision, self.limits)
        query = query._replace(query_id=query.query_id or new_query_id())
        tables = ExternalTables(self.limits.max_external_size)
        try:
            await tables.read(self._reader, revision, query.is_compressed)
        except BaseException:
            tables.close()
            raise
        self._exchange = Exchange(self._core, caller, self, query, tables)
        self._answering = self._loop.create_task(self._answer(self._exchange))

    async def _answer(self, exchange: Exchange) -> None:
        await exchange.run()
        self._link_used_at = self._loop.time()
        if self._waiting_since < math.inf:
            self._waiting_since = self._link_used_at
        if exchange.is_broken or self.last_request:
            self.close()
        elif not exchange.takes_rows:
            self._exchange = None

    async def _pass_block(self, caller: Caller) -> None:
        """Pass it on as it is read. One that is sent ahead of time waits for ClickHouse to ask."""
        exchange = self._exchange
        while exchange and exchange.is_running and not exchange.takes_rows:
            await exchange.until_changed()
        if not exchange or not exchange.takes_rows:
            raise WireError("a block was sent that no INSERT has asked for")
        self._uploading_to = link = caller.link
        is_compressed = exchange.query.is_compressed
        # Behind a frame it may be between blocks, where ClickHouse's receive_timeout applies.
        self._in_packet = not is_compressed
        self._reader.copy_to(link.write)
        is_last = await skip_rows_packet(self._reader, link.revision, is_compressed)
        self._reader.copy_to(None)
        self._uploading_to = None
        if is_last:
            exchange.takes_rows = False

    async def _pong(self, caller: Caller) -> None:
        """Drivers send Ping before each query, and connect anew if no Pong comes."""
        is_quiet = self._loop.time() - self._link_used_at > _QUIET_SECONDS
        if is_quiet and not caller.link.closed:
            async with caller.turn:
                try:
                    await caller.link.ready()
                    await caller.link.ping()
                except WireError:
                    caller.link.close()
            self._link_used_at = self._loop.time()
        if caller.link.closed:
            await caller.enter(caller.choose(()))
        self.write(PONG)

    async def _tell_tables_status(self, caller: Caller) -> None:
        """Another server asks how far the replica lags."""
        request = bytearray([FromClient.TABLES_STATUS_REQUEST])
        self._reader.copy_to(request.extend)
        for _ in range(2 * await self._reader.length(MAX_ITEMS, "a list of tables")):
            await self._reader.string()
            within(len(request), self.limits.max_header_size, "a list of tables")
        self._reader.copy_to(None)
        await caller.enter(caller.choose(()))
        async with caller.turn:
            link = caller.link
            link.write(bytes(request))
            response = bytearray()
            link.reader.copy_to(response.extend)
            if await link.reader.byte() != FromServer.TABLES_STATUS_RESPONSE:
                raise errors.replica_lost(link.replica.url)
            await skip_tables_status(link.reader, link.revision)
            link.reader.copy_to(None)
        self.write(bytes(response))

    async def _receive(self) -> bytes:
        if self._uploading_to:
            await self._uploading_to.writable.wait()
        self._waiting_since = self._loop.time()
        try:
            return await self._inbox.get()
        finally:
            self._waiting_since = math.inf

    def _check_waiting(self, now: float, must_leave: bool) -> None:
        caller, exchange, limits = self._caller, self._exchange, self.limits
        waited = now - self._waiting_since
        if waited < 0:
            return
        if self._in_packet:
            if waited > limits.slow_client_timeout or now > self._login_deadline:
                self.interrupt(errors.too_slow(limits.slow_client_timeout))
            elif must_leave and not caller:
                self.close()
        elif caller and not (exchange and exchange.is_running):
            # An idle session lasts for as long as ClickHouse keeps it.
            has_expired = caller.link.closed and waited > limits.idle_timeout
            if must_leave or has_expired or caller.has_lost_state:
                self.close()

    async def until_writable(self) -> None:
        await self._writable.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._inbox = Inbox(self._socket)

    def data_received(self, data: bytes) -> None:
        self._inbox.put(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writable.clear()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writable.set()


def _error_for(error: Exception) -> ProxyError | LoginError:
    if isinstance(error, ProxyError | LoginError):
        return error
    if isinstance(error, WireError):
        return errors.bad_packet(error)
    if isinstance(error, UnreachableError):
        return errors.no_replica(error)
    log.error("Cannot serve a native connection.", exc_info=error)
    return errors.internal()
