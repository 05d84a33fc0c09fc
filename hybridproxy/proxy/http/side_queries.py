"""Runs the router's side queries as the caller, on the connections that relay requests."""

from __future__ import annotations

import asyncio
import secrets
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError, late_failure
from hybridproxy.config.server import Upstream
from hybridproxy.proxy.http import cancel, outgoing
from hybridproxy.proxy.http.request import Request
from hybridproxy.proxy.http.statement import RequestStatement
from hybridproxy.proxy.upstream.connection import UpstreamConnection
from hybridproxy.proxy.upstream.message import Outgoing, param
from hybridproxy.proxy.upstream.replica import Collector, Replica
from hybridproxy.router.side_queries import TextSideQueries, shapes_the_result

# What would change how a side query's result travels, or the session.
_NOT_FOR_SIDE_QUERIES = frozenset(
    b"query query_id close_session compress decompress enable_http_compression "
    b"client_protocol_version send_progress_in_http_headers wait_end_of_query buffer_size "
    b"http_wait_end_of_query http_response_buffer_size http_response_headers "
    b"http_write_exception_in_output_format".split()
)
_NOT_SIDE_HEADERS = outgoing.BODY_HEADERS | {b"accept-encoding", b"x-clickhouse-format"}
_TABLE_SUFFIXES = (b"_structure", b"_types", b"_format")
_MAX_ERROR_SIZE = 2**20

_stopping: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


@dataclass(frozen=True)
class HttpSideQueries(TextSideQueries):
    request: Request
    statement: RequestStatement
    replica: Replica
    upstream: Upstream

    async def run(self, statement: str, limit: int) -> bytes:
        """The statement's id starts with the caller's."""
        query_id = b"%b-%b" % (self.request.query_id, secrets.token_hex(4).encode())
        message = self._message(statement, query_id)
        connection = await self.replica.connect()
        connection.send(message, Collector(connection, max(limit, _MAX_ERROR_SIZE)))
        try:
            await connection.wait()
            return self._result(connection, limit)
        finally:
            if connection.ended:
                self.replica.release(connection)
            else:
                await self._stop(connection, query_id)

    def _message(self, statement: str, query_id: bytes) -> Outgoing:
        """A GET, which ClickHouse keeps read-only, with the statement for its body."""
        of_tables = {n + end for n in self.statement.external_tables for end in _TABLE_SUFFIXES}
        params = [
            written
            for name, _, written in self.request.params
            if name not in _NOT_FOR_SIDE_QUERIES
            and name not in of_tables
            and not shapes_the_result(name)
        ]
        params += [param(*field) for field in self.statement.form_parameters]
        params.append(param(b"query_id", query_id))
        # Its answer depends on readonly, so it goes as the caller's own statement does.
        is_as_it_came = statement.startswith("CHECK GRANT") and not self.request.read_only
        method = "POST" if is_as_it_came else "GET"
        return outgoing.as_caller(self.request, method, params, statement, _NOT_SIDE_HEADERS)

    def _result(self, connection: UpstreamConnection, limit: int) -> bytes:
        head, content = connection.head, connection.content
        if head and (head.code or head.status != 200):
            raise ClickHouseError(head.code, content.decode(errors="replace"), head.status)
        if connection.closed and not connection.complete:
            lost = UnreachableError(f"ClickHouse at {self.replica.url} closed the connection")
            raise late_failure(bytes(content[-16384:])) or lost
        if len(content) > limit:
            raise OverflowError(f"the result is over {limit} bytes")
        return bytes(content)

    async def _stop(self, connection: UpstreamConnection, query_id: bytes) -> None:
        connection.discard()
        task = asyncio.create_task(
            cancel.stop(connection, self.replica, self.request, query_id, self.upstream)
        )
        _stopping.add(task)
        task.add_done_callback(_stopping.discard)
        if self.request.session:  # it runs one query at a time
            await asyncio.shield(task)
