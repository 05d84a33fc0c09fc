"""The client's Query packet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.query_log import RELAYED_MARK
from hybridproxy.config.server import Limits
from hybridproxy.proxy import errors
from hybridproxy.proxy.native.protocol import STAGE_QUERY_PLAN, FromClient, Since
from hybridproxy.proxy.native.wire import (
    MAX_ITEMS,
    MAX_NAME,
    Reader,
    WireError,
    string,
    varint,
    within,
)

_NO_QUERY, _INITIAL_QUERY, _SECONDARY_QUERY = 0, 1, 2
_TCP, _HTTP = 1, 2  # the interface by which a query first came to ClickHouse
_MARK = RELAYED_MARK.encode()


class Setting(NamedTuple):
    """Also a parameter, whose value is then in quotes."""

    name: bytes
    flags: int
    value: bytes


class Query(NamedTuple):
    query_id: bytes
    client_info: bytes  # as it is sent on
    is_secondary: bool  # a server asks, for a query of its own
    settings: Sequence[Setting]
    roles_and_secret: bytes  # as they came
    stage: int
    is_compressed: bool  # its blocks are, in both directions
    text: bytes
    parameters: Sequence[Setting]

    def encode(self, revision: int) -> bytes:
        pieces = [
            varint(FromClient.QUERY),
            string(self.query_id),
            self.client_info,
            _encode_settings(self.settings),
            self.roles_and_secret,
            varint(self.stage),
            varint(self.is_compressed),
            string(self.text),
        ]
        if revision >= Since.PARAMETERS:
            pieces.append(_encode_settings(self.parameters))
        return b"".join(pieces)


def _encode_settings(settings: Iterable[Setting]) -> bytes:
    written = (string(name) + varint(flags) + string(value) for name, flags, value in settings)
    return b"".join(written) + string(b"")


async def read_query(reader: Reader, revision: int, limits: Limits) -> Query:
    """After its number. Raises ProxyError for a kind of query that cannot be served."""
    query_id = await reader.string()
    [kind] = await reader.peek(1)
    client_info = await _read_client_info(reader, revision)
    settings = await read_settings(
        reader, limits.max_header_size, "a setting (limits.max_header_size)"
    )
    roles_and_secret = b""
    for field in (Since.EXTERNALLY_GRANTED_ROLES, Since.INTERSERVER_SECRET):
        if revision >= field:
            roles_and_secret += string(await reader.string())
    stage = await reader.varint()
    if stage >= STAGE_QUERY_PLAN:
        raise errors.not_served("a serialized query plan", "Set serialize_query_plan = 0")
    compression = await reader.varint()
    if compression > 1:
        raise WireError(f"a query has the unknown kind of compression {compression}")
    size = limits.max_statement_size
    text = await reader.string(size, "the statement (limits.max_statement_size)")
    parameters: list[Setting] = []
    if revision >= Since.PARAMETERS:
        parameters = await read_settings(reader, size, "a parameter (limits.max_statement_size)")
    return Query(
        query_id,
        client_info,
        kind == _SECONDARY_QUERY,
        settings,
        roles_and_secret,
        stage,
        bool(compression),
        text,
        parameters,
    )


async def read_settings(reader: Reader, room: int, what: str) -> list[Setting]:
    """`room` is for all their names and values together."""
    settings: list[Setting] = []
    while name := await reader.string(min(room, MAX_NAME), what):
        flags = await reader.varint()
        value = await reader.string(room - len(name), what)
        room -= len(name) + len(value)
        settings.append(Setting(name, flags, value))
        within(len(settings), MAX_ITEMS, "a list of settings")
    return settings


async def _read_client_info(reader: Reader, revision: int) -> bytes:
    """Gives it with the mark by which the query log tells that a query came through the proxy."""
    pieces: list[bytes] = []

    async def mark_next_string() -> None:
        reader.copy_to(None)
        pieces.append(string(await reader.string() + _MARK))
        reader.copy_to(pieces.append)

    reader.copy_to(pieces.append)
    kind = await reader.byte()
    if kind not in (_NO_QUERY, _INITIAL_QUERY, _SECONDARY_QUERY):
        raise WireError(f"a query is of the unknown kind {kind}")
    if kind != _NO_QUERY:
        for _ in range(3):  # the first query's user, id and address
            await reader.string()
        if revision >= Since.INITIAL_QUERY_START_TIME:
            await reader.skip(8)
        interface = await reader.byte()
        if interface == _TCP:
            await reader.string()  # the user of its operating system
            await mark_next_string()  # its host
            await reader.string()  # its name
            for _ in range(3):  # its version
                await reader.varint()
        elif interface == _HTTP:
            await reader.byte()  # the method
            await reader.string()  # the user agent
            if revision >= Since.FORWARDED_FOR:
                await reader.string()
            if revision >= Since.REFERER:
                await mark_next_string()
        await _skip_rest_of_client_info(reader, revision, interface)
    reader.copy_to(None)
    return b"".join(pieces)


async def _skip_rest_of_client_info(reader: Reader, revision: int, interface: int) -> None:
    await reader.string()  # the quota key
    if revision >= Since.DISTRIBUTED_DEPTH:
        await reader.varint()
    if interface == _TCP:
        await reader.varint()  # the patch level
    if revision >= Since.OPENTELEMETRY and await reader.byte():
        await reader.skip(16 + 8)  # the ids of the trace and of the span
        await reader.string()
        await reader.byte()
    if revision >= Since.PARALLEL_REPLICAS:
        if await reader.varint():
            raise errors.not_served(
                "reading by parallel replicas", "Set enable_parallel_replicas = 0"
            )
        for _ in range(2):
            await reader.varint()
    if revision >= Since.QUERY_AND_LINE_NUMBERS:
        for _ in range(2):
            await reader.varint()
    if revision >= Since.JWT_IN_INTERSERVER and await reader.byte():
        await reader.string()
