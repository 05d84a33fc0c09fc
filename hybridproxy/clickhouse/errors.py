"""ClickHouse's errors, and the codes that hybridproxy acts on."""

from __future__ import annotations

import enum
import re

from hybridproxy.errors import HybridError


class Code(enum.IntEnum):
    """Named as in ClickHouse's ErrorCodes.cpp."""

    BAD_ARGUMENTS = 36
    NOT_IMPLEMENTED = 48
    UNKNOWN_TABLE = 60
    SYNTAX_ERROR = 62
    UNKNOWN_DATABASE = 81
    UNEXPECTED_PACKET_FROM_CLIENT = 101
    SAMPLING_NOT_SUPPORTED = 141
    TOO_MANY_ROWS = 158
    TIMEOUT_EXCEEDED = 159
    TOO_SLOW = 160
    READONLY = 164
    ILLEGAL_FINAL = 181
    UNKNOWN_USER = 192
    WRONG_PASSWORD = 193
    REQUIRED_PASSWORD = 194
    IP_ADDRESS_NOT_ALLOWED = 195
    QUOTA_EXCEEDED = 201
    TOO_MANY_SIMULTANEOUS_QUERIES = 202
    SOCKET_TIMEOUT = 209
    NETWORK_ERROR = 210
    QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING = 216
    NO_SUCH_DATA_PART = 232
    MEMORY_LIMIT_EXCEEDED = 241
    TABLE_IS_READ_ONLY = 242
    CANNOT_DECOMPRESS = 271
    ALL_CONNECTION_TRIES_FAILED = 279
    TOO_MANY_BYTES = 307
    UNFINISHED = 341
    SUPPORT_IS_DISABLED = 344
    SESSION_NOT_FOUND = 372
    SESSION_IS_LOCKED = 373
    PART_IS_TEMPORARILY_LOCKED = 384
    CANNOT_GET_CREATE_TABLE_QUERY = 390
    QUERY_WAS_CANCELLED = 394
    FUNCTION_THROW_IF_VALUE_IS_NON_ZERO = 395
    TOO_MANY_ROWS_OR_BYTES = 396
    UNKNOWN_QUERY_PARAMETER = 456
    ACCESS_DENIED = 497
    S3_ERROR = 499
    AUTHENTICATION_FAILED = 516
    CLUSTER_DOESNT_EXIST = 701
    QUERY_WAS_CANCELLED_BY_CLIENT = 735
    NOTHING_TO_KILL = 785
    STD_EXCEPTION = 1001


GONE = frozenset({Code.UNKNOWN_TABLE, Code.UNKNOWN_DATABASE})
NOT_AUTHENTICATED = frozenset(
    {
        Code.UNKNOWN_USER,
        Code.WRONG_PASSWORD,
        Code.REQUIRED_PASSWORD,
        Code.IP_ADDRESS_NOT_ALLOWED,
        Code.AUTHENTICATION_FAILED,
    }
)
# Limits, cancellation, authentication, the network and storage: another wording would not help.
NOT_ABOUT_THE_STATEMENT = NOT_AUTHENTICATED.union(
    {Code.TOO_MANY_ROWS, Code.TOO_MANY_BYTES, Code.TOO_MANY_ROWS_OR_BYTES, Code.QUOTA_EXCEEDED},
    {Code.TIMEOUT_EXCEEDED, Code.TOO_SLOW, Code.MEMORY_LIMIT_EXCEEDED, Code.SESSION_IS_LOCKED},
    {Code.TOO_MANY_SIMULTANEOUS_QUERIES, Code.QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING},
    {Code.QUERY_WAS_CANCELLED, Code.QUERY_WAS_CANCELLED_BY_CLIENT},
    {Code.FUNCTION_THROW_IF_VALUE_IS_NON_ZERO},
    {Code.SOCKET_TIMEOUT, Code.NETWORK_ERROR, Code.ALL_CONNECTION_TRIES_FAILED, Code.S3_ERROR},
)

# Once rows have been sent, a failure can only be told at the end of the body.
_LATE_FAILURE = re.compile(rb"__exception__\r?\n\w+\r?\n(Code: (\d+)\..*?)\r?\n\d+ \w+", re.DOTALL)
_NAME = re.compile(r"\(([A-Z][A-Z0-9_]{2,60})\) \(version ")
_TRAILER = re.compile(
    r"(?:[.:] (?:In scope|[Ww]hile (?:executing|processing))| \(version ).*", re.S
)


class ClickHouseError(HybridError):
    """ClickHouse refused or failed a statement."""

    def __init__(self, code: int, message: str, status: int = 500) -> None:
        super().__init__(message.strip())
        self.code, self.status = code, status

    @property
    def name(self) -> str:
        """That of its code, as ClickHouse ends its message with it."""
        names = re.findall(r"\. \(([A-Z][A-Z_0-9]+)\)", str(self))
        if self.code in set(Code):
            return Code(self.code).name
        return names[-1] if names else Code.STD_EXCEPTION.name

    @property
    def cause(self) -> int:
        """The code on the far server, if url() relayed the statement. Otherwise `code`."""
        relayed = re.findall(r"Code: (\d+)\. DB::", str(self))
        return int(relayed[-1]) if relayed else self.code


class UnreachableError(HybridError):
    """ClickHouse did not answer. A statement that was sent may or may not have run."""


def late_failure(tail: bytes) -> ClickHouseError | None:
    """The error at the end of a body that was cut short."""
    found = _LATE_FAILURE.search(tail)
    return ClickHouseError(int(found[2]), found[1].decode(errors="replace")) if found else None


def error_name(message: str, code: int = 0) -> str:
    """Such as CANNOT_PARSE_TEXT. Unlike the message, it quotes no value."""
    if names := _NAME.findall(message):
        return str(names[-1])
    return Code(code).name if code in set(Code) else f"error {code}"


def is_denied(error: Exception) -> bool:
    return isinstance(error, ClickHouseError) and error.code in (Code.ACCESS_DENIED, Code.READONLY)


def brief(error: Exception) -> str:
    """ClickHouse's reason, without the statement that it quotes, where a secret may stand."""
    text = str(error)
    if isinstance(error, ClickHouseError):
        text = _TRAILER.sub("", text.rpartition("DB::Exception: ")[2])
        text = re.sub(r"(Syntax error).*", r"\1", text, flags=re.S)
    return text.strip().rstrip(".")[:600] or type(error).__name__
