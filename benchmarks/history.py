"""A year of daily moves beside one move, and the memory of the commands that rewrite history.

python -m benchmarks.history [--days N] [--rows N] [--only moves|memory]
"""

import argparse
import datetime
import sys

from benchmarks import logs
from benchmarks.cold import FIRST_RUN
from benchmarks.race import checker, machine, print_table, race, speed_up
from hybridproxy.ledger.encoding import PROPERTY
from tests.support.proxy import proxy

KEYS = {"keep_snapshots": "0s"}


def day(number):
    return str(datetime.date(2025, 1, 1) + datetime.timedelta(number))


def idle_move(table, value):
    """Seconds of a move with nothing to do, and the ledger's bytes."""
    seconds = race({"move": lambda _: table.move(value)}, rounds=5)["move"]
    return seconds, len(table.iceberg().properties[PROPERTY])


def lake_bytes(table):
    folder = table.folder / "warehouse/lake" / table.stem
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def moves(node, days, rows):
    daily, once = (
        logs.loaded(node, stem, rows, days + 30, table_keys=KEYS) for stem in ("daily", "once")
    )
    idle = {}
    for number in range(1, days + 1):
        late = f"('{day(number * 7 // 8)}', {number}, 'late', 'web-1', 1, 200, {number}, '/', {{}})"
        for table in (daily, once):
            table.insert(late)
        daily.move(day(number))
        if number % 10 == 0 or number == days:
            daily.trim()
            print(f"Moved {number} days ...", file=sys.stderr)
        if number in (10, days):
            idle[f"After {number} moves"] = idle_move(daily, day(number))
    once.move(day(days))
    once.trim()
    for table in (daily, once, daily):  # what a compaction replaces goes at the next upkeep
        table.run("maintain")
    idle["After upkeep"] = idle_move(daily, day(days))
    with proxy(daily.config(), node.folder) as one, proxy(once.config(), node.folder) as other:
        results = [
            race(
                {
                    "daily": logs.asking(one, query, daily.name, FIRST_RUN),
                    "once": logs.asking(other, query, once.name, FIRST_RUN),
                },
                check=checker(logs.asking(node, query, once.plain)()),
            )
            for query in logs.QUERIES.values()
        ]
    print_table(
        ["A move with nothing to do", "Seconds", "Ledger, bytes"],
        [[when, f"{seconds:.2f}", size] for when, (seconds, size) in idle.items()],
    )
    print(
        f"\nBeside one move, queries take {speed_up(results, 'once', 'daily'):.2f} times as long, "
        f"and the lake holds {lake_bytes(daily) / lake_bytes(once):.2f} times the bytes.\n"
    )


def memory(node, rows):
    peaks = {}
    for count in (rows, rows * 10):
        table = logs.loaded(node, f"rows{count}", count, 40, table_keys=KEYS)
        for number in (10, 20, 31):
            table.move(day(number))
        table.trim()
        commands = [
            ["maintain"],
            ["delete", "--where", "status = 404"],
            ["move", "hot_from", day(0)],
        ]
        peaks[count] = [logs.peak_memory(table.arguments(words)) for words in commands]
    print_table(
        ["Peak memory, MB", "maintain", "delete", "A move back"],
        [[f"{n:,} rows", *(f"{peak / 1e6:.0f}" for peak in each)] for n, each in peaks.items()],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["moves", "memory"])
    options = parser.parse_args()
    print(machine())
    with logs.server() as node:
        if options.only != "memory":
            moves(node, options.days, options.rows)
        if options.only != "moves":
            memory(node, options.rows)


if __name__ == "__main__":
    main()
