"""Statements through the proxy, beside the same ones on a table that is not tiered.

Ten months are cold and one is hot. Each user who is deleted has rows in one cold month.

python -m benchmarks.statements [--rows N ...] [--rounds N]
"""

import argparse
import re
from pathlib import Path

import psutil

from benchmarks import logs
from benchmarks.race import machine, print_table, race, require_same
from tests.support.proxy import proxy

DAYS, HOT_FROM = 334, "2025-11-01"
WAITING = {"mutations_sync": "1"}
TOTALS = "SELECT count(), sum(cityHash64(time, tenant, request_id)) FROM {}"
USERS = """SELECT toDateTime64('2025-03-01', 3) + number * 600, intHash64(1000 + number % 100), '',
    'web-1', 1, 200, 1, '/', map() FROM numbers(4000)"""
STATEMENTS = {
    "`ALTER ... DELETE` of a user": "ALTER TABLE {t} DELETE WHERE tenant = intHash64(1000 + {n})",
    "`DELETE` of a user": "DELETE FROM {t} WHERE tenant = intHash64(1050 + {n})",
    "`DROP PARTITION`": "ALTER TABLE {t} DROP PARTITION {month}",
}
HOT_ONLY = f"ALTER TABLE {{t}} DELETE WHERE time >= '{HOT_FROM}' AND status = 1"


def sizes(table):
    return {path: path.stat().st_size for path in table.data_files()}


def sending(endpoint, template, name):
    return lambda n: endpoint.sql(template.format(t=name, n=n, month=202504 + n), **WAITING)


def mover_peak(hybrid):
    """In MB, of the process that has carried the statements out."""
    [mover] = psutil.Process(hybrid.pid).children()
    status = Path(f"/proc/{mover.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def compare(node, hybrid, table, template, rounds):
    """A row of the report, without its name."""
    contenders = {
        "tiered": sending(hybrid, template, table.name),
        "plain": sending(node, template, table.plain),
    }
    lakes = [sizes(table)]

    def note_files(who, *_):
        if who == "tiered":
            lakes.append(sizes(table))

    seconds = race(contenders, rounds, note_files)
    require_same(node.sql(TOTALS.format(table.plain)), hybrid.sql(TOTALS.format(table.name)), "it")
    before, after = lakes[-2:]
    written = sum(size for path, size in after.items() if path not in before)
    ratio, share = seconds["tiered"] / seconds["plain"], written / sum(before.values())
    return [f"{seconds['plain']:.2f}", f"{seconds['tiered']:.2f}", f"{ratio:.1f}", f"{share:.0%}"]


def report(node, rows, rounds):
    table = logs.loaded(node, f"logs{rows}", rows, DAYS, in_place=True, keys={"trim_grace": "6s"})
    table.fill(USERS).move(HOT_FROM)
    table.trim()
    table.alter("MODIFY SETTING lightweight_mutation_projection_mode = 'rebuild'")
    with proxy(table.config(), node.folder) as hybrid:
        lines = [
            [name, *compare(node, hybrid, table, template, rounds)]
            for name, template in STATEMENTS.items()
        ]
        contenders = {
            "proxy": sending(hybrid, HOT_ONLY, table.name),
            "direct": sending(node, HOT_ONLY, table.name),
        }
        hot_only = race(contenders, rounds=25)
        print()
        print_table([f"{rows:,} rows", "Plain, s", "Tiered, s", "Ratio", "Lake written"], lines)
        print(
            f"\nThe mover's peak is {mover_peak(hybrid):.0f} MB. A mutation of hot rows takes "
            f"{1000 * (hot_only['proxy'] - hot_only['direct']):.1f} ms longer than the "
            f"{1000 * hot_only['direct']:.0f} ms that it takes directly."
        )
    table.drop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"Medians of {options.rounds}; {machine()}")
    with logs.server() as node:
        node.sql("SYSTEM FLUSH LOGS")  # a new server has no query log until then
        for rows in options.rows:
            report(node, rows, options.rounds)


if __name__ == "__main__":
    main()
