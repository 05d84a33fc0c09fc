"""What 300 hybrid tables cost, beside 30 and beside one.

python -m benchmarks.many_tables
"""

import time

import psutil

from benchmarks import logs
from benchmarks.race import checker, machine, print_table, race
from tests.support.proxy import proxy

IDLE_SECONDS = 20
SETTLE_SECONDS = 60  # once ready, the proxy still counts each table's first sizes
QUERY = "SELECT count(), sum(id) FROM $T"


def config(node, count):
    return {
        "upstream": {"url": node.url},
        "catalogs": {
            "lake": {
                "type": "sql",
                "uri": f"sqlite:///{node.folder}/catalog.db",
                "warehouse": f"file://{node.folder}/warehouse",
            }
        },
        "tables": {
            f"db.t{count}_{number}": {"tier_by": "day", "watermarks": {"hot_from": "2025-01-01"}}
            for number in range(count)
        },
    }


def idle(node, hybrid):
    """The share of a core, the queries a second, and the resident bytes."""
    process = psutil.Process(hybrid.pid)

    def used():
        queries = node.sql("SELECT value FROM system.events WHERE event = 'Query'")
        return sum(process.cpu_times()[:2]), int(queries)

    time.sleep(SETTLE_SECONDS)
    before = used()
    time.sleep(IDLE_SECONDS)
    core, queries = ((b - a) / IDLE_SECONDS for a, b in zip(before, used(), strict=True))
    return f"{core:.1%}", f"{queries:.1f}", f"{process.memory_info().rss / 1e6:.0f}"


def main():
    rows = []
    with logs.server() as node:
        for count in (1, 30, 300):
            for name in config(node, count)["tables"]:
                node.sql(
                    f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY day AS "
                    "SELECT toDate('2025-01-01') + number AS day, number AS id FROM numbers(90)"
                )
        for count in (30, 300):
            started = time.monotonic()
            with proxy(config(node, count), node.folder) as hybrid:
                ready, costs = time.monotonic() - started, idle(node, hybrid)
                with proxy(config(node, 1), node.folder) as alone:
                    both = {
                        "among": logs.asking(hybrid, QUERY, f"db.t{count}_0"),
                        "alone": logs.asking(alone, QUERY, "db.t1_0"),
                    }
                    times = race(both, 300, checker("90\t4005\n"), warm_up=20)
            rows.append([count, f"{ready:.0f}", *costs, f"{times['among'] / times['alone']:.2f}"])
    print(f"{machine()}\n")
    header = [
        "Tables",
        "Ready, s",
        "Idle core",
        "Idle queries a second",
        "MB",
        "Query, beside one table",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
