"""Finds the statement in a request, holding no more of the body than planning needs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import Code
from hybridproxy.proxy.core import HEAD_SIZE
from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.heads import rest_is_rows
from hybridproxy.proxy.http import decoding, forms
from hybridproxy.proxy.http.request import Request
from hybridproxy.sql.statements import awaits_data, without_data
from hybridproxy.sql.text import decoded

_LONG_BODIES_AT_ONCE = 16  # bounds the memory that limits.max_statement_size can take


@dataclass(slots=True)
class RequestStatement:
    text: bytes
    complete: bool = True  # False when more follows `text`
    from_body: int = 0  # how many bytes of the decompressed body `text` holds
    form: list[forms.FormPart] | None = None  # the parts other than the query
    unplannable: str = ""  # why the request can only be sent as it came

    @property
    def is_cut_short(self) -> bool:
        """Whether more of the statement itself may follow `text`, and not only rows."""
        if self.complete or self.unplannable:
            return False
        return not awaits_data(without_data(decoded(self.text), {}))

    @property
    def external_tables(self) -> list[bytes]:
        return [part.name for part in self.form or () if part.is_file]

    @property
    def form_parameters(self) -> list[tuple[bytes, bytes]]:
        """ClickHouse takes no setting from a form, only query parameters."""
        fields = (part for part in self.form or () if not part.is_file)
        return [(part.name, part.content) for part in fields if part.name.startswith(b"param_")]


def _packing(request: Request) -> tuple[str, bool]:
    native = request.first.get(b"decompress", b"0").lower() not in (b"0", b"false", b"")
    return request.headers.get("Content-Encoding", ""), native


def plain_body(request: Request, pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    return decoding.decode(pieces, *_packing(request))


async def read(request: Request, long_bodies: set[Request]) -> RequestStatement:
    """The statement is the `query` parameter, a newline and the body; or else a form's fields."""
    in_url = request.first.get(b"query", b"")
    content_type = request.headers.get("Content-Type", "")
    is_form = content_type.startswith("multipart/form-data")
    if request.all_held and not is_form:
        return RequestStatement(in_url)
    if in_url and not is_form and len(in_url) < HEAD_SIZE and awaits_data(decoded(in_url)):
        return RequestStatement(in_url, complete=False)

    start = in_url + b"\n" if in_url and not is_form else in_url
    try:
        if request.is_short and _packing(request) == ("", False):
            body, complete = request.hold_all(), True
        else:
            body, complete = await _read_head(request, start, long_bodies)
    except _UnreadableError as error:
        return RequestStatement(
            start + error.head, False, unplannable="its body cannot be decompressed"
        )
    if not is_form:
        return RequestStatement(start + body, complete, len(body))

    parts = forms.parse(content_type, body) if complete and request.method == "POST" else None
    if parts is None:
        why = "its form is unusual" if complete else "its form is over limits.max_statement_size"
        head = body[:HEAD_SIZE] if start else _query_first(body[:HEAD_SIZE])
        return RequestStatement(start + head, False, unplannable=why)
    queries = [part for part in parts if part.name == b"query" and not part.is_file]
    text = start + b"".join(part.content for part in queries)
    return RequestStatement(text, form=[part for part in parts if part not in queries])


def _query_first(form: bytes) -> bytes:
    """Move a form's query to the front, where its first word tells the kind of statement.

    The other fields follow, since any of them may name a table.
    """
    field = re.search(rb'name="query"\r\n(?:[^\r\n]+\r\n)*\r\n', form)
    return form[field.end() :] + form[: field.end()] if field else form


class _UnreadableError(Exception):
    def __init__(self, head: bytes) -> None:
        self.head = head


async def _read_head(
    request: Request, start: bytes, long_bodies: set[Request]
) -> tuple[bytes, bool]:
    """As much of the decompressed body as may be held, and whether that is all of it."""
    limit = request.client.limits.max_statement_size
    head = bytearray()

    def check_room(size: int) -> None:
        if size > limit:
            raise OverflowError
        if size > HEAD_SIZE and request not in long_bodies:
            if len(long_bodies) >= _LONG_BODIES_AT_ONCE:
                raise OverflowError
            long_bodies.add(request)

    async def arriving() -> AsyncIterator[bytes]:
        while not request.all_held:
            check_room(request.held_size)
            if piece := await request.hold_more():
                yield piece

    try:
        async with contextlib.aclosing(plain_body(request, arriving())) as pieces:
            async for piece in pieces:
                fills_head = len(head) <= HEAD_SIZE < len(head) + len(piece)
                head += piece
                if fills_head and rest_is_rows(start + head[: HEAD_SIZE + 1]):
                    long_bodies.discard(request)
                    return bytes(head[:HEAD_SIZE]), False
                check_room(len(head))
    except OverflowError:
        return bytes(head[:HEAD_SIZE]), False
    except ProxyError as error:
        if error.code != Code.CANNOT_DECOMPRESS:
            raise
        # ClickHouse has the last word on it, and may know a codec that is unknown here.
        raise _UnreadableError(bytes(head)) from error
    return bytes(head), True
