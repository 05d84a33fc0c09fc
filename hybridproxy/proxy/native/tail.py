"""Tells from its last bytes whether an answer that is being piped has ended.

Rows could look like an end, so nothing but the count of running queries rests on this. Before the
connection is used again, the server is asked.
"""

from __future__ import annotations

import contextlib
import re
import struct
from collections import deque

from hybridproxy.proxy import frames
from hybridproxy.proxy.native.blocks import EMPTY_BLOCK
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.protocol import END_OF_STREAM, FromServer
from hybridproxy.proxy.native.replies import open_block, read_exception, skip_report
from hybridproxy.proxy.native.wire import WireError, reader_of

_KEPT = 2**16  # bytes, at least
_DATA = bytes([FromServer.DATA, 0])
_EXCEPTION = re.compile(rb"\x02.{4}[\x09-\x40][\w:]{0,55}Exception", re.DOTALL)
_LONGEST_EMPTY_FRAME = 64


class Tail:
    def __init__(self, revision: int, is_compressed: bool) -> None:
        self._revision, self._is_compressed = revision, is_compressed
        self._pieces: deque[bytes] = deque([b""])
        self._size = 0

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        while self._size - len(self._pieces[0]) >= _KEPT:
            self._size -= len(self._pieces.popleft())

    def keep_last_byte(self) -> None:
        self._pieces = deque([self._pieces[-1][-1:]])
        self._size = len(self._pieces[0])

    @property
    def may_be_an_end(self) -> bool:
        """Whether its last byte is that of an EndOfStream or of an Exception."""
        return self._pieces[-1].endswith((END_OF_STREAM, b"\0"))

    @property
    def may_be_end_of_stream(self) -> bool:
        return self._pieces[-1].endswith(END_OF_STREAM)

    async def outcome(self) -> int | None:
        """The code of the error that it ends with, 0 if it ends well, or else None."""
        if not self.may_be_an_end or self._pieces[-1].endswith(b"\0\0\0"):
            return None
        data = b"".join(piece[-_KEPT:] for piece in self._pieces)
        with contextlib.suppress(WireError, OpaqueError):
            if self.may_be_end_of_stream:
                return 0 if await self._ends_well(data) else None
            return await _error_at_end(data)
        return None

    async def _ends_well(self, data: bytes) -> bool:
        """Whether an empty block is followed by nothing but reports and EndOfStream."""
        if (start := self._last_empty_block(data)) < 0:
            return False
        reader = reader_of(data[start + 1 :])
        await open_block(reader, self._revision, self._is_compressed)
        while (kind := await reader.byte()) != FromServer.END_OF_STREAM:
            await skip_report(reader, kind, self._revision)
        return not reader.buffered

    def _last_empty_block(self, data: bytes) -> int:
        if not self._is_compressed:
            return data.rfind(_DATA + EMPTY_BLOCK)
        # The head of its frame ends with two sizes: a small one, and that of the block.
        sizes = bytes(3) + struct.pack("<I", len(EMPTY_BLOCK))
        end = len(data)
        while (found := data.rfind(sizes, 0, end)) >= 0:
            start = found + len(sizes) - frames.HEAD_SIZE - len(_DATA)
            if start >= 0 and data.startswith(_DATA, start):
                head = frames.head_of(data[start + len(_DATA) :])
                if head.is_within(_LONGEST_EMPTY_FRAME):
                    return start
            end = found
        return -1


async def _error_at_end(data: bytes) -> int | None:
    if b"Exception" not in data:
        return None
    for found in _EXCEPTION.finditer(data):
        reader = reader_of(data[found.start() + 1 :])
        with contextlib.suppress(WireError):
            error = await read_exception(reader)
            if not reader.buffered:
                return error.code
    return None
