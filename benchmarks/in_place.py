"""What the proxy adds in front of a busy table, and how many queries it sends for one.

python -m benchmarks.in_place [--rows N]
"""

import argparse
import time

from benchmarks import logs
from benchmarks.race import checker, machine, print_table, race
from tests.support.proxy import proxy

HOT = {
    "A hot tenant": "SELECT count() FROM $T WHERE tenant = 5 AND time >= '2025-06-20'",
    "A hot day": "SELECT host, count() FROM $T WHERE toDate(time) = '2025-06-20' "
    "GROUP BY host ORDER BY host",
}
COLD = "SELECT count() FROM $T WHERE tenant = 5"


def statements_for(node, ask, times=200):
    """How many statements ClickHouse gets for each, less those of an idle proxy."""

    def sent():
        return int(node.sql("SELECT value FROM system.events WHERE event = 'InitialQuery'"))

    before, started = sent(), time.monotonic()
    for _ in range(times):
        ask(None)
    busy, seconds = sent(), time.monotonic() - started
    time.sleep(seconds)
    return (2 * busy - before - sent()) / times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    options, rows = parser.parse_args(), []
    with logs.server() as node:
        table = logs.loaded(node, "logs", options.rows, in_place=True)
        table.move("2025-06-01")
        table.trim()
        with proxy(table.config(), table.folder) as hybrid:
            for name, query in {**HOT, "A tenant's history, repeated": COLD}.items():
                both = {
                    "untiered": logs.asking(node, query, table.plain),
                    "proxy": logs.asking(hybrid, query, table.name),
                }
                times = race(both, 300, checker(both["untiered"]()), warm_up=20)
                figures = [1000 * times["untiered"], 1000 * times["proxy"]]
                figures.append(statements_for(node, both["proxy"]))
                rows.append([name, *(f"{each:.1f}" for each in figures)])
    print(f"\n{options.rows:,} rows; {machine()}\n")
    print_table(["Median of 300", "Untiered, ms", "Proxy, ms", "Statements sent"], rows)


if __name__ == "__main__":
    main()
