"""Reads just enough of a response to tell how it went and where it ends. No body is unpacked."""

from __future__ import annotations

import re
from typing import NamedTuple

import httptools

_TIMEOUT = re.compile(rb"\r\nkeep-alive: timeout=(\d+)")
_RESULT_ROWS = re.compile(rb'\r\nX-ClickHouse-Summary:[^\r]*"result_rows":"(\d+)"', re.IGNORECASE)
_USUAL_KEEP_ALIVE = 3


class Head(NamedTuple):
    status: int
    lines: bytes  # each ends in CRLF; those about the connection are left out
    code: int  # ClickHouse's exception code, or 0
    chunked: bool
    length: int | None
    keep_alive: float  # seconds for which the server keeps the connection; 0 if it does not

    def result_rows(self) -> int:
        """ClickHouse tells them only under wait_end_of_query."""
        found = _RESULT_ROWS.search(self.lines)
        return int(found[1]) if found else 0


def parse_head(raw: bytes) -> Head:
    """`raw` ends with the last header's CRLF. Raises ValueError if it is not HTTP."""
    if not raw.startswith(b"HTTP/1."):
        raise ValueError("not HTTP")
    lower = raw.lower()
    code = _value(lower, b"\r\nx-clickhouse-exception-code:")
    length = _value(lower, b"\r\ncontent-length:")
    chunked = b"\r\ntransfer-encoding:" in lower
    keep_alive = 0 if raw[7:8] == b"0" or b"\r\nconnection: close" in lower else _USUAL_KEEP_ALIVE
    if keep_alive and (timeout := _TIMEOUT.search(lower)):
        keep_alive = int(timeout[1])
    for name in b"\r\nconnection:", b"\r\nkeep-alive:":
        if (start := lower.find(name)) > 0:
            end = lower.find(b"\r\n", start + 2)
            raw, lower = raw[:start] + raw[end:], lower[:start] + lower[end:]
    return Head(int(raw[9:12]), raw, code or 0, chunked, length, keep_alive)


def _value(head: bytes, name: bytes) -> int | None:
    start = head.find(name)
    return None if start < 0 else int(head[start + len(name) : head.find(b"\r\n", start + 2)])


class Chunks:
    """Follows chunked framing. Its `on_` methods are httptools' callbacks."""

    def __init__(self, keep_content: bool) -> None:
        self.content: bytearray | None = bytearray() if keep_content else None
        if keep_content:  # without the callback, nothing is copied
            self.on_body = self._keep
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        # The real head is read apart: httptools would hold each progress header until the next.
        self._parser.feed_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

    def _keep(self, piece: bytes) -> None:
        if self.content is not None:
            self.content += piece

    def on_message_complete(self) -> None:
        self._parser = None
        vars(self).pop("on_body", None)  # both refer back here

    def ends_in(self, data: bytes) -> bool:
        try:
            if parser := self._parser:
                parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise ValueError("not chunked") from error
        return self._parser is None


class Counted:
    """A body of a declared length, or with None one that lasts until the connection closes."""

    __slots__ = ("content", "remaining")

    def __init__(self, length: int | None, keep_content: bool) -> None:
        self.content: bytearray | None = bytearray() if keep_content else None
        self.remaining = length

    def ends_in(self, data: bytes) -> bool:
        if self.content is not None:
            self.content += data
        if self.remaining is None:
            return False
        self.remaining -= len(data)
        return self.remaining <= 0
