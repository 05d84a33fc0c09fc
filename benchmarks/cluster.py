"""On two shards of two replicas: which servers an export reads, and what an idle proxy costs.

python -m benchmarks.cluster [--rows N]
It needs what `make test-cluster` needs.
"""

import argparse
import json
import time

import psutil

from benchmarks.peers import scratch
from benchmarks.race import machine, print_table
from tests.cluster.replicated import Replicated
from tests.cluster.servers import cluster
from tests.support.proxy import proxy

SETTLE_SECONDS, IDLE_SECONDS = 3, 16  # a proxy looks for replicas every 15
_EXPORTS = "is_initial_query AND query LIKE '%AS _hp_row %' AND query NOT LIKE '%query_log%'"
_LOGGED = (
    "SELECT initial_query_id, is_initial_query, ProfileEvents['SelectedRows'], "
    "toUnixTimestamp64Milli(query_start_time_microseconds), "
    "toUnixTimestamp64Milli(event_time_microseconds) "
    "FROM system.query_log WHERE type = 'QueryFinish' AND initial_query_id IN {} "
    "FORMAT JSONCompactEachRow SETTINGS output_format_json_quote_64bit_integers = 0"
)


def export(nodes, rows):
    """From each server's query log: the rows that it read for the export, and when."""
    table = Replicated(nodes, "big", cluster="main").create()
    table.fill(
        f"SELECT toDate('2025-01-01') + number % 90, number, hex(number) FROM numbers({rows})"
    )
    started = time.monotonic()
    table.sql(f"SELECT * FROM {table.name} ORDER BY day, id FORMAT Null")
    read = time.monotonic() - started
    started = time.monotonic()
    table.move("2025-04-01")
    moved = time.monotonic() - started
    table.assert_right_everywhere()
    table.flush_log()
    listed = f"SELECT query_id FROM system.query_log WHERE type = 'QueryFinish' AND {_EXPORTS}"
    ids = " ".join(table.on_each(listed)).split()
    logs = [list(map(json.loads, log.splitlines())) for log in table.on_each(_LOGGED.format(ids))]
    stored = list(map(int, table.on_each(f"SELECT count() FROM {table.local}")))
    table.drop()
    return stored, logs, read, moved


def rows_read(logs):
    """By server. The initiator's figure includes what the other shard sent it."""
    sent = sum(rows for log in logs for _, is_initial, rows, *_ in log if not is_initial)
    return [
        sum(rows for _, _, rows, *_ in log) - (sent if any(each[1] for each in log) else 0)
        for log in logs
    ]


def side_by_side(logs):
    """When the other shard began and ended, as shares of the initiator's statements."""
    entries = [each for log in logs for each in log]
    spans = {query: (began, ended) for query, is_initial, _, began, ended in entries if is_initial}
    whole = sum(ended - began for began, ended in spans.values())
    remote = [
        (spans[query][0], *times) for query, is_initial, _, *times in entries if not is_initial
    ]
    return [sum(each[at] - each[0] for each in remote) / whole for at in (1, 2)]


def idle(nodes, servers):
    """The proxy's share of a core, and the queries a second on all servers together."""
    table = Replicated(nodes, f"idle{servers}", cluster="main" if servers == 4 else "").create()
    if servers == 1:
        nodes[1].sql(f"DROP TABLE {table.local} SYNC")
    table.add("SELECT toDate('2025-01-01') + number, number, '' FROM numbers(90)")
    table.move("2025-02-01")
    table.trim()
    config = table.config()
    del config["trim_grace"]
    config["tables"][table.name]["watermarks"]["hot_from"] = "2025-02-01"
    with proxy(config, table.folder) as hybrid:

        def used():
            queries = table.on_each("SELECT value FROM system.events WHERE event = 'Query'")
            return sum(psutil.Process(hybrid.pid).cpu_times()[:2]), sum(map(int, queries))

        time.sleep(SETTLE_SECONDS)
        before = used()
        time.sleep(IDLE_SECONDS)
        core, queries = (b - a for a, b in zip(before, used(), strict=True))
    table.drop()
    return core / IDLE_SECONDS, (queries - len(nodes)) / IDLE_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    with scratch() as folder, cluster(folder, shards=2) as nodes:
        stored, logs, read, moved = export(nodes, rows)
        costs = {servers: idle(nodes, servers) for servers in (1, 2, 4)}
    exported, (began, ended) = rows_read(logs), side_by_side(logs)
    print(f"{rows:,} rows; {machine()}\n")
    print_table(
        ["Server", "Rows stored", "Rows read for the export"],
        [[n.replica, f"{s:,}", f"{e:,}"] for n, s, e in zip(nodes, stored, exported, strict=True)],
    )
    print(f"\nThe second shard ran from {began:.0%} to {ended:.0%} of the export's statements.")
    print(f"The whole move took {moved:.1f} s, and a sorted read of the rows {read:.1f} s.\n")
    core, queries = costs[1]
    print_table(
        ["Servers", "Idle core", "Against one", "Idle queries a second", "Against one"],
        [
            [n, f"{c:.1%}", f"{c / core:.1f}", f"{q:.1f}", f"{q / queries:.1f}"]
            for n, (c, q) in costs.items()
        ],
    )
    is_once = all(sorted(exported[at : at + 2]) == [0, stored[at]] for at in (0, 2))
    is_linear = all(c <= n * core and q <= n * queries for n, (c, q) in costs.items())
    if not is_once or began > 0.1 or not is_linear:
        raise SystemExit("A target is missed: each row once, side by side, or a linear idle cost.")


if __name__ == "__main__":
    main()
