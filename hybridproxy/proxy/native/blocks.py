"""Blocks of rows, plain or in compressed frames."""

from __future__ import annotations

import asyncio
from typing import Any

from hybridproxy.proxy import frames
from hybridproxy.proxy.native.columns import OpaqueError, read_layout
from hybridproxy.proxy.native.framing import MAX_HELD_FRAME, peek_frame_head, skip_frames
from hybridproxy.proxy.native.protocol import FromClient, Since
from hybridproxy.proxy.native.wire import (
    MAX_ITEMS,
    MAX_ROWS,
    MAX_TYPE,
    Reader,
    WireError,
    string,
    varint,
)

_FRAME_SIZE = 2**20
_PLAIN_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"  # no overflow rows, and no bucket
_INFO_FIELD_SIZES = {1: 1, 2: 4}


def block_head(columns: int, rows: int) -> bytes:
    return _PLAIN_INFO + varint(columns) + varint(rows)


EMPTY_BLOCK = block_head(0, 0)  # it ends a series of blocks


def data_packet(table: bytes, block: bytes, is_compressed: bool) -> bytes:
    """As a client sends it."""
    if is_compressed:
        starts = range(0, len(block), _FRAME_SIZE)
        block = b"".join(frames.pack(block[at : at + _FRAME_SIZE]) for at in starts)
    return bytes([FromClient.DATA]) + string(table) + block


class BlockReader:
    """Reads one block: its head, and then either `skip_columns` or `values`."""

    def __init__(self, reader: Reader, revision: int, is_compressed: bool) -> None:
        self.columns = self.rows = 0
        self._outer, self._revision = reader, revision
        self._reader = Reader(self._next_frame) if is_compressed else reader
        self._frames_read = 0

    async def head(self) -> None:
        reader = self._reader
        for _ in range(len(_INFO_FIELD_SIZES) + 1):
            if not (field := await reader.varint()):
                break
            if field not in _INFO_FIELD_SIZES:
                raise WireError(f"a block has the unknown field {field}")
            await reader.skip(_INFO_FIELD_SIZES[field])
        else:
            raise WireError("a block has a field twice")
        self.columns = await reader.length(MAX_ITEMS, "a block's list of columns")
        self.rows = await reader.length(MAX_ROWS, "a block")

    async def skip_columns(self) -> None:
        """Raises OpaqueError, somewhere inside the block, if its end cannot be found."""
        for _ in range(self.columns):
            type_name = await self._column_head()
            if self.rows:
                layout = await read_layout(self._reader, type_name)
                await layout.skip(self._reader, self.rows)
        if self._reader is not self._outer and self._reader.buffered:
            raise WireError("a compressed frame goes on after its block")

    async def values(self) -> list[list[Any]]:
        """The rows."""
        columns = []
        for _ in range(self.columns):
            type_name = await self._column_head()
            if self.rows:
                layout = await read_layout(self._reader, type_name)
                columns.append(await layout.values(self._reader, self.rows))
        return [list(row) for row in zip(*columns, strict=True)]

    async def _column_head(self) -> bytes:
        reader = self._reader
        await reader.string()
        type_name = await reader.string(MAX_TYPE, "the name of a type")
        if self._revision >= Since.CUSTOM_SERIALIZATION and await reader.byte():
            raise OpaqueError("a sparse column")
        return type_name

    async def _next_frame(self) -> bytes:
        head = await peek_frame_head(self._outer)
        if not head.is_within(MAX_HELD_FRAME):
            raise OpaqueError("a very long frame")
        if self._frames_read:
            await asyncio.sleep(0)  # let the other clients go on
        self._frames_read += 1
        try:
            return frames.unpack(await self._outer.take(head.size))
        except ValueError as error:
            raise WireError(f"a compressed frame is damaged: {error}") from None


async def skip_client_block(reader: Reader, revision: int, is_compressed: bool) -> bool:
    """Read to the end of a block that a client sends. Tells whether it is the empty one."""
    block = BlockReader(reader, revision, is_compressed)
    try:
        await block.head()
        await block.skip_columns()
    except OpaqueError:
        if not is_compressed:
            raise
        await skip_frames(reader)
        return False
    return not block.columns
