"""Race the proxy against what a user could do without it. Every answer is checked.

computed  the proxy with its cache turned off
repeated  the proxy as a refreshing dashboard meets it, with the cold side remembered
view      a typed UNION ALL view
merge     a view over a Merge table
hand      the best single statement that we could write, sent straight to ClickHouse
all-hot   every row kept in the sharded MergeTree: the speed that tiering gives up
"""

import argparse
import sys
from pathlib import Path

from benchmarks import chart, peers
from benchmarks.race import machine, print_table, race, require_same, speed_up
from tests.support.proxy import proxy

PEERS = ("view", "merge", "hand", "all-hot")
LABELS = {
    "merge": "Merge table",
    "view": "UNION ALL view",
    "hand": "Plan written by hand",
    "computed": "hybridproxy, cache off",
    "repeated": "hybridproxy, repeated query",
    "all-hot": "No tiering: all in MergeTree",
}


def workload():
    """By name, a query over $EVENTS and its plan by hand."""
    cases = {}
    for case in Path(__file__).with_name("workload.sql").read_text().split("-- case: ")[1:]:
        name, _, rest = case.partition("\n")
        query, _, hand = rest.partition("-- by hand:")
        cases[name] = query, hand.replace("$HOT", peers.HOT).replace("$COLD", peers.COLD)
    return cases


def race_query(stack, proxies, query, hand, rounds):
    own = query.replace("$EVENTS", "db.events")
    expected = stack.oracle.sql(own)

    def asking(endpoint, sql):
        # ClickHouse would otherwise remember which granules matched last time.
        return lambda _: endpoint.sql(sql, use_query_condition_cache="0")

    contenders = {name: asking(endpoint, own) for name, endpoint in proxies.items()}
    contenders["hand"] = asking(stack.initiator, hand)
    for name, table in peers.TABLES.items():
        contenders[name] = asking(stack.initiator, query.replace("$EVENTS", table))
    return race(contenders, rounds, lambda name, _, answer: require_same(expected, answer, name))


def measure(rows, rounds, cases):
    with (
        peers.stack_with_peers(rows) as stack,
        proxy(stack.config(managed=True, cache={"max_size": 0}), stack.folder) as computed,
        proxy(stack.config(managed=True), stack.folder) as repeated,
    ):
        results = {}
        for name, (query, hand) in cases.items():
            print(f"Racing {name} ...", file=sys.stderr)
            proxies = {"computed": computed, "repeated": repeated}
            results[name] = race_query(stack, proxies, query, hand, rounds)
        return results


def main():
    cases = workload()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=12_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, metavar="QUERY")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the means")
    options = parser.parse_args()
    results = measure(options.rows, options.rounds, {name: cases[name] for name in options.only})

    print(f"\nMedians of {options.rounds} in ms; {options.rows:,} rows; {machine()}\n")
    names = ("computed", "repeated", *PEERS)
    print_table(
        ["query", *names],
        [[case, *(f"{times[n] * 1000:.1f}" for n in names)] for case, times in results.items()],
    )
    print("\nHow many times as fast the proxy is; geometric means\n")
    print_table(
        ["proxy", *PEERS],
        [
            [mode, *(f"{speed_up(results.values(), mode, peer):.2f}" for peer in PEERS)]
            for mode in ("computed", "repeated")
        ],
    )
    if options.chart:
        bars = [
            chart.Bar(label, speed_up(results.values(), name, "view"), name not in PEERS)
            for name, label in LABELS.items()
        ]
        note = f"Geometric mean of {len(results)} queries on {options.rows:,} rows, half in Iceberg"
        options.chart.write_text(chart.draw("Times as fast as a UNION ALL view", note, bars))


if __name__ == "__main__":
    main()
