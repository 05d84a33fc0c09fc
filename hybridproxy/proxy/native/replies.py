"""The packets of a server's answer that hold no rows of the result."""

from __future__ import annotations

import struct

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.native.blocks import BlockReader
from hybridproxy.proxy.native.columns import OpaqueError
from hybridproxy.proxy.native.protocol import FromServer, Since
from hybridproxy.proxy.native.wire import MAX_ITEMS, MAX_TEXT, Reader, string, varint

WITH_ROWS = (FromServer.DATA, FromServer.TOTALS, FromServer.EXTREMES)


async def read_exception(reader: Reader) -> ClickHouseError:
    """After its number."""
    [code] = struct.unpack("<i", await reader.take(4))
    await reader.string()  # the name of its class
    message = await reader.string(MAX_TEXT, "an error's message")
    await reader.skip_strings(1)  # the stack trace
    await reader.byte()  # whether another follows, which none has for years
    return ClickHouseError(code, f"Code: {code}. {message.decode(errors='replace')}")


def exception_packet(error: ProxyError) -> bytes:
    message = f"DB::Exception: {str(error).rstrip('.')}".encode(errors="replace")
    texts = string(b"DB::Exception") + string(message) + string(b"")
    return struct.pack("<Bi", FromServer.EXCEPTION, error.code) + texts + b"\0"


def progress_packet(rows: int, total_rows: int, revision: int) -> bytes:
    """Clients add both numbers to those that they have had."""
    others = bytes(_progress_fields(revision) - 3)
    return varint(FromServer.PROGRESS) + varint(rows) + varint(0) + varint(total_rows) + others


def _progress_fields(revision: int) -> int:
    later = (Since.QUERY_TIME_IN_PROGRESS, Since.TOTAL_BYTES_IN_PROGRESS)
    return 5 + sum(revision >= each for each in later)


async def open_block(reader: Reader, revision: int, is_compressed: bool) -> BlockReader:
    """After the number of a packet that holds a block, read up to its columns."""
    await reader.string()  # a table's name, which is empty
    block = BlockReader(reader, revision, is_compressed)
    await block.head()
    return block


async def skip_report(reader: Reader, kind: int, revision: int) -> None:
    """After its number, read a packet that tells how the query goes. Raises OpaqueError."""
    if kind == FromServer.PROGRESS:
        for _ in range(_progress_fields(revision)):
            await reader.varint()
    elif kind in (FromServer.PROFILE_EVENTS, FromServer.LOG):
        block = await open_block(reader, revision, is_compressed=False)
        await block.skip_columns()
    elif kind == FromServer.PROFILE_INFO:  # counts and flags, of which the latter read as counts
        for _ in range(8 if revision >= Since.ROWS_BEFORE_AGGREGATION else 6):
            await reader.varint()
    elif kind == FromServer.TABLE_COLUMNS:
        await reader.skip_strings(2)
    elif kind == FromServer.TIMEZONE_UPDATE:
        await reader.skip_strings(1)
    elif kind == FromServer.PART_UUIDS:
        await reader.skip(16 * await reader.varint())
    elif kind != FromServer.PONG:
        raise OpaqueError(f"the server's packet {kind}")


async def skip_tables_status(reader: Reader, revision: int) -> None:
    for _ in range(await reader.length(MAX_ITEMS, "a list of tables")):
        await reader.skip_strings(2)
        if await reader.byte():  # it is replicated
            await reader.varint()  # its delay
            if revision >= Since.TABLE_READ_ONLY_CHECK:
                await reader.varint()
