"""Runs the router's side queries as a native caller. The port heeds no FORMAT."""

from __future__ import annotations

import secrets
import struct
from collections.abc import Awaitable, Callable, Iterator

from hybridproxy.clickhouse.errors import ClickHouseError, Code, UnreachableError
from hybridproxy.planner.probes import Rows
from hybridproxy.proxy.native.blocks import EMPTY_BLOCK, BlockReader, block_head, data_packet
from hybridproxy.proxy.native.caller import Caller
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.link import Link, LoginError
from hybridproxy.proxy.native.protocol import STAGE_COMPLETE, FromServer, Since
from hybridproxy.proxy.native.query import Query
from hybridproxy.proxy.native.replies import WITH_ROWS, open_block, read_exception, skip_report
from hybridproxy.proxy.native.wire import WireError, string
from hybridproxy.proxy.upstream.replica import Replica
from hybridproxy.router.route import ExternalTable
from hybridproxy.router.side_queries import shapes_the_result
from hybridproxy.sql.text import encoded

_MAX_ANSWER = 2**16
_SIZE = struct.Struct("<I")  # stands before each block of a remembered result
_SESSIONS_ARE_COUNTED = "SELECT getSetting('max_sessions_for_user') > 0"

ReadBlock = Callable[[Link, BlockReader], Awaitable[None]]


def table_packets(table: ExternalTable, is_compressed: bool) -> Iterator[bytes]:
    """The packets that hand what `blocks` gave back to ClickHouse."""
    at = 0
    while at < len(table.native):
        [size] = _SIZE.unpack_from(table.native, at)
        at += _SIZE.size + size
        yield data_packet(encoded(table.name), table.native[at - size : at], is_compressed)


class NativeSideQueries:
    """They run on further links, side by side, unless they must see the session's state."""

    def __init__(self, caller: Caller, replica: Replica, query: Query) -> None:
        self.block_format = f"revision {caller.greeting.hello.revision}"
        self.may_use_own_link = True  # until the caller's statement is sent
        self._caller, self._replica = caller, replica
        self._in_session = caller.has_state
        settings = [
            each
            for each in query.settings
            if not shapes_the_result(each.name) and each.name != b"send_logs_level"
        ]
        self._like = query._replace(settings=settings, stage=STAGE_COMPLETE, is_compressed=False)

    async def rows(self, query: str, limit: int) -> Rows:
        rows: Rows = []
        await self._run(query, limit, _values_into(rows))
        return rows

    async def is_granted(self, grants: str) -> bool:
        return await self.rows(f"CHECK GRANT {grants}", _MAX_ANSWER) == [[1]]

    async def blocks(self, query: str, settings: str, limit: int) -> bytes:
        """A last column, with a name that no value can hold, shows where each block ends."""
        name = f"_hp_{secrets.token_hex(16)}"
        marker = string(name.encode()) + string(b"UInt8")
        kept: list[bytes] = []

        async def keep(link: Link, block: BlockReader) -> None:
            reader, counting = link.reader, link.reader.sink
            pieces: list[bytes] = []

            def collect(piece: bytes) -> None:
                pieces.append(piece)
                if counting:
                    counting(piece)

            reader.copy_to(collect)
            await reader.skip_past(marker)
            reader.copy_to(counting)
            if link.revision >= Since.CUSTOM_SERIALIZATION and await reader.byte():
                raise OpaqueError("a sparse column")
            await reader.skip(block.rows)
            whole = block_head(block.columns - 1, block.rows) + b"".join(pieces)[: -len(marker)]
            kept.append(_SIZE.pack(len(whole)) + whole)

        await self._run(f"SELECT *, 0 AS {name} FROM ({query}){settings}", limit, keep)
        result = b"".join(kept)
        if len(result) > limit:
            raise OverflowError(f"the result is over {limit} bytes")
        return result

    async def _run(self, statement: str, limit: int, read_block: ReadBlock) -> None:
        try:
            if not self._in_session and (link := await self._further_link()):
                await self._run_on_further_link(link, statement, limit, read_block)
            else:
                await self._run_on_own_link(statement, limit, read_block)
        except OpaqueError as error:
            raise ClickHouseError(Code.NOT_IMPLEMENTED, f"A side query gave {error}.") from None
        except WireError as error:
            message = f"ClickHouse at {self._replica.url} closed the connection"
            raise UnreachableError(message) from error

    async def _further_link(self) -> Link | None:
        """None if the account cannot log in again, or would lose one of its few sessions by it."""
        caller, links = self._caller, self._caller.links
        if link := links.borrow(self._replica, caller.greeting):
            return link
        counted: Rows = []
        try:
            link = await links.open_again(self._replica, caller.greeting)
        except LoginError:
            pass
        else:
            try:
                question = self._query(_SESSIONS_ARE_COUNTED)._replace(settings=())
                await _ask(link, question, _MAX_ANSWER, _values_into(counted))
            finally:
                if counted != [[0]]:
                    link.close()
        if counted == [[0]]:
            return link
        self._in_session = True
        caller.session_changes()
        return None

    async def _run_on_further_link(
        self, link: Link, statement: str, limit: int, read_block: ReadBlock
    ) -> None:
        try:
            error = await _ask(link, self._query(statement), limit, read_block)
        except BaseException:
            link.close()
            raise
        self._caller.links.give_back(link, self._caller.greeting)
        if error:
            raise error

    async def _run_on_own_link(self, statement: str, limit: int, read_block: ReadBlock) -> None:
        if not self.may_use_own_link:
            raise ClickHouseError(Code.SESSION_IS_LOCKED, "The caller's connection is in use.")
        async with self._caller.turn:
            link, query = self._caller.link, self._query(statement)
            await link.ready()
            try:
                error = await _ask(link, query, limit, read_block)
            except BaseException:
                link.abandon(query)
                raise
        if error:
            raise error

    def _query(self, statement: str) -> Query:
        """Its id starts with the caller's."""
        query_id = b"%b-%b" % (self._like.query_id, secrets.token_hex(4).encode())
        return self._like._replace(query_id=query_id, text=encoded(statement))


def _values_into(rows: Rows) -> ReadBlock:
    async def read_block(_: Link, block: BlockReader) -> None:
        rows.extend(await block.values())

    return read_block


async def _ask(
    link: Link, query: Query, limit: int, read_block: ReadBlock
) -> ClickHouseError | None:
    """Send the query and read its answer to the end. Gives the error that it ends with."""
    reader, revision = link.reader, link.revision
    room = limit

    def count(piece: bytes) -> None:
        nonlocal room
        room -= len(piece)
        if room < 0:
            raise OverflowError(f"the result is over {limit} bytes")

    link.write(query.encode(revision) + data_packet(b"", EMPTY_BLOCK, is_compressed=False))
    try:
        while (kind := await reader.byte()) != FromServer.END_OF_STREAM:
            if kind == FromServer.EXCEPTION:
                return await read_exception(reader)
            if kind not in WITH_ROWS:
                await skip_report(reader, kind, revision)
                continue
            block = await open_block(reader, revision, is_compressed=False)
            reader.copy_to(count)
            if kind == FromServer.DATA and block.columns:
                await read_block(link, block)
            else:
                await block.skip_columns()
            reader.copy_to(None)
    finally:
        reader.sink = None
    return None
