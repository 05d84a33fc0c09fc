"""An error of the proxy's own, written as ClickHouse writes one over HTTP."""

from __future__ import annotations

from http import HTTPStatus

from hybridproxy.proxy.errors import ProxyError


def status_line(error: ProxyError) -> bytes:
    return f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n".encode()


def headers(error: ProxyError) -> bytes:
    lines = (
        b"Content-Type: text/plain; charset=UTF-8\r\n"
        b"X-Content-Type-Options: nosniff\r\n"
        b"X-ClickHouse-Exception-Code: %d\r\n" % error.code
    )
    if error.status == 401:
        return b'WWW-Authenticate: Basic realm="ClickHouse server HTTP API"\r\n' + lines
    return lines


def body(error: ProxyError) -> bytes:
    text = f"Code: {error.code:d}. DB::Exception: {str(error).rstrip('.')}. ({error.name})\n"
    return text.encode(errors="replace")
