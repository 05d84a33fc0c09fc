"""Reads and writes the protocol's numbers and strings. It knows no socket."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable

# The limits on lengths. Those of a statement and of its settings are keys of the file.
MAX_NAME = 2**16  # a name, an id or a password
MAX_TYPE = 2**18
MAX_TEXT = 2**26  # a message or a value of the server's that the proxy reads itself
MAX_ITEMS = 2**16  # columns of a block, or entries of a list
MAX_ROWS = 2**32  # rows of a block, or elements of its arrays
MAX_VALUE = 2**30  # a string in a column, or a compressed frame. ClickHouse has the same.

_MAX_VARINT_BYTES = 10
_STEPS = tuple(range(1, 0x81))  # from a string to the next, by the byte that is its length
_BATCH = (None,) * 128
_BATCH_OF_LONGER = (None,) * 16
# By the second byte of a length: what it adds to the first, for the step past both and the string.
_HIGH_STEPS = tuple((byte << 7) - 0x80 + 2 for byte in range(0x80))

Source = Callable[[], Awaitable[bytes]]


class WireError(Exception):
    """The bytes are not what the protocol allows, so the connection cannot go on."""


class ClosedError(WireError):
    """The other side has closed the connection."""


def varint(number: int) -> bytes:
    written = bytearray()
    while number >= 0x80:
        written.append(number & 0x7F | 0x80)
        number >>= 7
    written.append(number)
    return bytes(written)


def string(value: bytes) -> bytes:
    return varint(len(value)) + value


class Reader:
    """Reads from a source of pieces, and holds no more of them than the next value needs.

    What has been read goes to `sink`, when more is fetched and at `flush`. Nothing else ever does.
    """

    def __init__(self, source: Source) -> None:
        self.sink: Callable[[bytes], None] | None = None
        self._source = source
        self._data = b""
        self._at = 0
        self._flushed = 0  # the sink has had what lies before

    @property
    def buffered(self) -> int:
        """How many bytes can be read without waiting."""
        return len(self._data) - self._at

    def flush(self) -> None:
        read, self._flushed = self._data[self._flushed : self._at], self._at
        if read and self.sink:
            self.sink(read)

    def copy_to(self, sink: Callable[[bytes], None] | None) -> None:
        """From here on, give what is read to this sink."""
        self.flush()
        self.sink = sink

    async def fetch(self) -> None:
        """Wait for one more piece."""
        self.drop_what_is_read()
        piece = await self._source()
        self._data += piece

    def drop_what_is_read(self) -> None:
        self.flush()
        self._data = self._data[self._at :]
        self._at = self._flushed = 0

    async def peek(self, count: int) -> bytes:
        """The next few bytes, which stay unread."""
        while len(self._data) - self._at < count:
            await self.fetch()
        return self._data[self._at : self._at + count]

    async def byte(self) -> int:
        while self._at == len(self._data):
            await self.fetch()
        self._at += 1
        return self._data[self._at - 1]

    async def varint(self) -> int:
        data, at = self._data, self._at
        if at < len(data) and data[at] < 0x80:
            self._at = at + 1
            return data[at]
        number = 0
        for place in range(_MAX_VARINT_BYTES):
            while self._at == len(self._data):
                await self.fetch()
            byte = self._data[self._at]
            self._at += 1
            number |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return number
        raise WireError(f"a number runs on for over {_MAX_VARINT_BYTES} bytes")

    async def length(self, limit: int, what: str) -> int:
        return within(await self.varint(), limit, what)

    async def uint64(self) -> int:
        return int.from_bytes(await self.take(8), "little")

    async def string(self, limit: int = MAX_NAME, what: str = "a name") -> bytes:
        data, at = self._data, self._at
        if at < len(data) and (size := data[at]) < 0x80 and size <= limit:
            end = at + 1 + size
            if end <= len(data):  # as most are: short, and all here
                self._at = end
                return data[at + 1 : end]
        return await self.take(within(await self.varint(), limit, what))

    async def take(self, count: int) -> bytes:
        end = self._at + count
        if end <= len(self._data):
            taken, self._at = self._data[self._at : end], end
            return taken
        pieces = []
        while count:
            pieces.append(await self.some(count))
            count -= len(pieces[-1])
        return b"".join(pieces)

    async def some(self, at_most: int) -> bytes:
        """At least one byte."""
        while self._at == len(self._data):
            await self.fetch()
        taken = self._data[self._at : self._at + at_most]
        self._at += len(taken)
        return taken

    async def skip(self, count: int) -> None:
        while count > (here := len(self._data) - self._at):
            count -= here
            self._at += here
            await self.fetch()
        self._at += count

    async def skip_to(self, marker: bytes) -> None:
        while (found := self._data.find(marker, self._at)) < 0:
            self._at = max(self._at, len(self._data) - len(marker) + 1)
            await self.fetch()
        self._at = found

    async def skip_past(self, marker: bytes) -> None:
        await self.skip_to(marker)
        self._at += len(marker)

    async def skip_strings(self, count: int) -> None:
        while count:
            count -= self._skip_strings_of_one_length(count)
            count -= self._skip_short_strings(count)
            count -= self._skip_longer_strings(count)
            count -= self._skip_whole_strings(count)
            if count:  # the next is very long, or goes on in another piece
                await self.skip(await self.length(MAX_VALUE, "a string"))
                count -= 1

    def _skip_strings_of_one_length(self, count: int) -> int:
        """Ids, hashes and empty strings are passed without a step for each. Gives how many."""
        data, at = self._data, self._at
        if at == len(data) or data[at] >= 0x80:
            return 0
        step = data[at] + 1
        lengths = data[at : at + step * min(count, (len(data) - at) // step) : step]
        if lengths.count(data[at]) != len(lengths):
            return 0
        self._at += step * len(lengths)
        return len(lengths)

    def _skip_short_strings(self, count: int) -> int:
        """Pass batches of strings whose length takes one byte. Gives how many strings.

        This loop is most of what an insert costs, so an IndexError stands in for its tests.
        """
        data, at, steps = self._data, self._at, _STEPS
        passed = 0
        with contextlib.suppress(IndexError):
            while count - passed >= len(_BATCH):
                for _ in _BATCH:
                    at += steps[data[at]]
                if at > len(data):
                    break
                self._at = at
                passed += len(_BATCH)
        return passed

    def _skip_longer_strings(self, count: int) -> int:
        """The same for lengths that take one byte or two."""
        data, at, high_steps = self._data, self._at, _HIGH_STEPS
        passed = 0
        with contextlib.suppress(IndexError):
            while count - passed >= len(_BATCH_OF_LONGER):
                for _ in _BATCH_OF_LONGER:
                    size = data[at]
                    at += size + (1 if size < 0x80 else high_steps[data[at + 1]])
                if at > len(data):
                    break
                self._at = at
                passed += len(_BATCH_OF_LONGER)
        return passed

    def _skip_whole_strings(self, count: int) -> int:
        """Pass the rest of those, as far as this piece holds them. Gives how many."""
        data, at = self._data, self._at
        start, passed = at, 0
        try:
            for passed in range(count):  # noqa: B007 - it is the result
                size = data[at]
                start = at
                if size < 0x80:
                    at += size + 1
                elif data[at + 1] < 0x80:
                    at += size - 0x80 + (data[at + 1] << 7) + 2
                else:
                    break
            else:
                passed = count
        except IndexError:
            pass
        if at > len(data):
            at, passed = start, passed - 1
        self._at = at
        return passed


def within(length: int, limit: int, what: str) -> int:
    if length > limit:
        raise WireError(f"{what} has a length of {length:,}, and the limit is {limit:,}")
    return length


def reader_of(data: bytes) -> Reader:
    """A reader of bytes that are all at hand. Past their end it raises ClosedError."""
    pieces = [data]

    async def source() -> bytes:
        if not pieces:
            raise ClosedError("the bytes end too early")
        return pieces.pop()

    return Reader(source)
