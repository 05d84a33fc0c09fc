"""Decompresses a request's body in small steps, however well it was packed."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, Protocol

from hybridproxy.proxy import errors, frames
from hybridproxy.proxy.frames import library

_STEP = 2**18
_MAX_BLOCK = 2**26  # clients send blocks of about 1 MB


class _Decoder(Protocol):
    def feed(self, data: bytes) -> Iterator[bytes]: ...

    def may_end(self) -> bool: ...


class _Members:
    """Streams laid end to end, each read by an object like `bz2.BZ2Decompressor`."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._member: Any = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            member = self._member = self._member or self._start()
            piece = member.decompress(data, _STEP)
            while len(piece) == _STEP and not member.eof:
                yield piece
                piece = member.decompress(getattr(member, "unconsumed_tail", b""), _STEP)
            yield piece
            if not member.eof:
                return
            data, self._member = member.unused_data, None

    def may_end(self) -> bool:
        return self._member is None


class _Brotli:
    def __init__(self) -> None:
        self._stream = library("brotli").Decompressor()

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield (piece := self._stream.process(data, output_buffer_limit=_STEP))
        while (piece or not self._stream.can_accept_more_data()) and not self.may_end():
            yield (piece := self._stream.process(b"", output_buffer_limit=_STEP))

    def may_end(self) -> bool:
        return bool(self._stream.is_finished())


class _Blocks:
    """Blocks that each begin with a header that gives their length."""

    def __init__(
        self, header: int, length: Callable[[bytes], int], unpack: Callable[[bytes], bytes]
    ) -> None:
        self._header, self._length, self._unpack = header, length, unpack
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._pending += data
        while len(self._pending) >= self._header:
            length = self._length(bytes(self._pending[: self._header]))
            if len(self._pending) < length:
                return
            block = bytes(self._pending[:length])
            del self._pending[:length]
            yield self._unpack(block)

    def may_end(self) -> bool:
        return not self._pending


def _snappy() -> _Blocks:
    def unpack(frame: bytes) -> bytes:
        return bytes(library("cramjam").snappy.decompress(b"\xff\x06\x00\x00sNaPpY" + frame))

    return _Blocks(4, lambda header: 4 + int.from_bytes(header[1:], "little"), unpack)


# ClickHouse's own block: a checksum of the rest, the method, and the packed and plain sizes.


def _frame_length(header: bytes) -> int:
    head = frames.head_of(header)
    if not head.is_within(_MAX_BLOCK):
        raise ValueError(f"a block is damaged, or over {_MAX_BLOCK} bytes")
    return head.size


_ENCODINGS: dict[str, Callable[[], _Decoder]] = {
    "gzip": lambda: _Members(lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    "deflate": lambda: _Members(zlib.decompressobj),
    "bz2": lambda: _Members(library("bz2").BZ2Decompressor),
    "xz": lambda: _Members(lambda: library("lzma").LZMADecompressor(memlimit=2**28)),
    "zstd": lambda: _Members(library(frames.ZSTD_LIBRARY).ZstdDecompressor),
    "lz4": lambda: _Members(library("lz4.frame").LZ4FrameDecompressor),
    "br": _Brotli,
    "snappy": _snappy,
}


def decoder_for(encoding: str) -> _Decoder | None:
    return _ENCODINGS[encoding]() if encoding in _ENCODINGS else None


async def decode(
    pieces: AsyncIterator[bytes], encoding: str, native: bool
) -> AsyncGenerator[bytes]:
    """Undo Content-Encoding, then ClickHouse's blocks. Raises ProxyError if it is damaged."""
    if encoding and encoding != "none":
        if encoding not in _ENCODINGS:
            raise errors.undecodable("its Content-Encoding is unknown")
        pieces = _through(_ENCODINGS[encoding](), pieces)
    if native:
        pieces = _through(_Blocks(frames.HEAD_SIZE, _frame_length, frames.unpack), pieces)
    async for piece in pieces:
        yield piece


async def _through(decoder: _Decoder, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for piece in pieces:
        try:
            for count, plain in enumerate(decoder.feed(piece)):
                if count:
                    await asyncio.sleep(0)  # let the other clients go on
                if plain:
                    yield plain
        except Exception as error:  # each library has error classes of its own
            raise errors.undecodable(error) from error
    if not decoder.may_end():
        raise errors.undecodable("it ends too early")
