"""An HTTP request to ClickHouse."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple
from urllib.parse import quote_from_bytes


class Outgoing(NamedTuple):
    method: str
    target: bytes
    version: bytes
    headers: bytes  # all but Host
    body: Sequence[bytes] = ()
    stream: AsyncIterator[bytes] | None = None  # the body instead, when it is not all at hand
    chunked: bool = False


def param(name: bytes, value: bytes) -> bytes:
    return f"{quote_from_bytes(name)}={quote_from_bytes(value, '(),*:')}".encode()
