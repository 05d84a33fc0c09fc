"""What a move and a trim cost with ten times the partitions, each of the same size.

python -m benchmarks.partitions [--partitions N] [--engine NAME]
"""

import argparse
import time

from benchmarks import logs
from benchmarks.race import machine, print_table
from tests.mover.tiering import Tiering

MOST = 12
ROWS_IN_EACH = 100
COLUMNS = "day Date, tenant UInt32, id UInt64, n UInt64"
# The partition key, and the day and the tenant of row `number` in partition `part`.
LAYOUTS = {
    "By day": ("day", "part", "number % 10"),
    "By tenant, half cold": ("tenant", "number % 60", "part"),
}


def statements(node):
    return int(node.sql("SELECT sum(value) FROM system.events WHERE event = 'InitialQuery'"))


def mutating(node, table):
    """The seconds from the trim's mutation to the last part that it wrote, or 0."""
    ours = f"WHERE concat(database, '.', table) = '{table.local}'"
    sent = f"(SELECT minOrNull(create_time) FROM system.mutations {ours})"
    select = f"SELECT ifNull(max(modification_time) - {sent}, 0) FROM system.parts {ours}"
    return int(node.sql(select))


def measure(node, stem, engine, layout, partitions):
    """Gives the seconds of a move and a trim, their statements, and their mutation's seconds."""
    key, day, tenant = LAYOUTS[layout]
    engine = f"{engine} PARTITION BY {key} ORDER BY (tenant, day, id)"
    table = Tiering([node], stem, COLUMNS, engine, cluster="", start="2015-01-01").create()
    rows = partitions * ROWS_IN_EACH
    node.sql(
        f"INSERT INTO {table.local} WITH intDiv(number, {ROWS_IN_EACH}) AS part "
        f"SELECT toDate('2015-01-01') + {day}, {tenant}, number, 1 FROM numbers({rows})",
        max_partitions_per_insert_block="0",
    )
    watermark = node.sql(f"SELECT toDate('2015-01-01') + {partitions if key == 'day' else 30}")
    watermark = watermark.strip()
    sent, started = statements(node), time.perf_counter()
    table.move(watermark)
    table.trim()
    seconds, sent = time.perf_counter() - started, statements(node) - sent
    if int(node.sql(f"SELECT count() FROM {table.local} WHERE day < '{watermark}'")):
        raise SystemExit(f"The trim of {stem} left rows.")
    if int(node.sql(f"SELECT sum(n) FROM {table.view}")) != rows:
        raise SystemExit(f"{stem} answers wrongly after its trim.")
    in_clickhouse = mutating(node, table)
    node.sql(f"DROP TABLE {table.local} SYNC")
    return seconds, sent, in_clickhouse


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=300, help="and ten times as many")
    parser.add_argument("--engine", default="MergeTree")
    options = parser.parse_args()
    few, many, results, ratios = options.partitions, options.partitions * 10, [], []
    with logs.server() as node:
        measure(node, "warm_up", options.engine, "By day", 1)
        for number, layout in enumerate(LAYOUTS):
            (short, fewer, brief), (long, more, lengthy) = (
                measure(node, f"t{number}x{count}", options.engine, layout, count)
                for count in (few, many)
            )
            ratios.append(long / short)
            seconds = [f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}"]
            results.append([layout, *seconds, f"{fewer:,} and {more:,}", f"{brief} and {lengthy}"])
    print(f"{machine()}\n")
    header = [f"Seconds for {few:,}", f"Seconds for {many:,}", "Times", "Statements"]
    header.append("Seconds of the mutation")
    print_table(["Partition key", *header], results)
    if max(ratios) > MOST:
        raise SystemExit(f"A target is missed: at most {MOST} times the cost.")


if __name__ == "__main__":
    main()
