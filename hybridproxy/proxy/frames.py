"""ClickHouse's compressed frames, of both protocols: a checksum, a codec, two sizes and data."""

from __future__ import annotations

import importlib
import struct
import sys
from typing import NamedTuple

_HEAD = struct.Struct("<QQBII")
_CHECKSUM_SIZE = 16
_NONE, _LZ4, _ZSTD = 0x02, 0x82, 0x90

HEAD_SIZE = _HEAD.size
ZSTD_LIBRARY = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

library = importlib.import_module  # few clients compress, so each is loaded on first use


class FrameHead(NamedTuple):
    codec: int
    size: int  # of the whole frame
    plain_size: int

    def is_within(self, limit: int) -> bool:
        """Whether it is the head of a frame at all, and of one that is no longer than that."""
        is_known = self.codec in (_NONE, _LZ4, _ZSTD)
        return is_known and HEAD_SIZE <= self.size <= limit and self.plain_size <= limit


def head_of(frame: bytes) -> FrameHead:
    *_, codec, packed_size, plain_size = _HEAD.unpack_from(frame)
    return FrameHead(codec, _CHECKSUM_SIZE + packed_size, plain_size)


def is_whole(frame: bytes) -> bool:
    return _checksum(frame[_CHECKSUM_SIZE:]) == frame[:_CHECKSUM_SIZE]


def unpack(frame: bytes) -> bytes:
    """Raises ValueError if the frame is damaged."""
    if not is_whole(frame):
        raise ValueError("a block's checksum does not match")
    head, data = head_of(frame), frame[HEAD_SIZE:]
    try:
        if head.codec == _LZ4:
            data = library("lz4.block").decompress(data, uncompressed_size=head.plain_size)
        elif head.codec == _ZSTD:
            data = library(ZSTD_LIBRARY).ZstdDecompressor().decompress(data, head.plain_size + 1)
        elif head.codec != _NONE:
            raise ValueError(f"unknown codec {head.codec:#x}")
    except Exception as error:  # each library has error classes of its own
        raise ValueError(str(error)) from error
    if len(data) != head.plain_size:
        raise ValueError("a block is not as long as it says")
    return data


def pack(data: bytes) -> bytes:
    """A frame that holds the bytes as they are."""
    packed_size = HEAD_SIZE - _CHECKSUM_SIZE + len(data)
    checked = struct.pack("<BII", _NONE, packed_size, len(data)) + data
    return _checksum(checked) + checked


def _checksum(data: bytes) -> bytes:
    number = library("clickhouse_cityhash.cityhash").CityHash128(data)
    return struct.pack("<QQ", *divmod(number, 2**64))
