"""Builds what is sent to ClickHouse: the request as it came, or with another statement."""

from __future__ import annotations

from collections.abc import AsyncIterator, Container, Iterable, Sequence

from hybridproxy.clickhouse.query_log import RELAYED_MARK
from hybridproxy.proxy.http import forms
from hybridproxy.proxy.http.request import Request
from hybridproxy.proxy.http.statement import RequestStatement, plain_body
from hybridproxy.proxy.upstream.message import Outgoing, param
from hybridproxy.router.route import Attempt
from hybridproxy.sql.text import encoded

# Headers about one hop, and those that are written afresh.
HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization te trailer upgrade http2-settings "
    b"expect host content-length transfer-encoding x-forwarded-for x-clickhouse-query-id "
    b"referer".split()
)
BODY_HEADERS = HOP_HEADERS | {b"content-encoding", b"content-type"}
_BODY_PARAMS = (b"query", b"decompress")
_WAIT = b"wait_end_of_query"
# Load balancers refuse long URLs. ClickHouse reads the body of a GET too, and keeps it read-only.
_MAX_URL_STATEMENT = 4096


def _headers(request: Request, without: Container[bytes]) -> bytes:
    lines = [b"%b: %b\r\n" % line for line in request.raw_headers if line[0].lower() not in without]
    # The last address is the one that ClickHouse trusts, so a caller cannot choose it.
    forwarded = request.client.address.encode()
    if earlier := request.headers.getall("X-Forwarded-For", None):
        forwarded = encoded(", ".join(earlier)) + b", " + forwarded
    # By this the query log tells our callers from those of any other proxy.
    referer = encoded(request.headers.get("Referer", "") + request.tag + RELAYED_MARK)
    return b"%bX-Forwarded-For: %b\r\nReferer: %b\r\n" % (b"".join(lines), forwarded, referer)


def _headers_with_id(request: Request, without: Container[bytes]) -> bytes:
    return b"%bX-ClickHouse-Query-Id: %b\r\n" % (_headers(request, without), request.query_id)


def _target(request: Request, without: Container[bytes] = (), add: Iterable[bytes] = ()) -> bytes:
    kept = [
        written
        for name, _, written in request.params
        # An empty id in the URL would overrule the header's.
        if name not in without and (request.chose_id or name != b"query_id")
    ]
    return request.path + b"?" + b"&".join([*kept, *add])


def _length(body: Sequence[bytes]) -> bytes:
    return b"Content-Length: %d\r\n" % sum(map(len, body))


def as_caller(
    request: Request, method: str, params: list[bytes], statement: str, without: Container[bytes]
) -> Outgoing:
    """A statement of the proxy's own, under the caller's credentials."""
    body = [encoded(statement)]
    lines = _headers(request, without) + _length(body)
    return Outgoing(method, b"/?" + b"&".join(params), b"HTTP/1.1", lines, body)


def _with_its_body(request: Request, target: bytes) -> Outgoing:
    lines = _headers_with_id(request, HOP_HEADERS)
    declared = request.headers.get("Content-Length")
    if request.all_held:
        if declared is not None or request.chunked:
            lines += b"Content-Length: %d\r\n" % request.held_size
        return Outgoing(request.method, target, request.version, lines, request.held)
    if declared is None:
        lines += b"Transfer-Encoding: chunked\r\n"
    else:
        lines += b"Content-Length: %d\r\n" % int(declared)
    stream = request.pieces()
    return Outgoing(request.method, target, request.version, lines, (), stream, declared is None)


def needs_readonly(request: Request) -> bool:
    """Whether a setting must say what the caller's GET said, since external tables need a POST."""
    return request.read_only and request.first.get(b"readonly", b"0") == b"0"


def of_attempt(
    request: Request, statement: RequestStatement, attempt: Attempt, add_readonly: bool
) -> Outgoing:
    """The request that carries out the attempt: the caller's, with the attempt's statement."""
    if attempt.statement is None:
        blank_id = not request.chose_id and b"query_id" in request.first
        return _with_its_body(request, _target(request) if blank_id else request.target)
    text = encoded(attempt.statement)
    if not statement.complete and not statement.from_body:
        return _with_its_body(request, _target(request, [b"query"], [param(b"query", text)]))

    method, version, added = request.method, request.version, []
    lines = _headers_with_id(request, BODY_HEADERS)
    if not statement.complete:
        lines += b"Transfer-Encoding: chunked\r\n"
        stream = _spliced(request, text, statement.from_body)
        return Outgoing(method, _target(request, _BODY_PARAMS), version, lines, (), stream, True)

    body = [text]
    if statement.form is not None or attempt.external_tables:
        tables = [part for table in attempt.external_tables for part in forms.table_parts(table)]
        content_type, body = forms.build(
            [*forms.query_parts(text), *(statement.form or ()), *tables]
        )
        method, lines = "POST", b"%bContent-Type: %b\r\n" % (lines, content_type)
        added = [b"readonly=2"] if add_readonly else []
    elif request.read_only and len(text) <= _MAX_URL_STATEMENT:
        body, added = [], [param(b"query", text)]
    dropped = list(_BODY_PARAMS)
    if attempt.min_rows:  # ClickHouse tells the number of rows only if it waits for the end
        dropped.append(_WAIT)
        added.append(_WAIT + b"=1")
    target = _target(request, dropped, added)
    return Outgoing(method, target, version, lines + _length(body), body)


async def _spliced(request: Request, head: bytes, replaced: int) -> AsyncIterator[bytes]:
    """The plain body, with `head` in place of its first `replaced` bytes."""
    yield head
    async for piece in plain_body(request, request.pieces()):
        if len(piece) > replaced:
            yield piece[replaced:]
        replaced = max(0, replaced - len(piece))
