"""The proxy's own errors. Each bears the ClickHouse code that clients know for its kind."""

from __future__ import annotations

from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.planner.plan import QueryError

_STATUS: dict[int, int] = {
    Code.NOT_IMPLEMENTED: 501,
    Code.UNKNOWN_TABLE: 404,
    Code.ACCESS_DENIED: 403,
    Code.SYNTAX_ERROR: 400,
}  # as ClickHouse has it; else 500


class ProxyError(Exception):
    """Ends a request with a response that is shaped like one of ClickHouse's errors."""

    def __init__(
        self, status: int, code: int, message: str, by: str = "hybridproxy: ", name: str = ""
    ) -> None:
        """`name` is that of the code, if `Code` may lack it."""
        super().__init__(by + message)
        self.status, self.code, self.name = status, code, name or Code(code).name


def malformed(what: str) -> ProxyError:
    return ProxyError(400, Code.BAD_ARGUMENTS, f"the request is not valid HTTP: {what}")


def bad_packet(what: object) -> ProxyError:
    message = f"the connection is closed, because {what}"
    return ProxyError(400, Code.UNEXPECTED_PACKET_FROM_CLIENT, message)


def not_served(what: str, advice: str) -> ProxyError:
    return ProxyError(501, Code.NOT_IMPLEMENTED, f"it cannot serve {what}. {advice}")


def cannot_keep_tables(error: OSError) -> ProxyError:
    message = f"cannot keep the external tables in a temporary file: {error.strerror}. See TMPDIR"
    return ProxyError(500, Code.STD_EXCEPTION, message)


def headers_too_large(limit: int) -> ProxyError:
    message = f"the URL and the headers are over {limit} bytes (limits.max_header_size)"
    return ProxyError(431, Code.BAD_ARGUMENTS, message)


def too_slow(seconds: float) -> ProxyError:
    message = f"the request stalled for {seconds:g} s (limits.slow_client_timeout)"
    return ProxyError(408, Code.SOCKET_TIMEOUT, message)


def undecodable(why: object) -> ProxyError:
    return ProxyError(400, Code.CANNOT_DECOMPRESS, f"cannot decompress the body: {why}")


def too_busy(why: str) -> ProxyError:
    return ProxyError(503, Code.TOO_MANY_SIMULTANEOUS_QUERIES, why)


def no_replica(why: object) -> ProxyError:
    return ProxyError(502, Code.NETWORK_ERROR, f"{why}. The statement was not sent")


def replica_lost(url: str) -> ProxyError:
    message = f"ClickHouse at {url} closed the connection. The statement may or may not have run"
    return ProxyError(502, Code.NETWORK_ERROR, message)


def not_authenticated(user: str) -> ProxyError:
    """In ClickHouse's own words, which do not tell whether the account exists."""
    why = "password is incorrect, or there is no user with such name"
    return ProxyError(403, Code.AUTHENTICATION_FAILED, f"{user}: Authentication failed: {why}", "")


def hosts_unknown() -> ProxyError:
    message = "it cannot tell whether your account may log in from your host. Its log says why"
    return ProxyError(403, Code.IP_ADDRESS_NOT_ALLOWED, message)


def shutting_down() -> ProxyError:
    message = "it is shutting down, and the query outlasted drain_timeout"
    return ProxyError(503, Code.QUERY_WAS_CANCELLED, message)


def internal() -> ProxyError:
    return ProxyError(500, Code.STD_EXCEPTION, "internal error. The proxy's log has the details")


def of_query(error: QueryError) -> ProxyError:
    code = error.code or Code[error.name]
    return ProxyError(status_of(code), code, error.message, by="", name=error.name)


def relayed(error: ClickHouseError) -> ProxyError:
    """What ClickHouse said to a side query, as the answer to the statement."""
    code, name = error.code or Code.STD_EXCEPTION, error.name
    text = str(error).partition("DB::Exception: ")[2].rsplit(f" ({name})", 1)[0]
    return ProxyError(status_of(code, error.status), code, text or str(error), by="", name=name)


def status_of(code: int, otherwise: int = 500) -> int:
    """The HTTP status that goes with an error's code. The metrics count by it."""
    return _STATUS.get(code, otherwise)
