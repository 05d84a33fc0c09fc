"""Opens a connection to ClickHouse, for either protocol."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from hybridproxy.clickhouse.errors import UnreachableError

P = TypeVar("P", bound=asyncio.Protocol)

_CONNECT_SECONDS = 5


async def connect(
    protocol: Callable[[], P], url: str, host: str, port: int, tls: ssl.SSLContext | None
) -> P:
    """`url` is for the message of the UnreachableError."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, connection = await loop.create_connection(protocol, host, port, ssl=tls)
    except OSError as error:
        raise UnreachableError(f"ClickHouse at {url} does not answer: {_cause(error)}") from error
    return connection


def keep_alive(transport: asyncio.BaseTransport) -> None:
    """A query may be silent for hours. This tells a silent one from a host that is gone."""
    raw = transport.get_extra_info("socket")
    with contextlib.suppress(OSError, AttributeError):
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused ({error.verify_message}); see upstream.ca_file"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or ("timed out" if isinstance(error, TimeoutError) else "it hung up")
