"""Turns a request into the router's Call, with the means to ask ClickHouse as the caller."""

from __future__ import annotations

import asyncio
import secrets

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, late_failure
from hybridproxy.config.server import Upstream
from hybridproxy.proxy.frontend import forms
from hybridproxy.proxy.frontend.request import CREDENTIAL_PARAMS, Request
from hybridproxy.proxy.frontend.statement import RequestStatement
from hybridproxy.proxy.upstream import cancel, outgoing
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.outgoing import Outgoing
from hybridproxy.proxy.upstream.replica import Collector, Replica
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.text import decoded, encoded

# What would change a side query's result, its encoding, or the session.
_NOT_FOR_SIDE_QUERIES = frozenset(
    b"query query_id close_session compress decompress compression enable_http_compression "
    b"client_protocol_version send_progress_in_http_headers wait_end_of_query buffer_size "
    b"http_wait_end_of_query http_response_buffer_size http_response_headers "
    b"http_write_exception_in_output_format framing_output_format "
    b"default_format format input_format output_format "
    b"limit offset page select order sort filter extremes additional_result_filter "
    b"max_result_rows max_result_bytes result_overflow_mode use_query_cache".split()
)
_NOT_SIDE_HEADERS = outgoing.BODY_HEADERS | {b"accept-encoding", b"x-clickhouse-format"}
_TABLE_SUFFIXES = (b"_structure", b"_types", b"_format")
_MAX_ERROR_SIZE = 2**20

_stopping: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


def _form_values(statement: RequestStatement) -> list[tuple[bytes, bytes]]:
    """ClickHouse takes no setting from a form, only query parameters."""
    fields = (part for part in statement.form or () if not part.is_file)
    return [(part.name, part.content) for part in fields if part.name.startswith(b"param_")]


def searchable(request: Request, statement: RequestStatement) -> bytes:
    """Everything in the request that could name a table."""
    if not request.params and not statement.form:
        return statement.text
    values = [value for name, value, _ in request.params if name.startswith(b"param_")]
    return b"\n".join([statement.text, *values, *(value for _, value in _form_values(statement))])


def make_call(
    request: Request, statement: RequestStatement, replica: Replica, upstream: Upstream
) -> QueryRequest:
    tables = [part for part in statement.form or () if part.is_file]
    directives = ",".join(request.headers.getall("Cache-Control", ())).lower()
    return QueryRequest(
        text=decoded(statement.text),
        ask=_SideQueries(request, statement, tables, replica, upstream).ask,
        complete=statement.complete,
        params=_params(request, statement),
        identity=request.identity(),
        replica=replica.url,
        external_tables=frozenset(decoded(table.name) for table in tables),
        repeatable=request.all_held,
        no_cache="no-cache" in directives or "no-store" in directives,
    )


def _params(request: Request, statement: RequestStatement) -> dict[str, str]:
    params: dict[bytes, bytes] = {}
    for name, value in [*(param[:2] for param in request.params), *_form_values(statement)]:
        if name in CREDENTIAL_PARAMS or name == b"query":
            continue
        if name not in params:
            params[name] = value
        elif name == b"role":
            params[name] += b"," + value
        elif not name.startswith(b"param_") and name not in (b"session_id", b"query_id"):
            params[name] = value  # of a repeated setting, the last one counts
    found = {decoded(name): decoded(value) for name, value in params.items()}
    for setting, header in ("database", "Database"), ("default_format", "Format"):
        if given := request.headers.get(f"X-ClickHouse-{header}"):
            found[setting] = given
    return found


class _SideQueries:
    def __init__(
        self,
        request: Request,
        statement: RequestStatement,
        tables: list[forms.FormPart],
        replica: Replica,
        upstream: Upstream,
    ) -> None:
        self._request, self._statement, self._tables = request, statement, tables
        self._replica, self._upstream = replica, upstream

    async def ask(self, statement: str, limit: int) -> bytes:
        query_id = b"%b-%b" % (self._request.query_id, secrets.token_hex(4).encode())
        message = self._message(statement, query_id)
        link = await self._replica.connect()
        link.send(message, Collector(link, max(limit, _MAX_ERROR_SIZE)))
        try:
            await link.wait()
            return self._result(link, limit)
        finally:
            if link.ended:
                self._replica.release(link)
            else:
                await self._stop(link, query_id)

    def _message(self, statement: str, query_id: bytes) -> Outgoing:
        """A GET, which ClickHouse keeps read-only, with the statement for its body."""
        of_tables = {table.name + suffix for table in self._tables for suffix in _TABLE_SUFFIXES}
        params = [
            written
            for name, _, written in self._request.params
            if name not in _NOT_FOR_SIDE_QUERIES
            and name not in of_tables
            and not name.startswith(b"output_format_native_")
        ]
        params += [outgoing.param(*field) for field in _form_values(self._statement)]
        params.append(outgoing.param(b"query_id", query_id))
        body = [encoded(statement)]
        headers = outgoing.headers(self._request, _NOT_SIDE_HEADERS) + outgoing.length(body)
        return Outgoing("GET", b"/?" + b"&".join(params), b"HTTP/1.1", headers, body)

    def _result(self, link: UpstreamConnection, limit: int) -> bytes:
        head, content = link.head, link.content
        if head and (head.code or head.status != 200):
            raise ClickHouseError(head.code, content.decode(errors="replace"))
        if link.closed and not link.complete:
            lost = UnreachableError(f"ClickHouse at {self._replica.url} closed the connection")
            raise late_failure(bytes(content[-16384:])) or lost
        if len(content) > limit:
            raise OverflowError(f"the result is over {limit} bytes")
        return bytes(content)

    async def _stop(self, link: UpstreamConnection, query_id: bytes) -> None:
        link.discard()
        task = asyncio.create_task(
            cancel.stop(link, self._replica, self._request, query_id, self._upstream)
        )
        _stopping.add(task)
        task.add_done_callback(_stopping.discard)
        if self._request.session:  # it runs one query at a time
            await asyncio.shield(task)
