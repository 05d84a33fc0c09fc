"""An INSERT reaches the first segment whole, whatever its size, framing and compression."""

import hashlib
import http.client

import pytest

from hybridproxy.embedded.node import wait_until
from tests.server import wire
from tests.server.tables import empty_table
from tests.support.proxy import proxy

STATEMENT = b"INSERT INTO db.notes FORMAT TSV"
ROWS = 40_000
DATA = b"".join(
    b"%d\t%b db.notes\n" % (n, hashlib.md5(b"%d" % n).hexdigest().encode()) for n in range(ROWS)
)
PACKINGS = {
    "plain": (bytes, {}, {}),
    "blocks": (wire.blocks, {"decompress": "1"}, {}),
    **{name: (pack, {}, {"Content-Encoding": name}) for name, pack in wire.COMPRESSORS.items()},
}


@pytest.fixture(scope="module")
def notes(tiered, tmp_path_factory):
    config = empty_table(tiered.initiator, "notes", "(n Int32, note String) ORDER BY n")
    with proxy(config, tmp_path_factory.mktemp("notes")) as started:
        yield started


@pytest.fixture
def stored(tiered, notes):
    tiered.initiator.sql("TRUNCATE db.notes_new")
    return lambda: tiered.initiator.request("SELECT * FROM db.notes_new ORDER BY n").body


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("statement_in", ["url", "body"])
def test_a_long_insert(notes, stored, statement_in, packing):
    pack, params, headers = PACKINGS[packing]
    if statement_in == "url":
        answer = notes.request(pack(DATA), {**params, "query": STATEMENT}, headers)
    else:
        answer = notes.request(pack(STATEMENT + b"\n" + DATA), params, headers)
    assert answer.status == 200, answer.text
    assert stored() == DATA


def test_a_chunked_insert_leaves_the_connection_usable(notes, stored):
    link = http.client.HTTPConnection("127.0.0.1", notes.port)
    link.request("POST", "/", iter([STATEMENT, b"\n", *DATA.splitlines(keepends=True)]))
    assert link.getresponse().read() == b""
    socket = link.sock
    link.request("POST", "/", "SELECT count() FROM db.notes")
    assert link.getresponse().read() == b"%d\n" % ROWS
    assert link.sock is socket
    link.close()
    assert stored() == DATA


def test_a_client_that_expects_100_continue_gets_it(notes, stored):
    headers = {"Expect": "100-continue", "Content-Length": 4}
    with wire.connected(notes, wire.head("POST", headers, query=STATEMENT)) as client:
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"1\ta\n")
        assert wire.reply(client).status == 200
    assert stored() == b"1\ta\n"


@pytest.mark.parametrize("packing", ["gzip", "zstd", "br", "blocks"])
def test_a_compressed_body_that_is_cut_short_stores_nothing(notes, stored, packing):
    pack, params, headers = PACKINGS[packing]
    answer = notes.request(pack(STATEMENT + b"\n" + DATA)[:-3], params, headers)
    assert (answer.status, wire.code(answer)) == (400, 271)
    assert stored() == b""


@pytest.mark.parametrize("framing", ["length", "chunks"])
def test_an_upload_that_breaks_off_stores_nothing(tiered, notes, stored, framing):
    body = STATEMENT + b"\n" + DATA
    if framing == "length":
        headers = {"Content-Length": len(body) + 10}
    else:
        headers, body = {"Transfer-Encoding": "chunked"}, b"%x\r\n%b\r\n" % (len(body), body)
    with wire.connected(notes, wire.head("POST", headers, query_id=framing, async_insert=0) + body):
        wait_until(lambda: wire.runs(tiered.initiator, framing), "the insert to start", 20)
    assert wire.logged(tiered.initiator, "exception_code", framing) != "0\n"
    assert stored() == b""


@pytest.mark.parametrize("params", [{"user": "bi", "password": "wrong"}, {"max_threads": "many"}])
def test_an_early_refusal_reaches_a_client_that_is_still_sending(tiered, notes, stored, params):
    expected = tiered.initiator.request(b"", {**params, "query": STATEMENT})
    answer = notes.request(DATA * 20, {**params, "query": STATEMENT})
    assert (answer.status, wire.code(answer)) == (expected.status, wire.code(expected))
    assert stored() == b""


@pytest.mark.parametrize(
    ("source", "path"),
    [("", "/query/"), ("SELECT * FROM input('n Int32, note String')", "/")],
    ids=["unplanned", "unparsed"],
)
def test_words_in_the_data_are_not_taken_for_sql(notes, stored, source, path):
    data = b"1\tdb.notes FINAL\n2\tnotes AS n SAMPLE 0.1\n"
    statement = f"INSERT INTO db.notes_new {source} FORMAT TSV\n".encode()
    answer = notes.request(statement + data, path=path)
    assert answer.status == 200, answer.text
    assert stored() == data
