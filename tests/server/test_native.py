"""The native front end on a small table: sessions, the order of packets, and bad bytes."""

import asyncio
import random
import struct

import pytest
from clickhouse_driver import errors

from hybridproxy.config.server import Limits
from hybridproxy.embedded.node import wait_until
from hybridproxy.proxy import frames
from hybridproxy.proxy.native.handshake import read_hello
from hybridproxy.proxy.native.link import Link
from hybridproxy.proxy.native.ports import NativeAddress
from hybridproxy.proxy.native.query import read_query
from hybridproxy.proxy.native.wire import WireError, reader_of
from hybridproxy.proxy.upstream.replica import Replica
from tests.server import wire
from tests.server.tables import SUM, config
from tests.support import native
from tests.support.native import CANCEL, END, PING, data, driver, logged_in, numbers, query, say
from tests.support.proxy import NATIVE, proxy
from tests.support.query_log import flush_log

RIGHT = [(499500,)]
PLANNED = b"numbers_old"  # what a routed query has in its text
LONG = "SELECT n, toString(number) FROM db.numbers, numbers(200) AS more"  # it is piped


@pytest.fixture(scope="module")
def _served(_pair, tmp_path_factory):
    keys = config(_pair[0], limits={"max_external_size": "8MiB"}, **NATIVE)
    if _pair[0].process is None:
        _pair[0].start()
    with proxy(keys, tmp_path_factory.mktemp("native")) as started:
        yield started


@pytest.fixture
def served(pair, _served):
    yield _served
    wait_until(lambda: _served.metric("hybridproxy_running_queries") == 0, "no query to run")
    assert '"level": "error"' not in _served.log.read_text()


def code_of(client, statement, *rows, **options):
    with pytest.raises(errors.ServerException) as caught:
        client.execute(statement, *rows, **options)
    return caught.value.code


def texts_logged(node, query_id):
    flush_log(node)
    return node.sql(f"SELECT query FROM system.query_log WHERE query_id = '{query_id}'").encode()


@pytest.mark.parametrize("compression", [False, "lz4", "zstd"])
def test_short_and_long_answers_follow_each_other(served, pair, compression):
    totals = "SELECT n % 3 AS k, count() FROM db.numbers GROUP BY k WITH TOTALS ORDER BY k"
    options = {"compression": compression, "settings": {"extremes": 1}}
    with driver(served, **options) as ours, driver(pair[0], **options) as direct:
        for statement in (SUM, f"{LONG} ORDER BY ALL", totals, SUM):
            assert ours.execute(statement) == direct.execute(statement)
            assert ours.last_query.profile_info.rows == direct.last_query.profile_info.rows
            assert ours.last_query.progress.rows > 0


@pytest.mark.parametrize("revision", [54429, 54441, 54453, 54458, 54464])
def test_older_clients(served, revision):
    with driver(served, client_revision=revision) as client:
        assert client.execute(SUM) == RIGHT
        assert len(client.execute(LONG)) == 200_000
        assert client.execute(SUM) == RIGHT


def test_a_long_answer_stops_counting_at_its_end_or_its_error(served):
    late_error = "SELECT throwIf(number = 900000) FROM numbers(1000000)"
    for compressed in (False, True):
        for statement, end in ((LONG, b"\x05"), (late_error, b"throwIf")):
            last = data(frames.pack(native.block())) if compressed else END
            with logged_in(served) as client:
                client.sendall(query(statement, compressed=compressed) + last)
                native.until(client, end)
                client.setblocking(False)

                def has_ended(client=client):
                    try:
                        while client.recv(2**20):
                            pass
                    except BlockingIOError:
                        return served.metric("hybridproxy_running_queries") == 0
                    pytest.fail("the connection was closed")

                wait_until(has_ended, "the query to end")


def test_the_connection_is_a_session(served):
    with driver(served) as client:
        client.execute("USE db")
        assert client.execute("SELECT sum(n) FROM numbers") == RIGHT
        client.execute("SET aggregate_functions_null_for_empty = 1")
        assert client.execute("SELECT sum(n) FROM numbers WHERE n % 2 = 2") == [(None,)]
        client.execute("SET param_table = 'numbers'")
        assert client.execute("SELECT sum(n) FROM {table:Identifier}") == RIGHT
        client.execute("CREATE TEMPORARY TABLE numbers (n UInt8)")
        assert client.execute("SELECT count() FROM numbers") == [(0,)]


def test_parameters_prune_and_external_tables_hide(served, pair):
    with driver(served, database="db", settings={"server_side_params": True}) as client:
        statement = (
            "SELECT count(), {word:String} FROM {table:Identifier} WHERE n >= {least:UInt64}"
        )
        values = {"word": "it's\t\\", "table": "numbers", "least": 900}
        assert client.execute(statement, values, query_id="pruned") == [(100, "it's\t\\")]
        assert b"numbers_new" in texts_logged(pair[0], "pruned")
        assert PLANNED not in texts_logged(pair[0], "pruned")
        rows = [(n,) for n in range(300_000)]  # more than is kept in memory
        table = {"name": "numbers", "structure": [("n", "UInt64")], "data": rows}
        both = "SELECT (SELECT count() FROM numbers), count() FROM db.numbers WHERE n IN numbers"
        assert client.execute(both, external_tables=[table]) == [(300_000, 1000)]


def test_inserts_go_to_the_first_segment(served, pair):
    added = "SELECT n FROM db.numbers WHERE n >= 5000 ORDER BY n"
    with driver(served, settings={"async_insert": 0}) as client:
        client.execute("INSERT INTO db.numbers VALUES", [(5000,)])
        client.execute(
            "INSERT INTO db.numbers SELECT n + 1 FROM input('n UInt64') FORMAT Native", [(5000,)]
        )
        client.execute("INSERT INTO db.numbers SELECT max(n) + 1 FROM db.numbers")
        found = client.execute(added)
    pair[0].sql("ALTER TABLE db.numbers_new DELETE WHERE n >= 5000", mutations_sync="1")
    assert found == [(5000,), (5001,), (5002,)]


def test_profile_events_reach_the_client(served):
    with logged_in(served) as client:
        client.sendall(query(SUM) + END + say("end"))
        answer = native.until(client, b"endend")
    assert b"SelectedRows" in answer


@pytest.mark.parametrize("name", ["test", "another"])
@pytest.mark.parametrize("before", ["table", "rows", "cancel", "long answer", "error"])
def test_a_query_that_is_sent_ahead_of_time_is_routed(served, pair, before, name):
    insert = query("INSERT INTO FUNCTION null('n UInt64') VALUES") + END + data(numbers(1, 2))
    first = {
        "table": query("SELECT count() FROM t") + data(numbers(1, 2), "t") + END,
        "rows": insert + END,
        "cancel": insert + CANCEL,
        "long answer": query(LONG) + END,
        "error": query("SELEC") + data(numbers(1), "t") + END,
    }[before]
    query_id = f"ahead-{before}-{name}"
    with logged_in(served) as client:
        client.sendall(first + query(SUM, name, query_id) + END + say("end"))
        assert struct.pack("<Q", 499500) in native.until(client, b"endend")[-20_000:]
    assert PLANNED in texts_logged(pair[0], query_id)


@pytest.mark.parametrize("end", ["block", "cancel"])
def test_a_query_behind_long_compressed_rows_is_routed(served, pair, end):
    table, query_id = f"db.framed_{end}", f"behind-frames-{end}"
    pair[0].sql(f"CREATE TABLE {table} (n UInt64) ORDER BY n")
    block, last = numbers(*range(20_000)), data(frames.pack(native.block()))
    pieces = [frames.pack(block[at : at + 30]) for at in range(2**17, len(block), 30)]
    assert {piece[0] for piece in pieces} & {2, 3, 4, 7}  # their checksums start like packets
    rows = data(b"".join([frames.pack(block[: 2**17]), *pieces]))
    insert = query(f"INSERT INTO {table} VALUES", compressed=True, async_insert=0) + last
    with logged_in(served) as client:
        client.sendall(insert + rows * 3 + {"block": last, "cancel": CANCEL}[end])
        client.sendall(query(SUM, query_id=query_id) + END + say("end"))
        assert struct.pack("<Q", 499500) in native.until(client, b"endend")
    assert PLANNED in texts_logged(pair[0], query_id)
    assert pair[0].sql(f"SELECT count() FROM {table}") == {"block": "60000\n", "cancel": "0\n"}[end]


def test_rows_that_look_like_packets_are_rows(served, pair):
    pair[0].sql("CREATE TABLE db.lookalikes (s String) ORDER BY ()")
    value = END + query(SUM) + END + CANCEL + b"\x01\x00" + native.block() + b"\x05"
    with driver(served, settings={"strings_as_bytes": True}) as client:
        client.execute("INSERT INTO db.lookalikes VALUES", [(value,)] * 20_000)
        assert client.execute("SELECT s FROM db.lookalikes") == [(value,)] * 20_000
        assert client.execute(SUM) == RIGHT


def test_an_insert_that_fails_in_mid_block_keeps_its_connection(served, pair):
    pair[0].sql("CREATE TABLE db.picky (n UInt64, CONSTRAINT c CHECK n > 0) ORDER BY n")
    eager = {"min_insert_block_size_rows": 1, "async_insert": 0, "max_insert_threads": 1}
    second = data(numbers(*range(1, 1000)))
    with logged_in(served) as client:
        client.sendall(query("SET max_threads = 3") + END)
        client.sendall(query("INSERT INTO db.picky VALUES", **eager) + END)
        native.until(client, b"UInt64")
        client.sendall(data(numbers(0)) + second[:4000])
        for _ in range(300):  # whenever the error comes, the client is in the middle of a block
            client.sendall(second[4000:] + second[:4000])
        client.sendall(second[4000:] + END)
        client.sendall(query("SELECT repeat(toString(getSetting('max_threads')), 9)") + END)
        assert b"Constraint `c`" in native.until(client, b"3" * 9)


def test_states_pass_when_they_are_compressed(served, pair):
    node, kind = pair[0], "AggregateFunction(uniqExact, UInt64)"
    node.sql(f"CREATE TABLE db.states (u {kind}) ORDER BY ()")
    state = node.request("SELECT uniqExactState(number) FROM numbers(900) FORMAT RowBinary").body
    block = native.block(1, u=(kind, state))
    # Some of these frames have a checksum that starts like a packet.
    pieces = [frames.pack(block[at : at + 7]) for at in range(0, len(block), 7)]
    assert {piece[0] for piece in pieces} >= {2, 3}
    last = data(frames.pack(native.block()))
    insert = "INSERT INTO db.states VALUES"
    with logged_in(served) as client:
        client.sendall(query(insert, compressed=True) + last + data(b"".join(pieces)) * 2 + last)
        client.sendall(say("end"))
        assert b"Exception" not in native.until(client, b"endend")
        client.sendall(query(insert) + END + data(block) + END)
        assert b"Turn compression on" in native.until_closed(client)
    assert node.sql("SELECT count(), uniqExactMerge(u) FROM db.states") == "2\t900\n"


@pytest.mark.parametrize("statement", [wire.slow(60, "db.numbers"), "SELECT * FROM system.numbers"])
def test_cancel_and_leaving_stop_the_query(served, pair, statement):
    query_id = f"stopped-{len(statement)}"
    for leaves in (False, True):
        with logged_in(served) as client:
            client.sendall(query(statement, query_id=query_id) + END)
            wait_until(lambda: wire.runs(pair[0], query_id), "the query to start")
            if not leaves:
                client.sendall(CANCEL + say("end"))
                tail = b""
                while b"endend" not in tail:
                    piece = client.recv(2**20)
                    assert piece
                    tail = tail[-10:] + piece
        wait_until(lambda: not wire.runs(pair[0], query_id), "the query to stop", 30)


async def abandoned(node, setting, statement):
    """A link whose session has that setting, and whose query was dropped midway."""
    address = NativeAddress(f"tcp://127.0.0.1:{node.tcp_port}", None)
    hello = await read_hello(reader_of(native.hello()))
    link = await Link.open(Replica(node.url, None), address, hello)
    link.write(native.text("") + query(f"SET {setting}") + END)
    await link.reader.skip_past(native.END_OF_STREAM)
    running = query(statement, partial_result_on_first_cancel=1)
    link.write(running + END)
    await link.reader.skip(20)
    link.abandon(await read_query(reader_of(running[1:]), native.REVISION, Limits()))
    return link


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT uniqState(number) FROM system.numbers GROUP BY number % 2",
        "SELECT toString(number)::Dynamic FROM system.numbers",
        "SELEC",
    ],
)
def test_an_answer_can_be_dropped_midway_and_the_session_kept(pair, statement):
    """As the proxy does when a premise of the route fails."""

    async def drop():
        link = await abandoned(pair[0], "max_threads = 3", statement)
        await link.ready()
        await link.ping()
        link.write(query("SELECT throwIf(getSetting('max_threads') = 3, 'it is kept')") + END)
        await link.reader.skip_past(b"DB::Exception: it is kept")
        link.close()

    asyncio.run(asyncio.wait_for(drop(), 120))


def test_a_link_is_closed_if_the_end_of_a_dropped_answer_never_comes(pair, monkeypatch):
    monkeypatch.setattr("hybridproxy.proxy.native.link._AFTER_ERROR_SECONDS", 0.05)

    async def drop():
        link = await abandoned(pair[0], "max_query_size = 20", "SELECT 1")
        with pytest.raises(WireError, match="cannot be found"):
            await link.ready()
        assert link.closed

    asyncio.run(asyncio.wait_for(drop(), 120))


def test_no_answer_follows_one_that_was_cut_short(served):
    """Each of its blocks ends as an answer does, and the next query is sent ahead of time."""
    looks_ended = "".join(f"{byte:02x}" for byte in b"\x01\x00" + native.block() + b"\x05")
    statement = (
        f"SELECT concat(repeat('x', 400000), unhex('{looks_ended}')) FROM system.numbers "
        "WHERE NOT sleepEachRow(0.1)"
    )
    with logged_in(served) as client:
        client.sendall(query(statement, max_block_size=1) + END)
        client.sendall(say("end"))
        assert b"endend" not in native.until_closed(client)


def test_a_cancelled_answer_reaches_the_client_to_its_end(served):
    """Each of its pieces ends in the number of EndOfStream."""
    endless = query("SELECT repeat('\\x05', 1000) FROM system.numbers", max_block_size=20_000)
    with logged_in(served) as client:
        client.sendall(endless + END)
        native.until(client, b"\x05" * 1000)
        client.sendall(CANCEL + say("end"))
        tail = b""
        while b"endend" not in tail:
            piece = client.recv(2**20)
            assert piece
            tail = tail[-(2**16) :] + piece
    next_header = b"\x01\x00" + native.BLOCK_INFO + b"\x01\x00" + native.text("repeat('end', 2)")
    assert native.END_OF_STREAM + next_header in tail and b"_hp_" not in tail


def test_errors_leave_the_connection_usable(served):
    with logged_in(served) as client:
        for statement, said in [
            ("SELEC 1", b"Syntax error"),
            ("SELECT nothing FROM db.numbers", b"Unknown expression identifier"),
            ("SELECT throwIf(number = 900000) FROM numbers(1000000)", b"throwIf"),
            ("TRUNCATE TABLE db.numbers", b"Nothing was done"),
        ]:
            client.sendall(query(statement) + END + say("end"))
            assert said in native.until(client, b"endend")
            client.sendall(PING)
            native.until(client, native.PONG, at_end=True)


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (native.hello(revision=54428), b"revision 54428"),
        (native.hello(" INTERSERVER SECRET "), b"interserver secret"),
        (native.hello(" SSH KEY AUTHENTICATION me"), b"SSH key"),
        (native.hello(revision=54470) + b"\x00" + native.text("chunked") * 2, b"chunked packets"),
        (native.hello("default", "wrong"), b"Authentication failed"),
        (b"\x00" + native.number(2**40), b"the limit is 65,536"),
        (b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.0 400"),
    ],
    ids=range(7),
)
def test_what_cannot_be_served_is_refused_by_name(served, sent, said):
    with native.connected(served, sent) as client:
        assert said in native.until_closed(client)


HUGE = native.number(2**40)
READ = query("SELECT 1")


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (query("")[:-2] + HUGE, b"limits.max_statement_size"),
        (query("", a="x" * 2**21), b"limits.max_header_size"),
        (READ + b"\x02" + HUGE, b"a name has"),
        (READ + data(native.BLOCK_INFO + HUGE), b"list of columns"),
        (READ + data(native.BLOCK_INFO + b"\x01" + HUGE), b"a block has"),
        (READ + data(native.block(1, s=("String", HUGE))), b"a string has"),
        (READ + data(native.block(1, a=("Array(UInt8)", b"\xff" * 8))), b"of arrays"),
        (READ + data(native.block(9 * 2**20, b=("UInt8", bytes(9 * 2**20)))), b"max_external_size"),
        (query("", compressed=True) + data(bytes(16) + b"\x82" + b"\xff" * 8), b"frame is"),
        (READ + READ, b"not by a block"),
        (END, b"no INSERT"),
        (native.hello(), b"packet 0"),
        (b"\x81\x00", b"packet 129"),
    ],
    ids=range(13),
)
def test_a_bad_packet_closes_its_connection_at_once(served, sent, said):
    with logged_in(served) as client:
        client.sendall(sent)
        assert said in native.until_closed(client)


def test_damaged_packets_take_only_their_own_connection_down(served):
    whole = query("SELECT count() FROM t") + data(numbers(1, 2, 3), "t") + END + PING
    chance = random.Random(22)
    with driver(served) as bystander:
        bystander.execute("SET max_threads = 3")
        for _ in range(40):
            damaged = bytearray(whole)
            for _ in range(chance.randint(1, 4)):
                damaged[chance.randrange(len(damaged))] = chance.randrange(256)
            with logged_in(served) as client:
                client.sendall(damaged)
                client.shutdown(1)
                native.until_closed(client)
        assert bystander.execute(f"{SUM} WHERE getSetting('max_threads') = 3") == RIGHT
