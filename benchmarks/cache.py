"""What the cache costs on a first run, and what it gives to a sliding window.

first run  a query that the proxy has not seen, against the same with `Cache-Control: no-cache`
sliding    a window whose start moves on by a minute each time, against a UNION ALL view
"""

import argparse
import datetime

from benchmarks import peers
from benchmarks.queries import workload
from benchmarks.race import machine, print_table, race, require_same, speed_up
from tests.support.proxy import proxy

FRESH = {"use_query_condition_cache": "0"}
WINDOWS = {
    "by day": "SELECT event_date, count(), sum(revenue) FROM $EVENTS WHERE $WINDOW GROUP BY 1",
    "by month and device": (
        "SELECT toStartOfMonth(event_date), device, sum(revenue) FROM $EVENTS WHERE $WINDOW "
        "GROUP BY 1, 2"
    ),
    "users by country": "SELECT country, uniq(user_id) FROM $EVENTS WHERE $WINDOW GROUP BY 1",
}


def with_derived_date(stack):
    config = stack.config(managed=True)
    config["tables"]["db.events"]["derived"] = {"event_date": "toDate(event_time)"}
    return config


def first_run(stack, hybrid, query, rounds):
    sql = query.replace("$EVENTS", "db.events")
    expected = stack.oracle.sql(sql)

    def asking(headers):
        # Any setting that differs makes the entry another one.
        return lambda n: hybrid.request(sql, FRESH | {"max_ast_depth": str(2000 + n)}, headers)

    def check(name, _, reply):
        require_same(expected, reply.text, name)
        if reply.headers["x-hybrid-cache"] not in ("miss", "off"):
            raise SystemExit(f"{name} was not a first run")

    contenders = {"first": asking({}), "uncached": asking({"Cache-Control": "no-cache"})}
    return race(contenders, rounds, check)


def sliding(stack, hybrid, query, rounds):
    def sql(table, number):
        start = datetime.datetime(2025, 1, 16) + datetime.timedelta(minutes=number)
        window = f"event_time >= '{start}'"
        return f"{query.replace('$EVENTS', table).replace('$WINDOW', window)} ORDER BY ALL"

    expected = [stack.oracle.sql(sql("db.events", number)) for number in range(rounds + 1)]
    contenders = {
        "proxy": lambda n: hybrid.sql(sql("db.events", n), **FRESH),
        "view": lambda n: stack.initiator.sql(sql(peers.TABLES["view"], n), **FRESH),
    }
    return race(contenders, rounds, lambda name, n, text: require_same(expected[n], text, name))


def report(results, of, over, heading):
    rows = [
        [name, f"{t[of] * 1000:.1f}", f"{t[over] * 1000:.1f}", f"{t[of] / t[over]:.2f}"]
        for name, t in results.items()
    ]
    mean = ["geometric mean", "", "", f"{speed_up(results.values(), over, of):.2f}"]
    print_table([heading, f"{of} ms", f"{over} ms", "ratio"], [*rows, mean])
    print()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=12_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with (
        peers.stack_with_peers(options.rows) as stack,
        proxy(with_derived_date(stack), stack.folder) as hybrid,
    ):
        firsts = {
            n: first_run(stack, hybrid, q, options.rounds) for n, (q, _) in workload().items()
        }
        windows = {n: sliding(stack, hybrid, q, options.rounds) for n, q in WINDOWS.items()}
    print(f"\nMedians of {options.rounds}; {options.rows:,} rows; {machine()}\n")
    report(firsts, "first", "uncached", "first run")
    report(windows, "view", "proxy", "sliding window")


if __name__ == "__main__":
    main()
