"""Turns a client's bytes into requests, with httptools."""

from __future__ import annotations

import re
from collections import deque
from urllib.parse import quote_from_bytes

import httptools

from hybridproxy.proxy import errors
from hybridproxy.proxy.errors import ProxyError

_MAX_HEADERS = 1024
_LARGE_PIECE = 2**15
_METHOD, _METHOD_SIZE = re.compile(rb"[A-Z]+ "), 8
_ASCII = bytes(range(128))


class HttpMessage:
    """A request's head, and what has arrived of its body and is not yet taken."""

    def __init__(self) -> None:
        self.method, self.target, self.version = "", b"", b"HTTP/1.1"
        self.headers: list[tuple[bytes, bytes]] = []
        self.keep_alive = False
        self.pieces: deque[bytes] = deque()
        self.buffered = 0
        self.ended = False
        self.error: ProxyError | None = None  # why the rest will not come

    def take(self) -> bytes:
        if self.pieces and len(self.pieces[0]) >= _LARGE_PIECE:  # not worth a copy
            self.buffered -= len(self.pieces[0])
            return self.pieces.popleft()
        return self.take_all()

    def take_all(self) -> bytes:
        data, self.buffered = b"".join(self.pieces), 0
        self.pieces.clear()
        return data


class RequestParser:
    """Its `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.queue: deque[HttpMessage] = deque()  # whose heads have ended, or failed
        self.arriving = HttpMessage()
        self.unparsed = 0  # bytes since the last that ended a head or belonged to a body
        self.stopped = False
        self._limit = self._head_size = 0
        self._line_start = b""  # how the line of the head that is arriving begins
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes, max_header_size: int) -> None:
        self._limit = max_header_size
        self.unparsed += len(data)
        while data and not self.stopped:
            piece, data = self._next_piece(data)
            try:
                self._parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + piece[upgrade.args[0] :] + data
            except httptools.HttpParserError as error:  # its text never quotes the request
                own = error.__context__
                self.fail(own if isinstance(own, ProxyError) else errors.malformed(str(error)))
        if self.unparsed > max_header_size:
            self.fail(errors.headers_too_large(max_header_size))

    def _next_piece(self, data: bytes) -> tuple[bytes, bytes]:
        """Split off the piece to parse next, with any UTF-8 in its URL quoted.

        curl sends it as it is, and ClickHouse takes it, but httptools does not.
        """
        if self.arriving.method:
            return data, b""
        piece, rest = data, b""
        if not data.isascii():
            line, end, rest = data.partition(b"\n")
            is_url = _METHOD.match(self._line_start + line[:_METHOD_SIZE])
            piece = (quote_from_bytes(line, _ASCII).encode() if is_url else line) + end
        _, ended, line = piece.rpartition(b"\n")
        if ended:
            self._line_start = b""
        self._line_start = (self._line_start + line[:_METHOD_SIZE])[:_METHOD_SIZE]
        return piece, rest

    def fail(self, error: ProxyError) -> None:
        """Refuse the request that is arriving, and ignore what follows."""
        if not self.stopped:
            self.stopped, self.arriving.error = True, error
            if not self.arriving.method:
                self.queue.append(self.arriving)

    def close(self) -> None:
        self.stopped = True
        del self._parser  # it refers back here

    def _decline_upgrade(self) -> bytes:
        """Start a new parser, and give the head without its offer of HTTP/2, to be read again.

        httptools skips the body of a request that makes that offer, as Java's do.
        """
        message, self._parser = self.queue.pop(), httptools.HttpRequestParser(self)
        if message.method == "CONNECT":
            self.fail(errors.malformed("CONNECT is not served"))
        kept = (b"%b: %b" % line for line in message.headers if line[0].lower() != b"upgrade")
        start = b" ".join([message.method.encode(), message.target, message.version])
        return b"\r\n".join([start, *kept, b"\r\n"])

    def on_url(self, piece: bytes) -> None:
        self.arriving.target += piece
        self._head_size += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.arriving.method:  # or else it is a trailer
            self.arriving.headers.append((name, value.rstrip(b" \t")))
            self._head_size += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        message, parser = self.arriving, self._parser
        if self._head_size > self._limit:
            raise errors.headers_too_large(self._limit)
        if len(message.headers) > _MAX_HEADERS:
            raise errors.malformed("Too many headers")
        message.method = parser.get_method().decode()
        if parser.get_http_version() < "1.1":
            message.version = b"HTTP/1.0"
        else:
            message.keep_alive = parser.should_keep_alive()
        self.unparsed = self._head_size = 0
        self.queue.append(message)

    def on_body(self, piece: bytes) -> None:
        self.arriving.pieces.append(piece)
        self._line_start = b""
        self.arriving.buffered += len(piece)
        self.unparsed = 0

    def on_message_complete(self) -> None:
        self.arriving.ended = True
        self.arriving, self.unparsed = HttpMessage(), 0
