"""The proxy's own errors. Each bears the ClickHouse code that clients know for its kind."""

from __future__ import annotations

from http import HTTPStatus

from hybridproxy.router.request import ProxyError


class RefusedError(Exception):
    """Ends a request with a refusal."""

    def __init__(self, refusal: ProxyError) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


def malformed(what: str) -> RefusedError:
    return _refused(400, 36, "BAD_ARGUMENTS", f"the request is not valid HTTP: {what}")


def headers_too_large(limit: int) -> RefusedError:
    message = f"the URL and the headers are over {limit} bytes (limits.max_header_size)"
    return _refused(431, 36, "BAD_ARGUMENTS", message)


def too_slow(seconds: float) -> RefusedError:
    message = f"the request stalled for {seconds:g} s (limits.slow_client_timeout)"
    return _refused(408, 209, "SOCKET_TIMEOUT", message)


def undecodable(why: object) -> RefusedError:
    return _refused(400, 271, "CANNOT_DECOMPRESS", f"cannot decompress the body: {why}")


def too_busy(why: str) -> RefusedError:
    return _refused(503, 202, "TOO_MANY_SIMULTANEOUS_QUERIES", why)


def no_replica(why: str) -> RefusedError:
    return _refused(502, 210, "NETWORK_ERROR", f"{why}. The statement was not sent")


def replica_lost(url: str) -> RefusedError:
    message = f"ClickHouse at {url} closed the connection. The statement may or may not have run"
    return _refused(502, 210, "NETWORK_ERROR", message)


def shutting_down() -> RefusedError:
    message = "it is shutting down, and the query outlasted drain_timeout"
    return _refused(503, 394, "QUERY_WAS_CANCELLED", message)


def internal() -> RefusedError:
    return _refused(500, 1001, "STD_EXCEPTION", "internal error. The proxy's log has the details")


def _refused(status: int, code: int, name: str, message: str) -> RefusedError:
    return RefusedError(ProxyError(status, code, name, f"hybridproxy: {message}"))


def status_line(refusal: ProxyError) -> bytes:
    return f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}\r\n".encode()


def headers(refusal: ProxyError) -> bytes:
    return (
        b"Content-Type: text/plain; charset=UTF-8\r\n"
        b"X-Content-Type-Options: nosniff\r\n"
        b"X-ClickHouse-Exception-Code: %d\r\n" % refusal.code
    )


def body(refusal: ProxyError) -> bytes:
    text = f"Code: {refusal.code}. DB::Exception: {refusal.message.rstrip('.')}. ({refusal.name})\n"
    return text.encode(errors="replace")
