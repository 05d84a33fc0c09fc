"""Requests as bytes on a socket, for what no HTTP library will send or show."""

import contextlib
import gzip
import http.client
import lzma
import socket
import struct
import time
import urllib.parse
import zlib

import brotli
import cramjam
import lz4.block
import lz4.frame
from clickhouse_cityhash.cityhash import CityHash128

from hybridproxy.embedded.node import Reply

FORM = {"Content-Type": "multipart/form-data; boundary=X"}
COMPRESSORS = {  # all but bz2, which the embedded engine is built without
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: bytes(cramjam.zstd.compress(data)),
    "lz4": lz4.frame.compress,
    "snappy": lambda data: bytes(cramjam.snappy.compress(data)),
}
_BLOCK_CODECS = {
    "none": (0x02, bytes),
    "lz4": (0x82, lambda data: lz4.block.compress(data, store_size=False)),
    "zstd": (0x90, COMPRESSORS["zstd"]),
}


def blocks(data, codec="lz4", size=100_000):
    """ClickHouse's own compression, as `decompress=1` expects it."""
    method, compress = _BLOCK_CODECS[codec]
    result = b""
    for start in range(0, len(data), size):
        plain = data[start : start + size]
        packed = compress(plain)
        block = struct.pack("<BII", method, len(packed) + 9, len(plain)) + packed
        result += struct.pack("<QQ", *divmod(CityHash128(block), 2**64)) + block
    return result


def form(**parts):
    """A part whose name starts with `file_` is an external table."""
    body = b""
    for name, value in parts.items():
        table = name.removeprefix("file_")
        disposition = f'name="{table}"' + (f'; filename="{table}"' if table != name else "")
        body += b"--X\r\nContent-Disposition: form-data; %b\r\n\r\n" % disposition.encode()
        body += value + b"\r\n"
    return body + b"--X--\r\n"


def head(method="GET", headers=None, **params):
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    target = f"/?{urllib.parse.urlencode(params)}"
    return f"{method} {target} HTTP/1.1\r\nHost: test\r\n{lines}\r\n".encode()


@contextlib.contextmanager
def connected(endpoint, sending=b""):
    with socket.create_connection(("127.0.0.1", endpoint.port), timeout=60) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.sendall(sending)
        yield client


def reply(client):
    response = http.client.HTTPResponse(client)
    with contextlib.closing(response):
        response.begin()
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Reply(response.status, headers, response.read())


def until_closed(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


def code(answer):
    return int(answer.headers.get("x-clickhouse-exception-code", 0))


def slow(seconds, table=None):
    """A query that says nothing for that long, and can be killed meanwhile."""
    also = f" + (SELECT count() FROM {table})" if table else ""
    rows = f"numbers({int(seconds * 10)})"
    return f"SELECT sum(sleepEachRow(0.1)){also} FROM {rows} SETTINGS max_block_size = 1"


def held_until(path):
    """A query that answers 0 once that file, in its node's folder, has something in it."""
    found = f"sleepEachRow(0.1) + length(file(materialize('{path.name}'), '')) > 0"
    return f"SELECT 0 FROM numbers(3000) WHERE {found} LIMIT 1 SETTINGS max_block_size = 1"


def runs(node, query_id):
    where = f"query_id = '{query_id}' AND NOT is_cancelled"
    return node.sql(f"SELECT count() FROM system.processes WHERE {where}") == "1\n"


def logged(node, columns, query_id):
    """What the query log says of a query that has ended."""
    for _ in range(100):
        node.sql("SYSTEM FLUSH LOGS")
        where = f"query_id = '{query_id}' AND type != 'QueryStart' AND is_initial_query"
        if found := node.sql(f"SELECT {columns} FROM system.query_log WHERE {where}"):
            return found
        time.sleep(0.1)
    raise AssertionError(f"{query_id} is not in the query log")
