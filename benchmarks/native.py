"""What the proxy adds over the native protocol. Needs `nginx`, with its stream module, on PATH.

python -m benchmarks.native

The client writes and reads raw packets, since a driver in Python would take most of the time.
"""

import argparse
import contextlib
import functools
import http.client
import random
import struct

from benchmarks.race import machine, print_table, race
from benchmarks.relay import row
from benchmarks.relay_peers import megabytes, nginx_stream, node_and_proxy
from hybridproxy.proxy.sockets import allow_many_files
from tests.server.wire import blocks
from tests.support import native
from tests.support.native import END, logged_in, query
from tests.support.proxy import NATIVE

PLANNED = "SELECT sum(n) FROM db.numbers"
RIGHT_SUM = 499500
LAST_BLOCK = b"\x01\x00" + native.block()


def read_answer(client, has_rows=True):
    """Gives its size, and its last piece."""
    buffer, size, tail = bytearray(2**20), 0, b""
    while not (tail.endswith(native.END_OF_STREAM) and (LAST_BLOCK in tail or not has_rows)):
        count = client.recv_into(buffer)
        tail = (tail + buffer[max(0, count - 2**14) : count])[-(2**14) :]
        if not count or b"DB::Exception" in tail:
            raise SystemExit(f"A query failed: {tail[-500:]}")
        size += count
    return size, tail


def select_one(client):
    client.sendall(query("SELECT 1") + END)
    read_answer(client)


def download(size, client):
    client.sendall(query(f"SELECT repeat('x', 1022) FROM numbers({size * 1024})") + END)
    assert read_answer(client)[0] > size * 2**20


def megabyte_of_strings(shortest, longest):
    """A block. Its strings are cut from one text, so they compress about as logs do."""
    chance, values, size = random.Random(0), [], 0
    text = chance.randbytes(2**14).hex().encode()
    while size < 2**20:
        start = chance.randrange(len(text) - longest)
        values.append(native.text(text[start : start + chance.randint(shortest, longest)]))
        size += len(values[-1])
    return native.block(len(values), line=("String", b"".join(values)))


def upload(block, size, client, table="db.sink", compressed=False):
    packet, last = (
        native.data(blocks(each, "lz4", 2**20) if compressed else each)
        for each in (block, native.block())
    )
    settings = {"async_insert": 0, "send_profile_events": 0, "network_compression_method": "none"}
    client.sendall(query(f"INSERT INTO {table} VALUES", compressed=compressed, **settings) + last)
    native.until(client, b"\x06String")
    for _ in range(size):
        client.sendall(packet)
    client.sendall(last + native.PING)
    answer = native.until(client, native.END_OF_STREAM + native.PONG, at_end=True)
    assert b"Exception" not in answer, answer


def transfers(node, size):
    """By title. db.sink keeps nothing, so there the network is all that an insert waits for."""
    node.sql("CREATE TABLE db.lines (line String) ORDER BY ()")
    node.sql("SYSTEM STOP MERGES db.lines")
    long, short = megabyte_of_strings(500, 1500), megabyte_of_strings(0, 40)

    def store(client):
        upload(short, size, client, "db.lines")
        node.sql("TRUNCATE TABLE db.lines")

    return {
        "result": functools.partial(download, size),
        "insert, strings of 1 KB": functools.partial(upload, long, size),
        "insert, strings of 1 KB, LZ4": functools.partial(upload, long, size, compressed=True),
        "insert, strings of 20 bytes": functools.partial(upload, short, size),
        "insert, strings of 20 bytes, LZ4": functools.partial(upload, short, size, compressed=True),
        "insert, strings of 20 bytes, into MergeTree": store,
    }


def timed(endpoints, action, rounds, warm_up=1):
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, endpoint in endpoints.items():
            client = stack.enter_context(logged_in(endpoint))
            contenders[name] = lambda _, client=client: action(client)
        return race(contenders, rounds, warm_up=warm_up)


def planned(hybrid, rounds):
    web = http.client.HTTPConnection("127.0.0.1", hybrid.port)

    def over_http(_):
        web.request("POST", "/", PLANNED)
        assert int(web.getresponse().read()) == RIGHT_SUM

    def over_native(_):
        client.sendall(query(PLANNED) + END)
        assert struct.pack("<Q", RIGHT_SUM) in read_answer(client)[1]

    with contextlib.closing(web), logged_in(hybrid) as client:
        return race({"HTTP": over_http, "proxy": over_native}, rounds, warm_up=5)


def idle_megabytes(hybrid, count):
    before = megabytes(hybrid.pid, "VmRSS")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            select_one(stack.enter_context(logged_in(hybrid)))
        return megabytes(hybrid.pid, "VmRSS") - before


def verdict(is_met):
    return "met" if is_met else "MISSED"


def measure(size, rounds, connections):
    with node_and_proxy(**NATIVE) as (node, hybrid), nginx_stream(node) as peer:
        ends = {"direct": node, "nginx": peer, "proxy": hybrid}
        small = timed(ends, select_one, 200 * rounds, warm_up=20)
        added = 1000 * (small["proxy"] - small["direct"])
        figures = [f"{1000 * seconds:.2f}" for seconds in small.values()]
        rows = [["`SELECT 1`, ms", *figures, f"{added:.2f} more", "at most 1", verdict(added <= 1)]]
        for title, action in transfers(node, size).items():
            rows.append(row(f"{size} MB {title}, s", timed(ends, action, rounds), 1, "nginx", 1.5))
        peak = megabytes(hybrid.pid, "VmHWM")
        rows.append(
            ["Peak resident MB", "", "", f"{peak:.0f}", "", "under 150", verdict(peak < 150)]
        )
        title, _, ours, *rest = row(
            "Planned query, ms", planned(hybrid, 40 * rounds), 1000, "HTTP", 1
        )
        rows.append([title, "", "", ours, *rest])
        idle = idle_megabytes(hybrid, connections)
        title = f"{connections:,} idle connections, MB"
        rows.append([title, "", "", f"{idle:.0f}", "", "under 100", verdict(idle < 100)])
    return ends, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--connections", type=int, default=1000)
    options = parser.parse_args()
    allow_many_files()
    ends, rows = measure(options.megabytes, options.rounds, options.connections)
    print(machine(), end="\n\n")
    print_table(["", *ends, "Ratio", "Target", ""], rows)
    raise SystemExit(any(each[-1] != "met" for each in rows))


if __name__ == "__main__":
    main()
