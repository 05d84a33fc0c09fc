"""A request as ClickHouse will understand it: its parameters, its caller and its body."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import re
import secrets
from collections.abc import AsyncIterator
from urllib.parse import unquote_to_bytes

from multidict import CIMultiDict

from hybridproxy.proxy.core import new_query_id
from hybridproxy.proxy.http.connection import Connection
from hybridproxy.proxy.http.parser import HttpMessage
from hybridproxy.sql.text import decoded, encoded

CREDENTIAL_PARAMS = frozenset({b"user", b"password", b"quota_key"})
_CREDENTIAL_HEADERS = ("Authorization", "X-ClickHouse-User", "X-ClickHouse-Key")
_SCHEME_AND_HOST = re.compile(rb"^\w+://[^/?#]*/?")
_LINE_BREAKS = re.compile(rb"[\x00-\x1f\x7f]")


def _unquote(raw: bytes) -> bytes:
    raw = raw.replace(b"+", b" ")
    return unquote_to_bytes(raw) if b"%" in raw else raw


class Request:
    def __init__(self, client: Connection, message: HttpMessage) -> None:
        self.client, self._message = client, message
        self.method, self.version = message.method, message.version
        self.raw_headers = message.headers
        self.headers = CIMultiDict([(name.decode(), decoded(v)) for name, v in message.headers])
        self.chunked = "Transfer-Encoding" in self.headers
        self.target = message.target.partition(b"#")[0]
        if not self.target.startswith(b"/"):
            self.target = _SCHEME_AND_HOST.sub(b"/", self.target)
        self.path, _, query_string = self.target.partition(b"?")

        # Each parameter's name, its value, and both as they were written.
        self.params: list[tuple[bytes, bytes, bytes]] = []
        self.first: dict[bytes, bytes] = {}  # of a repeated parameter, ClickHouse takes the first
        for written in query_string.split(b"&"):
            if written:
                name, _, value = written.partition(b"=")
                name, value = _unquote(name), _unquote(value)
                self.params.append((name, value, written))
                self.first.setdefault(name, value)

        given = self.first.get(b"query_id")
        if given is None:
            given = encoded(self.headers.get("X-ClickHouse-Query-Id", ""))
        self.chose_id = bool(given)
        # ClickHouse drops control characters in an id, and KILL QUERY must name the result.
        self.query_id = _LINE_BREAKS.sub(b"", given) if given else new_query_id()
        # Another query may bear an id that the caller chose. Its Referer has no such tag.
        self.tag = f"#{secrets.token_hex(8)}" if given else ""
        self.session = self.first.get(b"session_id")
        self.user = self._user()

        self.held: list[bytes] = []  # the start of the body, as it came
        self.held_size = 0

    def _user(self) -> str:
        """The name that the caller claims. ClickHouse is the one to check it."""
        if user := self.headers.get("X-ClickHouse-User"):
            return user
        if b"user" in self.first:
            return decoded(self.first[b"user"]) or "default"
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            try:
                user, colon, _ = decoded(base64.b64decode(token)).partition(":")
            except ValueError:
                return "default"
            return user if user and colon else "default"
        return "default"

    @property
    def credentials(self) -> str:
        """The name with the password, since with a wrong one the name stands for somebody else."""
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        password = self.headers.get("X-ClickHouse-Key") or decoded(self.first.get(b"password", b""))
        if not password and scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                password = decoded(base64.b64decode(token)).partition(":")[2]
        return f"{self.user}\n{password}"

    def identity(self) -> str:
        headers = [self.headers.getall(name, []) for name in _CREDENTIAL_HEADERS]
        params = [p[:2] for p in self.params if p[0] in CREDENTIAL_PARAMS or p[0] == b"role"]
        return hashlib.sha256(ascii((headers, params)).encode()).hexdigest()

    @property
    def read_only(self) -> bool:
        """Whether ClickHouse refuses to write on account of the method."""
        return self.method in ("GET", "HEAD")

    @property
    def all_held(self) -> bool:
        return self._message.ended and not self._message.pieces

    @property
    def all_arrived(self) -> bool:
        return self._message.ended

    @property
    def is_short(self) -> bool:
        """Whether the body is all here already, and under any limit."""
        size = self.held_size + self._message.buffered
        return self._message.ended and size <= min(2**16, self.client.limits.max_statement_size)

    def hold_all(self) -> bytes:
        body = self._message.take_all()
        self.held, self.held_size = [body], len(body)
        return body

    async def hold_more(self) -> bytes:
        if piece := await self.client.receive(self._message):
            self.held.append(piece)
            self.held_size += len(piece)
        return piece

    async def pieces(self) -> AsyncIterator[bytes]:
        """The whole body. What lies beyond `held` can be read only once."""
        for piece in self.held:
            yield piece
        while piece := await self.client.receive(self._message):
            yield piece
