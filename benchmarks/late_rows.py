"""What late rows in every cold month cost a query, before the trim and after it.

Two tables hold the same rows, and are moved and trimmed alike. One then gets the late rows.

python -m benchmarks.late_rows [--rows N] [--late N] [--rounds N] [--engine NAME]
"""

import argparse
import statistics

from benchmarks import logs
from benchmarks.race import machine, print_table, race, require_same
from tests.support.proxy import proxy

MODES = {"first run": {"Cache-Control": "no-cache"}, "repeated": None}
COLD_DAYS = 151
REBUILD = "SETTINGS deduplicate_merge_projection_mode = 'rebuild'"
KEYS = {"trim_grace": "6s"}  # with less, a proxy spends its time confirming the definition


def add_late_rows(table, count):
    for target in (table.local, table.plain):
        table.sql(f"INSERT INTO {target} {logs.rows(count, COLD_DAYS)}")
    if table.engine != logs.ENGINE:  # cold rows are served merged
        table.sql(f"OPTIMIZE TABLE {table.plain} FINAL")


def compare(node, hybrid, tables, query, headers, rounds):
    """The median seconds of each table. Every answer is checked against its plain twin."""
    if tables["late"].engine.startswith("Summing"):  # before the trim, its parts are not merged
        query += " SETTINGS final = 1"
    contenders = {
        name: logs.asking(hybrid, query, table.name, headers) for name, table in tables.items()
    }
    expected = {name: logs.asking(node, query, table.plain)() for name, table in tables.items()}

    def check(name, _, answer):
        require_same(expected[name], answer, name)

    return race(contenders, rounds, check, warm_up=3)


def report(title, node, hybrid, tables, rounds):
    rows, ratios = [], {mode: [] for mode in MODES}
    for name, query in logs.QUERIES.items():
        row = [name]
        for mode, headers in MODES.items():
            times = compare(node, hybrid, tables, query, headers, rounds)
            ratios[mode].append(times["late"] / times["none"])
            row += [f"{1000 * times['none']:.0f}", f"{ratios[mode][-1]:.2f}"]
        rows.append(row)
    for label, summary in [("Geometric mean", statistics.geometric_mean), ("Worst", max)]:
        rows.append([label, *(c for mode in MODES for c in ("", f"{summary(ratios[mode]):.2f}"))])
    print()
    print_table([title, "First run, ms", "With late rows", "Repeated, ms", "With late rows"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--late", type=int, default=90)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--engine", choices=["Replacing", "Summing"], help="not a plain MergeTree")
    options = parser.parse_args()
    print(f"Medians of {options.rounds}; {options.rows:,} rows, {options.late} late; {machine()}")
    with logs.server() as node:
        node.sql("SYSTEM FLUSH LOGS")  # a new server has no query log until then
        alike = {"in_place": True, "keys": KEYS}
        if options.engine:
            alike["engine"] = f"{options.engine}{logs.ENGINE} {REBUILD}"
        none = logs.loaded(node, "logs_none", options.rows, **alike)
        late = logs.loaded(node, "logs_late", options.rows, catalog=none.catalog, **alike)
        tables, config = {"none": none, "late": late}, none.config()
        config["tables"] |= late.config()["tables"]
        for table in tables.values():
            table.move("2025-06-01")
        with proxy(config, node.folder) as hybrid:
            add_late_rows(late, options.late)
            report("Before the trim", node, hybrid, tables, options.rounds)
            for table in tables.values():
                table.move("2025-06-01")
                table.trim()
            add_late_rows(late, options.late)
            report("After the trim", node, hybrid, tables, options.rounds)


if __name__ == "__main__":
    main()
