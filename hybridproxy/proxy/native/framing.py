"""Passes a compressed block by the lengths of its frames, without unpacking it.

No frame is marked as the last. So the next one must be told from the packets that can come next.
"""

from __future__ import annotations

import asyncio

from hybridproxy.proxy import frames
from hybridproxy.proxy.native.protocol import FromClient
from hybridproxy.proxy.native.wire import MAX_VALUE, Reader, WireError

MAX_HELD_FRAME = 2**24  # a longer one is passed on as it comes, so that memory stays flat
_LONE_BYTE_SECONDS = 1


async def peek_frame_head(reader: Reader) -> frames.FrameHead:
    head = frames.head_of(await reader.peek(frames.HEAD_SIZE))
    if not head.is_within(MAX_VALUE):
        raise WireError(f"a compressed frame is damaged, or over {MAX_VALUE:,} bytes")
    return head


async def skip_frames(reader: Reader) -> None:
    """It ends only once the next packet has begun to arrive."""
    while not await _is_at_packet(reader):
        await reader.skip((await peek_frame_head(reader)).size)


async def _is_at_packet(reader: Reader) -> bool:
    """A frame starts with its checksum, whose first byte may be the number of a packet."""
    [first] = await reader.peek(1)
    if first in (FromClient.DATA, FromClient.SCALAR):
        return await _is_at_block_packet(reader)
    if first not in (FromClient.CANCEL, FromClient.PING):
        return False
    try:
        async with asyncio.timeout(_LONE_BYTE_SECONDS):
            end = await _end_of_frame(reader, 0)
    except TimeoutError:
        return True
    return not end or (end <= MAX_HELD_FRAME and not frames.is_whole(await reader.peek(end)))


async def _is_at_block_packet(reader: Reader) -> bool:
    """Such a packet has a frame too, behind a table's name. If both readings fit, a checksum
    decides. It is that of the shorter one, since the longer one's bytes may never come."""
    if not (as_frame := await _end_of_frame(reader, 0)):
        return True
    after_name = 2 + (await reader.peek(2))[1]
    if after_name + frames.HEAD_SIZE <= as_frame:
        if not (as_packet := await _end_of_frame(reader, after_name)):
            return False
        if min(as_frame, as_packet) > MAX_HELD_FRAME:
            return True  # few clients send a second frame of that size
        if as_packet < as_frame:
            return frames.is_whole((await reader.peek(as_packet))[after_name:])
    return not frames.is_whole(await reader.peek(as_frame))


async def _end_of_frame(reader: Reader, start: int) -> int | None:
    """Where a frame would end that starts so far ahead. None if none can start there."""
    head = frames.head_of((await reader.peek(start + frames.HEAD_SIZE))[start:])
    return start + head.size if head.is_within(MAX_VALUE) else None
