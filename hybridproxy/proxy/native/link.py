"""A native connection to ClickHouse, logged in as a caller."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from typing import cast

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.proxy.client import BUFFER
from hybridproxy.proxy.native.blocks import EMPTY_BLOCK, block_head, data_packet
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.flow import Inbox
from hybridproxy.proxy.native.handshake import Hello, read_server_hello
from hybridproxy.proxy.native.ports import NativeAddress
from hybridproxy.proxy.native.protocol import (
    CANCEL,
    PING,
    PONG,
    STAGE_COMPLETE,
    FromServer,
)
from hybridproxy.proxy.native.query import Query
from hybridproxy.proxy.native.replies import WITH_ROWS, open_block, read_exception, skip_report
from hybridproxy.proxy.native.wire import Reader, WireError, string
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.proxy.upstream.tcp import connect, keep_alive

_LOGIN_SECONDS = 15
_AFTER_ERROR_SECONDS = 5


class LoginError(ClickHouseError):
    """ClickHouse has refused the Hello."""

    def __init__(self, error: ClickHouseError, packet: bytes) -> None:
        super().__init__(error.code, str(error))
        self.packet = packet


class Link(asyncio.Protocol):
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.revision = 0
        self.server_hello = b""
        self.reader = Reader(self._receive)
        self.writable = asyncio.Event()
        self.writable.set()
        # Awaited before more is read, by whoever passes the answer on to a slow client.
        self.throttle: Callable[[], Awaitable[None]] | None = None
        self.end_is_guessed = False  # of the last answer
        self._marker = b""  # how the answer starts that follows what was abandoned

    @classmethod
    async def open(cls, replica: Replica, address: NativeAddress, hello: Hello) -> Link:
        """The addendum is the caller's to send. Raises UnreachableError or LoginError."""
        link = await connect(lambda: cls(replica), address.url, *address.endpoint, address.tls)
        try:
            async with asyncio.timeout(_LOGIN_SECONDS):
                await link._log_in(hello, address)
        except (WireError, TimeoutError) as error:
            link.close()
            why = str(error) or "timed out"
            raise UnreachableError(f"ClickHouse at {address.url} sent no Hello: {why}") from error
        except BaseException:
            link.close()
            raise
        return link

    async def _log_in(self, hello: Hello, address: NativeAddress) -> None:
        self.write(hello.encode())
        pieces: list[bytes] = []
        self.reader.copy_to(pieces.append)
        kind = await self.reader.byte()
        if kind == FromServer.EXCEPTION:
            error = await read_exception(self.reader)
            self.reader.flush()
            raise LoginError(error, b"".join(pieces))
        if kind != FromServer.HELLO:
            raise WireError("it does not speak the native protocol there")
        self.reader.copy_to(None)
        answer = await read_server_hello(self.reader, hello.revision)
        if address.display_name not in (None, answer.display_name):
            raise UnreachableError(f"{address.url} is another server than {self.replica.url}")
        self.revision, self.server_hello = answer.revision, answer.packet

    @property
    def closed(self) -> bool:
        return self.inbox.closed

    @property
    def has_bytes(self) -> bool:
        return bool(self.reader.buffered or self.inbox)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        """ClickHouse cancels a query whose connection ends."""
        self._transport.abort()
        self.inbox.close()

    def abandon(self, query: Query) -> None:
        """Cancel the running query, wherever its answer has been read to. `ready` must follow.

        The rest of the answer may be of any types. So a small query is sent behind it, whose
        column has a name that nothing else can hold.
        """
        name = f"_hp_{secrets.token_hex(16)}".encode()
        self._marker = bytes([FromServer.DATA]) + string(b"") + block_head(1, 0) + string(name)
        last = query._replace(
            query_id=b"",
            settings=(),
            stage=STAGE_COMPLETE,
            is_compressed=False,
            text=b"SELECT 0 AS %b LIMIT 0" % name,
            parameters=(),
        )
        # With partial_result_on_first_cancel, it takes a second one.
        self.write(CANCEL * 2 + last.encode(self.revision) + data_packet(b"", EMPTY_BLOCK, False))

    async def ready(self) -> None:
        """Until it is certain that nothing of an earlier answer is left. Raises WireError."""
        try:
            if self._marker:
                await self._skip_abandoned()
            elif self.end_is_guessed:
                await self.ping()
            if self.has_bytes or self.closed:
                raise WireError("the server has closed the connection, or spoken out of turn")
        except BaseException:
            self.close()
            raise

    async def ping(self) -> None:
        """A server that is still answering closes the connection, or sends more than Pong."""
        self.write(PING)
        if await self.reader.take(1) != PONG or self.has_bytes:
            raise WireError("the server did not answer Ping with Pong")
        self.end_is_guessed = False

    async def _skip_abandoned(self) -> None:
        reader, revision = self.reader, self.revision
        await self.pass_abandoned_to(lambda _: None)
        with contextlib.suppress(OpaqueError):  # then the rest is out of turn
            while (kind := await reader.byte()) != FromServer.END_OF_STREAM:
                if kind in WITH_ROWS:
                    await (await open_block(reader, revision, False)).skip_columns()
                else:
                    await skip_report(reader, kind, revision)
        self._marker, self.end_is_guessed = b"", False

    async def pass_abandoned_to(self, sink: Callable[[bytes], None]) -> None:
        """Read the rest of what was abandoned, to its last byte. Raises WireError."""
        loop = asyncio.get_running_loop()

        def pass_on(piece: bytes) -> None:
            sink(piece)
            # The server may refuse the small query too, as when too many are running.
            if b"DB::Exception" in piece and not patience.expired():
                patience.reschedule(loop.time() + _AFTER_ERROR_SECONDS)

        try:
            async with asyncio.timeout(None) as patience:
                self.reader.copy_to(pass_on)
                await self.reader.skip_to(self._marker)
                self.reader.flush()
        except TimeoutError:
            raise WireError("the end of a cancelled answer cannot be found") from None
        finally:
            self.reader.sink = None

    async def _receive(self) -> bytes:
        if self.throttle:
            await self.throttle()
        return await self.inbox.get()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BUFFER)
        self.inbox = Inbox(self._transport)
        keep_alive(transport)

    def data_received(self, data: bytes) -> None:
        self.inbox.put(data)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.inbox.close()
        self.writable.set()
