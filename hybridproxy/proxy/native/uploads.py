"""The blocks that a client sends: external tables behind a query, and the rows of an INSERT."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from hybridproxy.proxy import errors
from hybridproxy.proxy.native.blocks import skip_client_block
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.framing import peek_frame_head, skip_frames
from hybridproxy.proxy.native.protocol import FromClient
from hybridproxy.proxy.native.wire import MAX_ITEMS, Reader, WireError, within
from hybridproxy.sql.text import decoded

WITH_BLOCK = (FromClient.DATA, FromClient.SCALAR)
_IN_MEMORY = 2**20
_PIECE_SIZE = 2**18
_MAX_UNPACKED_ROWS = 2**16  # bytes of an insert's block. A longer one is passed by its frames.


class Uploaded(NamedTuple):
    table: bytes
    is_last: bool


async def skip_block_packet(reader: Reader, revision: int, is_compressed: bool) -> Uploaded:
    """Read a Data or Scalar packet. Raises ProxyError if its end cannot be told."""
    await reader.byte()
    table = await reader.string()
    return Uploaded(table, await _skip_block(reader, revision, is_compressed))


async def skip_rows_packet(reader: Reader, revision: int, is_compressed: bool) -> bool:
    """The same for the rows of an INSERT. Tells whether it was the empty block."""
    await reader.byte()
    await reader.string()
    if is_compressed and (first := await peek_frame_head(reader)).plain_size > _MAX_UNPACKED_ROWS:
        await reader.skip(first.size)
        await skip_frames(reader)
        return False
    return await _skip_block(reader, revision, is_compressed)


async def _skip_block(reader: Reader, revision: int, is_compressed: bool) -> bool:
    try:
        return await skip_client_block(reader, revision, is_compressed)
    except OpaqueError as error:
        advice = "Its end cannot be told. Turn compression on, as with --compression 1"
        raise errors.not_served(f"an uncompressed block with {error}", advice) from None


class ExternalTables:
    """All that follows a query, up to the empty block.

    It is read before the query is routed, since a table's name may hide a tiered one. It is kept,
    past a size in a temporary file, so that each attempt can have it.
    """

    def __init__(self, limit: int) -> None:
        self.names: set[str] = set()
        self.is_cancelled = False  # a Cancel came in place of the empty block
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - see `close`
        self._limit = limit
        self._size = 0

    async def read(self, reader: Reader, revision: int, is_compressed: bool) -> None:
        while True:
            [kind] = await reader.peek(1)
            if kind == FromClient.CANCEL:
                await reader.byte()
                self.is_cancelled = True
                return
            if kind not in WITH_BLOCK:
                raise WireError(f"a query is followed by packet {kind}, and not by a block")
            reader.copy_to(self._keep)
            table, is_last = await skip_block_packet(reader, revision, is_compressed)
            reader.copy_to(None)
            if is_last:
                return
            if kind == FromClient.DATA:
                self.names.add(decoded(table) or "_data")
                within(len(self.names), MAX_ITEMS, "the list of external tables")

    def _keep(self, piece: bytes) -> None:
        what = "the data of the external tables (limits.max_external_size)"
        self._size = within(self._size + len(piece), self._limit, what)
        try:
            self._file.write(piece)
        except OSError as error:
            raise errors.cannot_keep_tables(error) from error

    def pieces(self) -> Iterator[bytes]:
        self._file.seek(0)
        while piece := self._file.read(_PIECE_SIZE):
            yield piece

    def close(self) -> None:
        self._file.close()
