"""What tiering costs on one server, with five sixths of the rows in the lake.

python -m benchmarks.cold [--rows N] [--rounds N]
"""

import argparse

from benchmarks import logs
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.support.proxy import proxy

FIRST_RUN = {"Cache-Control": "no-cache"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    options, results = parser.parse_args(), {}
    with logs.server() as node:
        table = logs.loaded(node, "logs", options.rows)
        table.move("2025-06-01")
        table.trim()
        with proxy(table.config(), table.folder) as hybrid:
            for name, query in logs.QUERIES.items():
                contenders = {
                    "First run": logs.asking(hybrid, query, table.name, FIRST_RUN),
                    "Repeated": logs.asking(hybrid, query, table.name),
                    "View": logs.asking(node, query, table.view),
                    "Untiered": logs.asking(node, query, table.plain),
                }
                results[name] = race(contenders, options.rounds, checker(contenders["Untiered"]()))
    print(f"\nMedians of {options.rounds} in ms; {options.rows:,} rows; {machine()}\n")
    print_table(
        ["", *contenders],
        [[name, *(f"{s * 1000:.0f}" for s in times.values())] for name, times in results.items()],
    )
    print()
    print_table(
        [
            "How many times as fast",
            "View, mean",
            "View, worst",
            "Untiered, mean",
            "Untiered, worst",
        ],
        [
            [mode]
            + [
                f"{ratio:.2f}"
                for peer in ("View", "Untiered")
                for ratio in (
                    speed_up(results.values(), mode, peer),
                    min(each[peer] / each[mode] for each in results.values()),
                )
            ]
            for mode in ("First run", "Repeated")
        ],
    )


if __name__ == "__main__":
    main()
