"""Stream the result of a query from ClickHouse into data files."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.iceberg.threads import StorageError, in_thread
from hybridproxy.iceberg.writer import DataFiles, UnfitValueError
from hybridproxy.model import Checksum

_ARROW = {
    "default_format": "ArrowStream",
    "max_bytes_before_external_sort": str(2**29),
    "output_format_arrow_compression_method": "none",
    "output_format_arrow_string_as_string": "0",  # so that the cast to a string checks the text
    "output_format_arrow_low_cardinality_as_dictionary": "0",
    "output_format_arrow_fixed_string_as_fixed_byte_array": "1",
}
_BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Exported:
    files: list[DataFile]
    checksum: Checksum  # of exactly the rows that were sent, whatever was inserted meanwhile


async def export(
    clickhouse: ClickHouse,
    statement: str,
    row_bytes: int,
    files: DataFiles,
    advance: Callable[[int], None],
) -> Exported:
    """The statement gives the files' columns and then each row's hash."""
    block_rows = max(16, min(65536, _BLOCK_BYTES // max(1, row_bytes)))
    settings = {**EXACT, **_ARROW, "max_block_size": str(block_rows)}
    async with clickhouse.stream(statement, settings) as chunks:
        body = _Body(chunks)
        try:
            checksum = await in_thread(_write, body, files, advance, interrupt=body.interrupt)
        except StorageError:
            # ClickHouse reports a late failure inside the stream, where Arrow trips over it.
            await body.explain()
            raise
    return Exported(files.written, checksum)


def _write(body: _Body, files: DataFiles, advance: Callable[[int], None]) -> Checksum:
    checksum = Checksum()
    with files:
        for batch in pa.ipc.open_stream(body):
            if len(batch):
                *columns, hashes = batch.columns
                try:
                    files.write(columns)
                except UnfitValueError as error:
                    error.row_hash = hashes[error.row].as_py()
                    raise
                checksum += Checksum(len(batch), pc.sum(hashes).as_py())
                advance(len(batch))
        body.read(1)  # raises unless the response ended properly
    return checksum


class _Body(io.RawIOBase):
    """A response, as a file that another thread reads."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._loop = asyncio.get_running_loop()
        self._rest = memoryview(b"")
        self._interrupted = asyncio.Event()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        pieces = []
        while size:
            if not self._rest:
                chunk = asyncio.run_coroutine_threadsafe(self._next(), self._loop).result()
                if not chunk:
                    break
                self._rest = memoryview(chunk)
            pieces.append(piece := self._rest[:size])
            self._rest, size = self._rest[len(piece) :], size - len(piece)
        return b"".join(pieces)

    def interrupt(self) -> None:
        self._interrupted.set()

    async def explain(self) -> None:
        """Raise ClickHouse's failure, if the response is about to end with one."""
        for _ in range(4):
            await anext(self._chunks, b"")

    async def _next(self) -> bytes:
        chunk = asyncio.ensure_future(anext(self._chunks, b""))
        stop = asyncio.ensure_future(self._interrupted.wait())
        await asyncio.wait([chunk, stop], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        if self._interrupted.is_set():
            chunk.cancel()
            raise InterruptedError
        return chunk.result()
