"""The packets that open a connection: each side's Hello, and the client's addendum."""

from __future__ import annotations

from dataclasses import dataclass, field

from hybridproxy.proxy import errors
from hybridproxy.proxy.hosts.gate import Login
from hybridproxy.proxy.native.protocol import (
    NEWEST_REVISION,
    OLDEST_REVISION,
    FromClient,
    FromServer,
    Since,
)
from hybridproxy.proxy.native.query import read_settings
from hybridproxy.proxy.native.wire import MAX_ITEMS, MAX_TEXT, Reader, WireError, string, varint
from hybridproxy.sql.text import decoded

# These stand in the place of the user's name.
_CLUSTER_SECRET = b" INTERSERVER SECRET "
_SSH_KEY = b" SSH KEY AUTHENTICATION "
_TOKEN = b" JWT AUTHENTICATION "
_UNCHUNKED = string(b"notchunked") * 2  # for each direction


@dataclass(frozen=True)
class Hello:
    """The client's."""

    client_name: bytes
    major: int
    minor: int
    revision: int
    database: bytes
    user: bytes
    password: bytes = field(repr=False)

    @property
    def login(self) -> Login:
        if self.user.startswith(_TOKEN):
            return Login("default", None, is_forwarded=False)
        return Login(decoded(self.user), {decoded(self.user)}, is_forwarded=False)

    def encode(self) -> bytes:
        numbers = b"".join(map(varint, (self.major, self.minor, self.revision)))
        account = b"".join(map(string, (self.database, self.user, self.password)))
        return varint(FromClient.HELLO) + string(self.client_name) + numbers + account


@dataclass(frozen=True)
class ServerHello:
    revision: int  # that is agreed on
    display_name: str
    packet: bytes  # for the client


async def read_hello(reader: Reader) -> Hello:
    """Its revision is one that the proxy speaks. Raises ProxyError for what cannot be served."""
    if (kind := await reader.byte()) != FromClient.HELLO:
        raise WireError(f"the first packet is number {kind}, and not Hello")
    name = await reader.string()
    major, minor, revision = [await reader.varint() for _ in range(3)]
    database, user, password = [await reader.string() for _ in range(3)]
    if revision < OLDEST_REVISION:
        raise errors.not_served(
            f"revision {revision} of the native protocol",
            f"Use a client of revision {OLDEST_REVISION} (ClickHouse 20.1) or later",
        )
    if user == _CLUSTER_SECRET:
        advice = "It signs each query, which the proxy rewrites. Use a user and a password"
        raise errors.not_served("a login by a cluster's interserver secret", advice)
    if user.startswith(_SSH_KEY):
        advice = "It signs the revision, which the proxy lowers. Use a password"
        raise errors.not_served("a login by an SSH key", advice)
    return Hello(name, major, minor, min(revision, NEWEST_REVISION), database, user, password)


async def read_addendum(reader: Reader, revision: int) -> bytes:
    """What the client adds once it has the server's Hello, to be passed on."""
    if revision < Since.ADDENDUM:
        return b""
    addendum = string(await reader.string())  # the quota key
    if revision >= Since.CHUNKED_PACKETS:
        for _ in range(2):
            if (await reader.string()).startswith(b"chunked"):
                raise errors.not_served("chunked packets", "Set proto_caps to notchunked")
        addendum += _UNCHUNKED
    if revision >= Since.VERSIONED_PARALLEL_REPLICAS:
        addendum += varint(await reader.varint())
    return addendum


async def read_server_hello(reader: Reader, asked: int) -> ServerHello:
    """After its number."""
    start = string(await reader.string())
    start += varint(await reader.varint()) + varint(await reader.varint())
    offered = min(await reader.varint(), NEWEST_REVISION)
    revision = min(offered, asked)
    pieces = [varint(FromServer.HELLO), start, varint(offered)]
    reader.copy_to(pieces.append)
    if revision >= Since.VERSIONED_PARALLEL_REPLICAS:
        await reader.varint()
    await reader.string()  # the time zone
    display_name = decoded(await reader.string())
    await reader.varint()  # the patch level
    if revision >= Since.CHUNKED_PACKETS:
        reader.copy_to(None)
        if b"chunked" in [await reader.string() for _ in range(2)]:
            advice = "The server demands them. Set its proto_caps to chunked_optional"
            raise errors.not_served("chunked packets", advice)
        pieces.append(_UNCHUNKED)
        reader.copy_to(pieces.append)
    if revision >= Since.PASSWORD_COMPLEXITY_RULES:
        await reader.skip_strings(2 * await reader.length(MAX_ITEMS, "the list of password rules"))
    if revision >= Since.INTERSERVER_SECRET_V2:
        await reader.skip(8)  # a nonce
    if revision >= Since.SERVER_SETTINGS:
        await read_settings(reader, MAX_TEXT, "the server's settings")
    if revision >= Since.QUERY_PLAN_SERIALIZATION:
        await reader.varint()
    if revision >= Since.VERSIONED_CLUSTER_FUNCTIONS:
        await reader.varint()
    reader.copy_to(None)
    return ServerHello(revision, display_name, b"".join(pieces))
