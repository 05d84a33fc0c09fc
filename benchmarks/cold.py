"""What tiering costs on one server, with five sixths of the rows in the lake.

python -m benchmarks.cold [--rows N] [--rounds N] [WORKLOAD ...]
"""

import argparse

from benchmarks import logs, workloads
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.support.proxy import proxy

FIRST_RUN = {"Cache-Control": "no-cache"}
_SUMMARY = [
    "Times as fast as untiered",
    "First run, mean",
    "First run, worst",
    "Repeated, mean",
    "First run beside the view, mean",
    "The same, worst",
    "Freed",
]


def measure(workload, rounds):
    """Gives the seconds by query and contender, and the share of the moved bytes that is freed."""
    results = {}
    with logs.server() as node:
        table = workload.loaded(node)
        tiered = f"database = 'db' AND table != '{table.stem}_plain'"
        before = workloads.bytes_on_disk(node, tiered)
        moved = workloads.bytes_on_disk(node, f"{tiered} AND partition < '202506'")
        table.move(workloads.HOT_FROM)
        table.trim()
        with proxy(table.config(), table.folder) as hybrid:
            for name, query in workload.queries.items():
                contenders = {
                    "First run": logs.asking(hybrid, query, table.name, FIRST_RUN),
                    "Repeated": logs.asking(hybrid, query, table.name),
                    "View": logs.asking(node, query, table.view),
                    "Untiered": logs.asking(node, query, table.plain),
                }
                results[name] = race(contenders, rounds, checker(contenders["Untiered"]()))
        freed = (before - workloads.bytes_on_disk(node, tiered)) / moved
    print()
    print_table(
        [f"{workload.name}, ms", *contenders],
        [[name, *(f"{s * 1000:.0f}" for s in times.values())] for name, times in results.items()],
    )
    return list(results.values()), freed


def summary(results, freed):
    ratios = [
        speed_up(results, "First run", "Untiered"),
        min(each["Untiered"] / each["First run"] for each in results),
        speed_up(results, "Repeated", "Untiered"),
        speed_up(results, "First run", "View"),
        min(each["View"] / each["First run"] for each in results),
    ]
    return [*(f"{ratio:.2f}" for ratio in ratios), f"{freed:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads.NAMES)
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"Medians of {options.rounds}; {options.rows:,} rows; {machine()}")
    measured = {
        name: measure(workloads.workload(name, options.rows), options.rounds)
        for name in options.workloads
    }
    every = [each for results, _ in measured.values() for each in results]
    measured["All"] = every, min(freed for _, freed in measured.values())
    print()
    print_table(_SUMMARY, [[name, *summary(*found)] for name, found in measured.items()])


if __name__ == "__main__":
    main()
