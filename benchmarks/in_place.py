"""What the proxy adds in front of a busy table, and what `late_rows: visible` adds to that.

python -m benchmarks.in_place [--rows N]
"""

import argparse

from benchmarks import logs
from benchmarks.cold import FIRST_RUN
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.support.proxy import proxy

HOT = {
    "A hot tenant": "SELECT count() FROM $T WHERE tenant = 5 AND time >= '2025-06-20'",
    "A hot day": "SELECT host, count() FROM $T WHERE toDate(time) = '2025-06-20' "
    "GROUP BY host ORDER BY host",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    options, rows, modes = parser.parse_args(), [], {}
    with logs.server() as node:
        for mode in ("visible", "hidden"):
            keys = {"late_rows": mode}
            modes[mode] = logs.loaded(node, mode, options.rows, in_place=True, table_keys=keys)
            modes[mode].move("2025-06-01")
            modes[mode].trim()
        seen, unseen = modes.values()
        with proxy(seen.config(), seen.folder) as one, proxy(unseen.config(), seen.folder) as other:
            for name, query in HOT.items():
                both = {"direct": node, "proxy": one}
                both = {who: logs.asking(at, query, seen.name) for who, at in both.items()}
                times = race(both, 300, checker(both["direct"]()), warm_up=20)
                direct, relayed = (1000 * each for each in times.values())
                rows.append([name, f"{direct:.1f}", f"{relayed:.1f}", f"{relayed - direct:.1f}"])
            costs = {"first": [], "repeated": []}
            for query, (run, headers) in (
                (query, run)
                for query in logs.QUERIES.values()
                for run in (("first", FIRST_RUN), ("repeated", None))
            ):
                both = {
                    "visible": logs.asking(one, query, seen.name, headers),
                    "hidden": logs.asking(other, query, unseen.name, headers),
                }
                costs[run].append(race(both, 15, checker(logs.asking(node, query, seen.plain)())))
    print(f"\n{options.rows:,} rows; {machine()}\n")
    print_table(["Median of 300", "Direct, ms", "Proxy, ms", "Added, ms"], rows)
    for run, results in costs.items():
        print(f"Visible, {run} run: {speed_up(results, 'hidden', 'visible'):.2f} times as long")


if __name__ == "__main__":
    main()
