"""Clients of the native protocol: a real driver, and packets that are written out by hand."""

import contextlib
import socket
import struct

import clickhouse_driver

REVISION = 54460  # clickhouse-go's
CANCEL, PING, PONG, END_OF_STREAM = b"\x03", b"\x04", b"\x04", b"\x05"
BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"


def driver(endpoint, **options):
    """For a node or a proxy. Use it in a `with`."""
    options = {"send_receive_timeout": 120, **options}
    return clickhouse_driver.Client("127.0.0.1", endpoint.tcp_port, **options)


def number(value):
    low, high = value & 0x7F, value >> 7
    return bytes([low | 0x80]) + number(high) if high else bytes([low])


def text(value):
    raw = value.encode() if isinstance(value, str) else value
    return number(len(raw)) + raw


def hello(user="default", password="", revision=REVISION):
    versions = number(1) + number(1) + number(revision)
    return b"\x00" + text("test") + versions + text("") + text(user) + text(password)


def query(statement, name="test", query_id="", compressed=False, **settings):
    """Without the empty block that must follow it."""
    origin = b"\x01" + text("") + text("") + text("0.0.0.0:0") + bytes(8)
    client = b"\x01" + text("me") + text("here") + text(name) + b"\x01\x01" + number(REVISION)
    rest = text("") + bytes(6)  # quota key, depth, patch level, trace, parallel replicas
    listed = b"".join(text(key) + b"\x00" + text(str(value)) for key, value in settings.items())
    stage = text("") + b"\x02" + bytes([compressed])
    start = b"\x01" + text(query_id) + origin + client + rest
    return start + listed + text("") + stage + text(statement) + text("")


def block(rows=0, **columns):
    """Each column is its type and its bytes."""
    parts = (text(name) + text(kind) + b"\x00" + data for name, (kind, data) in columns.items())
    return BLOCK_INFO + number(len(columns)) + number(rows) + b"".join(parts)


def data(content, table=""):
    return b"\x02" + text(table) + content


def numbers(*values):
    return block(len(values), n=("UInt64", struct.pack(f"<{len(values)}Q", *values)))


END = data(block())


@contextlib.contextmanager
def connected(endpoint, sending=b""):
    with socket.create_connection(("127.0.0.1", endpoint.tcp_port), 120) as client:
        client.sendall(sending)
        yield client


@contextlib.contextmanager
def logged_in(endpoint, **account):
    with connected(endpoint, hello(**account) + text("") + PING) as client:
        until(client, PONG, at_end=True)
        yield client


def until(client, wanted, at_end=False):
    """All that arrives until it holds `wanted`."""
    received = b""
    while not (received.endswith(wanted) if at_end else wanted in received):
        piece = client.recv(2**20)
        assert piece, received[-500:]
        received += piece
    return received


def until_closed(client):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(2**20):
            received += piece
    return received


def say(word):
    """A query whose answer holds `word` twice over, which its own text does not."""
    return query(f"SELECT repeat('{word}', 2)") + END
