"""Keeps ClickHouse's answer to a statement from the client while a mover finishes the work."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from hybridproxy.proxy.http.request import Request
from hybridproxy.proxy.http.response import ResponseWriter
from hybridproxy.proxy.upstream.framing import Head

_OK = 200


class HeldResponse:
    """Until `release`, the client can still get an error in its place. An error passes at once."""

    wants_content = False

    def __init__(self, writer: ResponseWriter) -> None:
        self.has_succeeded = False
        self._writer = writer
        self._writes: list[Callable[[], None]] = []

    def progress(self, status_line: bytes, lines: bytes) -> None:
        self._writer.progress(status_line, lines)

    def begin(self, head: Head, data: bytes, last: bool) -> None:
        self.has_succeeded = head.status == _OK and not head.code
        self._write(functools.partial(self._writer.begin, head, data, last))

    def more(self, data: bytes, last: bool) -> None:
        self._write(functools.partial(self._writer.more, data, last))

    def release(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write()

    def _write(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        if not self.has_succeeded:
            self.release()


class ProgressHeaders:
    """Tells of a mover's work, if the client has asked ClickHouse for such headers."""

    def __init__(self, request: Request, writer: ResponseWriter) -> None:
        self._writer, self._shown_at = writer, time.monotonic()
        wish = request.first.get(b"send_progress_in_http_headers", b"0")
        self._is_wanted = wish.lower() in (b"1", b"true")
        interval = request.first.get(b"http_headers_progress_interval_ms", b"")
        self._seconds = int(interval) / 1000 if interval.isdigit() else 0

    def show(self, rows_done: int, rows_total: int) -> None:
        if self._is_wanted and time.monotonic() - self._shown_at >= self._seconds:
            self._shown_at = time.monotonic()
            numbers = b'{"read_rows":"%d","total_rows_to_read":"%d"}' % (rows_done, rows_total)
            self._writer.progress(
                b"HTTP/1.1 200 OK\r\n", b"X-ClickHouse-Progress: %b\r\n" % numbers
            )
