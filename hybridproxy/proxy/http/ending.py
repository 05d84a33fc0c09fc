"""Tells the name of the error that a response ends with, for the query's record."""

from __future__ import annotations

import re

from hybridproxy.clickhouse.errors import error_name
from hybridproxy.proxy.http.decoding import decoder_for
from hybridproxy.proxy.upstream.framing import Chunks, Head

_KEPT = 2**16
_ENCODING = re.compile(rb"\r\ncontent-encoding: *([\w-]+)", re.IGNORECASE)
# Under framing_output_format, an error is a last packet of a body that ends well. No row can look
# like one, since rows are in Base64 or in a JSON string.
_ERROR_PACKET = re.compile(rb'^(?:event: exception\n|\{"packet":"exception")', re.MULTILINE)


def may_end_in_an_error(head: Head) -> bool:
    """Other responses are relayed unread. If they fail, they are cut short."""
    return bool(head.code) or b"; payload=" in head.lines


class Ending:
    """Keeps the last bytes of a body, without its chunks' framing and its compression."""

    def __init__(self, head: Head) -> None:
        self._code, self._tail = head.code, b""
        self._chunks = Chunks(keep_content=True) if head.chunked else None
        found = _ENCODING.search(head.lines)
        self._decoder = decoder_for(found[1].decode()) if found else None
        self._is_readable = not found or bool(self._decoder)

    def add(self, data: bytes) -> None:
        if not self._is_readable:
            return
        try:
            if self._chunks and self._chunks.content is not None:
                self._chunks.ends_in(data)
                data = bytes(self._chunks.content)
                self._chunks.content.clear()
            for piece in self._decoder.feed(data) if self._decoder else [data]:
                self._tail = self._tail[-_KEPT:] + piece[-_KEPT:]
        except Exception:  # each library has error classes of its own, and the relay must go on
            self._is_readable = False

    @property
    def error(self) -> str:
        if self._code or _ERROR_PACKET.search(self._tail):
            return error_name(self._tail.decode(errors="replace"), self._code)
        return ""
