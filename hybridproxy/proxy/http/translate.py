"""Translates ClickHouse's HTTP conventions into the router's neutral `QueryRequest`."""

from __future__ import annotations

from hybridproxy.proxy.http.request import CREDENTIAL_PARAMS, Request
from hybridproxy.proxy.http.statement import RequestStatement
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.side_queries import SideQueries
from hybridproxy.sql.text import decoded

_NOT_SETTINGS = CREDENTIAL_PARAMS | frozenset(
    b"query query_id database role session_id session_timeout session_check close_session "
    b"compress decompress buffer_size wait_end_of_query stacktrace client_protocol_version".split()
)


def _parameters(request: Request, statement: RequestStatement) -> list[tuple[bytes, bytes]]:
    in_url = [(name[6:], value) for name, value, _ in request.params if name.startswith(b"param_")]
    return in_url + [(name[6:], value) for name, value in statement.form_parameters]


def searchable(request: Request, statement: RequestStatement) -> bytes:
    """Everything in the request that could name a table."""
    if not request.params and not statement.form:
        return statement.text
    return b"\n".join([statement.text, *(value for _, value in _parameters(request, statement))])


def query_request(
    request: Request, statement: RequestStatement, replica: str, side_queries: SideQueries
) -> QueryRequest:
    """The router's request. The last of a repeated setting counts, and the first of a parameter."""
    last = {name: value for name, value, _ in request.params if not name.startswith(b"param_")}
    directives = ",".join(request.headers.getall("Cache-Control", ())).lower()
    return QueryRequest(
        decoded(statement.text),
        side_queries,
        statement.complete,
        database=request.headers.get("X-ClickHouse-Database")
        or decoded(last.get(b"database", b"")),
        parameters={decoded(n): decoded(v) for n, v in reversed(_parameters(request, statement))},
        settings={decoded(n): decoded(v) for n, v in last.items() if n not in _NOT_SETTINGS},
        in_session=request.session is not None,
        identity=request.identity(),
        replica=replica,
        external_tables=frozenset(map(decoded, statement.external_tables)),
        no_cache="no-cache" in directives or "no-store" in directives,
        repeatable=request.all_held,
        streaming_settings=("send_progress_in_http_headers",),
    )
