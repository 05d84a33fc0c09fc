"""Writes the response to the client: ClickHouse's bytes, or an error of the proxy's own."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import quote

from hybridproxy.clickhouse.errors import error_name
from hybridproxy.proxy import errors
from hybridproxy.proxy.http import error_response
from hybridproxy.proxy.http.ending import Ending, may_end_in_an_error
from hybridproxy.proxy.http.request import Request
from hybridproxy.proxy.upstream.framing import Head
from hybridproxy.router.retry import Failure
from hybridproxy.router.route import PASSTHROUGH

_TAIL = 2**15
_EXPOSE = b"Access-Control-Expose-Headers: X-Hybrid-Plan,X-Hybrid-Segments,X-Hybrid-Cache\r\n"
# ClickHouse's own default, so that a page can read the proxy's errors as it reads ClickHouse's.
_ALLOW = (
    b"Access-Control-Allow-Origin: *\r\n"
    b"Access-Control-Expose-Headers: X-ClickHouse-Query-Id,X-ClickHouse-Exception-Code\r\n"
)


class ResponseWriter:
    wants_content = False

    def __init__(self, request: Request) -> None:
        self._request, self._client = request, request.client
        self.attempt = PASSTHROUGH.attempts[0]
        self.holds_end = False  # until `finish`
        self.status = 0  # once any byte has gone to the client, what it was told
        # Given a failure, whether to keep it from the client because there is another step.
        self.withhold: Callable[[Failure | int], bool] | None = None
        self.withheld = False
        self._head_done = False
        self._end = b""
        self._ending: Ending | None = None
        self._latest = self._earlier = b""  # the last two pieces of the body
        self._failure = ""

    @property
    def error(self) -> str:
        """The name of the error that the client was told, whatever the status was."""
        return self._failure or (self._ending.error if self._ending else "")

    def progress(self, status_line: bytes, lines: bytes) -> None:
        if not self.status:
            self.status = int(status_line[9:12])
            lines = status_line + lines
        self._client.write(lines)

    def begin(self, head: Head, data: bytes, last: bool) -> None:
        failure: Failure | int = head.code
        if not failure and (needed := self.attempt.min_rows) and head.result_rows() < needed:
            failure = Failure.TOO_FEW_ROWS
        if failure and self.withhold and self.withhold(failure):
            self.withheld = True
            return
        if failure is Failure.TOO_FEW_ROWS:
            raise ValueError("rows may be missing, and it is too late to ask again")
        if self.status and head.lines.startswith(b"HTTP/"):  # our own progress came first
            head = head._replace(lines=head.lines.partition(b"\r\n")[2])
        self.status, self._head_done = head.status, True
        if not (head.chunked or head.length is not None or last):
            self._client.reusable = False  # only the connection's end tells the body's
        if may_end_in_an_error(head):
            self._ending = Ending(head)
            self._ending.add(data)
        self._write(b"%b%b\r\n%b" % (head.lines, self._own_headers(), data), last)

    def more(self, data: bytes, last: bool) -> None:
        if self.withheld:
            return
        if self._ending:
            self._ending.add(data)
        self._write(data, last)

    def _write(self, data: bytes, last: bool) -> None:
        self._earlier, self._latest = self._latest, data
        if last and self.holds_end:
            self._end = data
        else:
            self._client.write(data)

    def finish(self) -> None:
        if self._end:
            self._client.write(self._end)

    def fail(self, error: errors.ProxyError) -> None:
        # ClickHouse tells a late error at the end of the body, and then closes the connection.
        tail = (self._earlier + self._latest)[-_TAIL:].decode(errors="replace")
        told = tail.partition("__exception__")[2]
        self._failure = error_name(told or str(error), error.code)
        body = error_response.body(error)
        lines = (
            error_response.headers(error)
            + b"X-ClickHouse-Query-Id: %b\r\n" % self._request.query_id
        )
        if "Origin" in self._request.headers:
            lines += _ALLOW
        if not self.status:
            lines = (
                error_response.status_line(error) + lines + b"Content-Length: %d\r\n" % len(body)
            )
            body = b"" if self._request.method == "HEAD" else body
        else:
            # Too late for a status. As ClickHouse does, leave the body visibly unfinished.
            self._client.reusable = False
            lines += b"Content-Length: %d\r\n" % (len(body) + 1)
        if not self._head_done:
            self._client.write(b"%b%b\r\n%b" % (lines, self._own_headers(), body))
        elif self._request.version == b"HTTP/1.0":
            self._client.reset()  # an orderly close would pass for the end of the result
        self.status, self._head_done = error.status, True

    def _own_headers(self) -> bytes:
        attempt, client = self.attempt, self._client
        lines = b"X-Hybrid-Plan: %b\r\n" % attempt.kind.encode()
        if attempt.kind != "passthrough":
            names = ",".join(dict.fromkeys(quote(segment) for _, segment in attempt.read))
            lines += f"X-Hybrid-Segments: {names}\r\nX-Hybrid-Cache: {attempt.cache}\r\n".encode()
        if "Origin" in self._request.headers:
            lines += _EXPOSE
        if client.last_request or not self._request.all_arrived:
            client.reusable = False
        if not client.reusable:
            return lines + b"Connection: close\r\n"
        idle = client.limits.idle_timeout
        return lines + b"Connection: Keep-Alive\r\nKeep-Alive: timeout=%d\r\n" % idle
