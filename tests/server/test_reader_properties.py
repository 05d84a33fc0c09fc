"""Any bytes, in any chunking, are relayed intact or refused cleanly."""

import asyncio
import bz2
import hashlib
import itertools
import re
import socket
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybridproxy.proxy.errors import ProxyError
from hybridproxy.proxy.http import decoding, forms
from hybridproxy.proxy.http.parser import RequestParser
from hybridproxy.proxy.upstream import framing
from tests.server import wire
from tests.server.tables import empty_table
from tests.support.proxy import proxy

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
TRICKY = [b"\r\n", b"0\r\n\r\n", b"--X", b"db.bytes", b"\0", b"\xff", b"'", b"x" * 100_000]
payloads = st.lists(st.binary(max_size=40) | st.sampled_from(TRICKY), max_size=12).map(b"".join)
cuts = st.lists(st.floats(0, 1), max_size=6)
packings = st.sampled_from(["", "blocks", *wire.COMPRESSORS])


def cut(data, fractions):
    at = sorted({0, len(data), *(int(fraction * len(data)) for fraction in fractions)})
    return [data[start:end] for start, end in itertools.pairwise(at)]


def in_chunks(data, fractions):
    return b"".join(b"%X\r\n%b\r\n" % (len(c), c) for c in cut(data, fractions)) + b"0\r\n\r\n"


def pack(data, packing):
    return {"": bytes, "blocks": wire.blocks, "bz2": bz2.compress, **wire.COMPRESSORS}[packing](
        data
    )


def send(client, data, fractions):
    for piece in cut(data, fractions):
        client.sendall(piece)
        time.sleep(0.001)


@pytest.fixture(scope="module")
def reader(tiered, tmp_path_factory):
    config = empty_table(tiered.initiator, "bytes", "(b String, n Int8) ENGINE = Memory")
    config["limits"] = {"max_statement_size": "150KB", "slow_client_timeout": "20s"}
    with proxy(config, tmp_path_factory.mktemp("reader")) as started:
        yield started
        assert "Traceback" not in started.log.read_text()


@settings(seeded, max_examples=120)
@given(
    payloads,
    packings,
    st.none() | cuts,
    cuts,
    st.booleans(),
    st.sampled_from(["bytes", "bytes_new"]),
)
def test_a_body_arrives_intact(tiered, reader, payload, packing, chunks, packets, in_url, table):
    statement, payload = f"INSERT INTO db.{table} (b) FORMAT RawBLOB", b"<" + payload
    params = {"async_insert": 0} | ({"query": statement} if in_url else {})
    body = pack(payload if in_url else statement.encode() + b"\n" + payload, packing)
    headers = {"Content-Encoding": packing} if packing in wire.COMPRESSORS else {}
    params |= {"decompress": 1} if packing == "blocks" else {}
    if chunks is None:
        headers["Content-Length"] = len(body)
    else:
        headers["Transfer-Encoding"], body = "chunked", in_chunks(body, chunks)

    tiered.initiator.sql("TRUNCATE db.bytes_new")
    with wire.connected(reader) as client:
        send(client, wire.head("POST", headers, **params) + body, packets)
        answer = wire.reply(client)
    assert answer.status == 200, answer.text
    stored = tiered.initiator.sql("SELECT lower(hex(MD5(b))) FROM db.bytes_new")
    assert stored == hashlib.md5(payload).hexdigest() + "\n"


_QUERY = b"SELECT count() FROM db.bytes"
VALID = [
    wire.head(query=_QUERY),
    wire.head("POST", {"Content-Length": len(_QUERY)}) + _QUERY,
    wire.head("POST", {"Transfer-Encoding": "chunked"}) + in_chunks(_QUERY, [0.5]),
    wire.head("POST", {**wire.FORM, "Transfer-Encoding": "chunked"})
    + in_chunks(wire.form(query=_QUERY), []),
]


@st.composite
def damaged_requests(draw):
    request = draw(st.sampled_from(VALID))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(request)))
        junk = draw(st.binary(max_size=4) | st.sampled_from([b"\r\n", b":", b"%", b" ", b"-1"]))
        request = request[:at] + junk + request[at + draw(st.integers(0, 4)) :]
    return request


@settings(seeded, max_examples=300)
@given(damaged_requests() | st.binary(min_size=1), cuts)
def test_anything_else_is_answered_or_refused_cleanly(reader, sent, packets):
    with wire.connected(reader) as client:
        try:
            # What follows ends any request that is still open, and then the connection.
            send(client, sent + b"\0" * 300, packets)
            client.settimeout(0.2 if re.search(rb"Length: *\d{3}|\n\w{3,}[\r;]", sent) else 10)
            received = wire.until_closed(client)
        except ConnectionError:
            return  # it had closed before the rest was sent
        except TimeoutError:
            assert client.gettimeout() < 1, "it hangs, though no long body was announced"
            client.shutdown(socket.SHUT_WR)
            return
    assert re.match(rb"HTTP/1\.[01] \d{3} ", received) and b"internal error" not in received
    for status, rest in re.findall(rb"HTTP/1\.[01] (\d{3}) (.*?)\r\n\r\n", received, re.DOTALL):
        assert status in (b"200", b"501") or b"X-ClickHouse-Exception-Code" in rest


def decode(pieces, packing):
    async def source():
        for piece in pieces:
            yield piece

    async def collect():
        native = packing == "blocks"
        return [p async for p in decoding.decode(source(), "" if native else packing, native)]

    return asyncio.run(collect())


@settings(seeded, max_examples=200)
@given(payloads, packings, cuts)
def test_decompression_in_any_pieces(payload, packing, fractions):
    assert b"".join(decode(cut(pack(payload, packing), fractions), packing)) == payload


@pytest.mark.parametrize("packing", ["blocks", "bz2", *wire.COMPRESSORS])
def test_decompression_takes_small_steps_and_notices_a_cut(packing):
    packed = pack(bytes(2**23), packing)
    pieces = decode([packed], packing)
    assert sum(map(len, pieces)) == 2**23 and max(map(len, pieces)) <= 2**21
    with pytest.raises(ProxyError, match="ends too early"):
        decode([packed[:-2]], packing)


@seeded
@given(st.lists(payloads, max_size=4))
def test_forms_survive_a_round_trip(contents):
    parts = [part for content in contents for part in forms.query_parts(content)]
    content_type, pieces = forms.build(parts)
    assert forms.parse(content_type.decode(), b"".join(pieces)) == parts


@settings(seeded, max_examples=300)
@given(payloads, cuts, cuts)
def test_a_chunked_response_ends_exactly_at_its_end(payload, chunks, packets):
    body = framing.Chunks(keep_content=True)
    *before, last = cut(in_chunks(payload, chunks), packets)
    assert not any(map(body.ends_in, before))
    assert body.ends_in(last) and body.content == payload


@settings(seeded, max_examples=100)
@given(payloads, st.booleans(), st.booleans(), cuts)
def test_pipelined_requests_keep_their_bodies(payload, chunked, offers_http2, packets):
    headers = {"Connection": "Upgrade", "Upgrade": "h2c"} if offers_http2 else {}
    headers |= {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": len(payload)}
    body = in_chunks(payload, [0.5])[:-2] + b"Trailing: 1\r\n\r\n" if chunked else payload
    parser = RequestParser()
    for piece in cut((wire.head("POST", headers, a="b") + body) * 3, packets):
        parser.feed(piece, 1000)
    found = [(m.target, m.take_all(), m.ended, m.error, m.headers[-1][0]) for m in parser.queue]
    assert found == [(b"/?a=b", payload, True, None, list(headers)[-1].encode())] * 3


def test_a_long_pipeline_is_answered_in_order(reader):
    sent = b"".join(wire.head(query=f"SELECT 'n{n}.'") for n in range(40))
    last = "GET http://test?query=SELECT+'né.' HTTP/1.0\r\n\r\n".encode()
    with wire.connected(reader, sent + last) as client:
        found = re.findall(r"n(\w+)\.\n", wire.until_closed(client).decode())
    assert found == [*map(str, range(40)), "é"]


@settings(seeded, max_examples=100)
@given(cuts)
def test_only_the_url_has_its_utf8_quoted(packets):
    parser = RequestParser()
    for piece in cut(
        "POST /?q=é HTTP/1.1\r\nKey: é\r\nContent-Length: 2\r\n\r\né".encode(), packets
    ):
        parser.feed(piece, 1000)
    [message] = parser.queue
    found = message.target, message.headers[0][1].decode(), message.take_all().decode()
    assert found == (b"/?q=%C3%A9", "é", "é")
