"""What the proxy adds to a query that it only relays. Needs `nginx` and `wrk` on PATH.

python -m benchmarks.relay
"""

import argparse
import contextlib
import http.client
import statistics

from benchmarks.race import machine, print_table, race
from benchmarks.relay_peers import megabytes, nginx, node_and_proxy, wrk

MEGABYTE = (b"x" * 1023 + b"\n") * 1024


def select_one(connection, _):
    connection.request("POST", "/", b"SELECT 1")
    assert connection.getresponse().read() == b"1\n"


def download(connection, size):
    connection.request("POST", "/", f"SELECT repeat('x', 1023) FROM numbers({size * 1024})")
    reply, buffer = connection.getresponse(), bytearray(2**20)
    assert sum(iter(lambda: reply.readinto(buffer), 0)) == size * 2**20


def upload(connection, size):
    connection.request("POST", "/", iter([b"INSERT INTO db.sink FORMAT TSV\n", *[MEGABYTE] * size]))
    reply = connection.getresponse()
    assert (reply.status, reply.read()) == (200, b"")
    assert f'"written_rows":"{size * 1024}"' in reply.getheader("X-ClickHouse-Summary")


def timed(endpoints, action, size, rounds, warm_up=1):
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, endpoint in endpoints.items():
            connection = http.client.HTTPConnection("127.0.0.1", endpoint.port)
            stack.callback(connection.close)
            contenders[name] = lambda _, connection=connection: action(connection, size)
        return race(contenders, rounds, warm_up=warm_up)


def throughput(endpoints, rounds):
    rates = {name: [] for name in endpoints}
    for _ in range(rounds):
        for name, endpoint in endpoints.items():
            rate, failures = wrk(f"{endpoint.url}/?query=SELECT+1", connections=16, seconds=2)
            if failures:
                raise SystemExit(f"{failures} requests failed through {name}")
            rates[name].append(rate)
    return {name: statistics.median(found) for name, found in rates.items()}


def row(title, results, scale, peer, bound, at_least=False):
    ratio = results["proxy"] / results[peer]
    met = ratio >= bound if at_least else ratio <= bound
    target = f"{'at least' if at_least else 'at most'} {bound}"
    figures = [f"{value * scale:,.{0 if at_least else 2}f}" for value in results.values()]
    return [title, *figures, f"{ratio:.2f} of {peer}", target, "met" if met else "MISSED"]


def beside_peers(size, rounds):
    with node_and_proxy() as (node, hybrid), nginx(node) as peer:
        ends = {"direct": node, "nginx": peer, "proxy": hybrid}
        small = timed(ends, select_one, 0, 400 * rounds, warm_up=100)
        rows = [
            row("`SELECT 1`, median ms", small, 1000, "direct", 1.4),
            row("16 connections, queries/s", throughput(ends, rounds), 1, "direct", 0.85, True),
            row(f"{size} MB result, s", timed(ends, download, size, rounds), 1, "nginx", 1.5),
            row(f"{size} MB insert, s", timed(ends, upload, size, rounds), 1, "nginx", 1.5),
        ]
        peak = megabytes(hybrid.pid, "VmHWM")
    met = "met" if peak < 150 else "MISSED"
    rows.append(["Peak resident MB", "", "", f"{peak:.0f}", "", "under 150", met])
    return ends, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=1024)
    options = parser.parse_args()
    ends, rows = beside_peers(options.megabytes, options.rounds)
    print(machine(), end="\n\n")
    print_table(["", *ends, "Ratio", "Target", ""], rows)
    raise SystemExit(any(each[-1] != "met" for each in rows))


if __name__ == "__main__":
    main()
