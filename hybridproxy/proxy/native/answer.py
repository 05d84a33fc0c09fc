"""Relays ClickHouse's answer to one attempt."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.protocol import END_OF_STREAM, FromServer
from hybridproxy.proxy.native.query import Query
from hybridproxy.proxy.native.replies import WITH_ROWS, open_block, read_exception, skip_report
from hybridproxy.proxy.native.tail import Tail
from hybridproxy.proxy.native.wire import MAX_VALUE, ClosedError
from hybridproxy.router.retry import Failure
from hybridproxy.router.session import Sending

# Up to these, rows are read to the exact end of the answer. Past them, piping is cheaper.
_MAX_READ_BYTES, _MAX_READ_VALUES = 2**18, 2**14
_MAX_HELD = 2**24  # while the rows of a result are counted
_GATHER_SECONDS = 0.005
_TYPES_IN_BINARY = b"output_format_native_encode_types_in_binary_format"


class Recipient(Protocol):
    def write(self, data: bytes) -> None: ...

    async def until_writable(self) -> None: ...


class _LongError(Exception):
    """The answer is too long to be read any further."""


class Answer:
    def __init__(
        self,
        link: Link,
        client: Recipient,
        query: Query,
        sending: Sending,
        on_header: Callable[[], None] | None,
    ) -> None:
        """`on_header` is for a statement that may ask for rows, whose header cannot be held."""
        self.responded = False  # the client has a block, so no other attempt can follow
        self.is_piped = False  # so the client may be in the middle of a packet
        self.has_ended = False  # as far as is known
        self.error_code = 0
        self.held_end = b""
        self.is_cancelled = False
        self._link, self._client, self._query, self._sending = link, client, query, sending
        self._on_header = on_header
        self._packet: list[bytes] = []  # what has been read of the current one
        self._held: list[bytes] = []  # until it is known that this attempt is the last
        self._gathered: list[bytes] = []
        self._timer: asyncio.TimerHandle | None = None
        self._size = self._rows = self._values = 0
        self._in_block = False
        self._tail = Tail(link.revision, query.is_compressed)
        self._client_goes_on = False
        self._client_is_up_to_date = False  # nothing has been piped since it went on

    async def relay(self) -> None:
        """Until it has ended, or is withheld for another attempt. Raises WireError."""
        reader = self._link.reader
        self._link.throttle = self._client.until_writable
        reader.copy_to(self._keep)
        try:
            try:
                await self._read_packets()
            except (OpaqueError, _LongError):
                reader.sink = self._packet.append
                reader.copy_to(None)
                if self._on_header and not self._rows:  # it may be in what is piped
                    self._on_header()
                if self._accept():
                    await self._pipe(self._note_outcome)
        finally:
            reader.sink = self._link.throttle = None
            reader.drop_what_is_read()  # the connection may now lie idle for long
            self._tail.keep_last_byte()
            self._flush()

    async def _read_packets(self) -> None:
        reader, revision = self._link.reader, self._link.revision
        if any(each.name == _TYPES_IN_BINARY for each in self._query.settings):
            raise OpaqueError("types without names")
        while (kind := await reader.byte()) != FromServer.END_OF_STREAM:
            if kind == FromServer.EXCEPTION:
                self._fail((await read_exception(reader)).code)
                return
            if kind in WITH_ROWS:
                await self._read_block(kind)
                continue
            await skip_report(reader, kind, revision)
            if kind == FromServer.PROFILE_INFO and not self.responded:  # it counts the rows
                self._held.append(self._take_packet())
            else:
                self._send(self._take_packet())
        self.has_ended = True
        self._take_packet()
        if not self._accept():
            return
        if self._sending.holds_end:
            self.held_end = END_OF_STREAM
        else:
            self._send(END_OF_STREAM)

    async def _read_block(self, kind: int) -> None:
        sending = self._sending
        block = await open_block(self._link.reader, self._link.revision, self._query.is_compressed)
        if kind == FromServer.DATA:
            self._rows += block.rows
        self._values += block.rows * block.columns
        is_counted = self._rows < sending.attempt.min_rows
        if self._values > _MAX_READ_VALUES and not is_counted:
            raise _LongError
        self._in_block = bool(block.rows)
        await block.skip_columns()
        self._held.append(self._take_packet())
        self._in_block = False
        may_be_retried = sending.has_next and not self._rows and not self._on_header
        if not is_counted and not may_be_retried:
            self._release()
        if self._on_header and block.columns and not block.rows:
            self._flush()
            self._on_header()

    def _keep(self, piece: bytes) -> None:
        self._packet.append(piece)
        if self._in_block:
            self._size += len(piece)
            is_counted = self._rows < self._sending.attempt.min_rows
            if self._size > (_MAX_HELD if is_counted else _MAX_READ_BYTES):
                raise _LongError

    def _take_packet(self) -> bytes:
        self._link.reader.flush()
        packet = b"".join(self._packet)
        self._packet.clear()
        return packet

    def _fail(self, code: int) -> None:
        self.has_ended = True
        if not self.responded and self._sending.withhold(code):
            return
        self.error_code = code
        if self._rows < self._sending.attempt.min_rows:
            del self._held[1:]  # rows that are not known to be the right ones
        self._release()
        self._send(self._take_packet())

    def _accept(self) -> bool:
        """Let the client have what was held, unless the attempt needed more rows than it gave."""
        if self._rows >= self._sending.attempt.min_rows:
            self._release()
            return True
        if not self._sending.withhold(Failure.TOO_FEW_ROWS):
            raise ValueError("rows may be missing, and it is too late to ask again")
        return False

    def _release(self) -> None:
        self.responded = True
        for packet in self._held:
            self._send(packet)
        self._held.clear()

    def _send(self, packet: bytes) -> None:
        """ClickHouse sends even the shortest answer in seven pieces. The client gets it as one."""
        self._gathered.append(packet)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._client.write(b"".join(self._gathered))
            self._gathered.clear()

    def client_goes_on(self) -> None:
        """It has sent its next packet: once it had read the end, or else ahead of time."""
        self._client_goes_on = self._client_is_up_to_date = True
        self._link.inbox.wake()

    async def pipe_rest(self) -> None:
        """What was taken for the end may have been rows that look like it."""
        link = self._link

        async def is_over() -> bool:
            return self._client_goes_on and self._tail.may_be_an_end

        await asyncio.sleep(0)  # so that a packet is seen that came together with Cancel
        if not self._client_goes_on:
            await self._pipe(is_over)
        elif self.is_cancelled:  # it may have gone on ahead of time, which shows nothing
            link.abandon(self._query)
            link.throttle = self._client.until_writable
            await link.pass_abandoned_to(self._client.write)
            link.throttle = None

    async def _note_outcome(self) -> bool:
        tail = self._tail
        if (code := await tail.outcome()) is not None:
            self.error_code = code
            return True
        was_cut_short = self.is_cancelled and tail.may_be_end_of_stream
        return was_cut_short or (self._client_is_up_to_date and tail.may_be_an_end)

    async def _pipe(self, is_over: Callable[[], Awaitable[bool]]) -> None:
        link, client = self._link, self._client
        self.is_piped = link.end_is_guessed = True
        self._flush()
        if start := self._take_packet():
            client.write(start)
            self._tail.add(start)
            self._client_is_up_to_date = False
        while link.has_bytes or not await is_over():
            if link.has_bytes:
                self.has_ended = self._client_is_up_to_date = False
                piece = await link.reader.some(MAX_VALUE)
                client.write(piece)
                self._tail.add(piece)
                await client.until_writable()
            elif link.closed:
                raise ClosedError("the server closed the connection")
            else:
                await link.inbox.wait()
        self.has_ended = True
