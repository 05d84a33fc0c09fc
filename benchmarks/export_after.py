"""What the export of an hour's rows costs, on a larger table and after many such exports.

python -m benchmarks.export_after [--rows N] [--exports N]
"""

import argparse
import datetime
import sys

from benchmarks import logs
from benchmarks.cold import FIRST_RUN
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.support.proxy import proxy

# The rows end late in a month, so that new ones join a partition that is nearly full.
HOT_FROM, END = "2025-04-01", datetime.datetime(2025, 6, 25)
ROWS_IN_AN_HOUR, EXPORTS_IN_A_DAY = 5000, 24
OPTIONS = {"in_place": True, "table_keys": {"keep_snapshots": "0s"}, "keys": {"trim_grace": "6s"}}


def add_an_hour(tables, hour):
    """Gives the time at which it ends."""
    start = END + datetime.timedelta(hours=hour)
    rows = f"SELECT toDateTime64('{start}', 3) + number % 3600, tenant, hex(rand64()), host, method"
    rows += ", status, micros, path, labels FROM (SELECT *, rowNumberInAllBlocks() AS number FROM "
    for table in tables:
        some = f"{rows}{table.plain} LIMIT {ROWS_IN_AN_HOUR})"
        table.sql(f"INSERT INTO {table.plain} {some}")
        table.sql(f"INSERT INTO {table.local} SELECT * FROM {table.plain} WHERE time >= '{start}'")
    return str(start + datetime.timedelta(hours=1))


def tiered(node, stem, rows):
    table = logs.loaded(node, stem, rows, days=175, **OPTIONS)
    table.move(HOT_FROM)
    table.trim()
    return table


class Hourly:
    """A table that exports ahead, and any that get the same rows. An hour's rows always wait."""

    def __init__(self, table, *alike):
        self._table, self._alike, self._hour = table, alike, 0
        table.export_ahead(str(END))
        self.add_rows()

    def add_rows(self):
        self._until = add_an_hour([self._table, *self._alike], self._hour)
        self._hour += 1

    def export(self, _round=0):
        self._table.export_ahead(self._until)


def query_ratio(node, ahead, usual):
    with proxy(ahead.config(), node.folder) as one, proxy(usual.config(), node.folder) as other:
        results = []
        for query in logs.QUERIES.values():
            expected = logs.asking(node, query, ahead.plain)()
            contenders = {
                "ahead": logs.asking(one, query, ahead.name, FIRST_RUN),
                "usual": logs.asking(other, query, usual.name, FIRST_RUN),
            }
            checker(expected)("ahead", 0, contenders["ahead"]())
            results.append(race(contenders, warm_up=2))
    return speed_up(results, "usual", "ahead")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--exports", type=int, default=1000)
    options = parser.parse_args()
    print(machine())
    with logs.server() as node:
        node.sql("SYSTEM FLUSH LOGS")  # a new server has no query log until then
        ahead, usual = (tiered(node, stem, options.rows) for stem in ("ahead", "usual"))
        aged = Hourly(ahead, usual)
        for done in range(1, options.exports + 1):
            aged.export()
            aged.add_rows()
            if done % EXPORTS_IN_A_DAY == 0:
                ahead.run("maintain")
                print(f"{done:,} exports ...", file=sys.stderr)
        first, rows = f"At first, on {options.rows:,} rows", options.rows
        cases = {
            first: Hourly(tiered(node, "fresh", rows)),
            f"At first, on {10 * rows:,} rows": Hourly(tiered(node, "large", 10 * rows)),
            f"After {options.exports:,} exports": aged,
        }
        contenders = {case: table.export for case, table in cases.items()}
        seconds = race(contenders, check=lambda case, *_: cases[case].add_rows(), warm_up=0)
        lines = [[case, f"{s:.2f}", f"{s / seconds[first]:.2f}"] for case, s in seconds.items()]
        print_table(["An hour's export", "Seconds", "Ratio"], lines)
        print(f"\nQueries take {query_ratio(node, ahead, usual):.2f} times as long as without it.")


if __name__ == "__main__":
    main()
