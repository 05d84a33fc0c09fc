"""How much of the lake a trim reads, beside one read of the rows that it frees.

python -m benchmarks.read_back [--rows N] [--partitions N]
"""

import argparse

from benchmarks import logs
from benchmarks.race import machine, print_table
from tests.mover.tiering import Tiering

MOST = 2
COLUMNS = "time DateTime, tenant String, id UInt64, note String"


def lake_reads(node):
    """Rows and bytes that all queries so far have read from Iceberg files, by the query log."""
    node.sql("SYSTEM FLUSH LOGS")
    found = node.sql(
        "SELECT sum(read_rows), sum(ProfileEvents['ReadBufferFromFileDescriptorReadBytes']) "
        "FROM system.query_log WHERE type = 'QueryFinish' AND query_kind = 'Select' "
        "AND arrayExists(name -> name ILIKE 'iceberg%', used_table_functions)"
    )
    return [int(each) for each in found.split()]


def measure(node, stem, key, rows, days, tenants, trimmed_days=0):
    """Move and trim `days` days, of which the first `trimmed_days` went in an earlier round."""
    engine = f"MergeTree PARTITION BY {key} ORDER BY (tenant, time)"
    table = Tiering([node], stem, COLUMNS, engine, cluster="", key="time").create()
    node.sql(
        f"INSERT INTO {table.local} SELECT toDateTime('2025-01-01') + intDiv(number * "
        f"{days * 86_400}, {rows}), toString(number % {tenants}), number, hex(sipHash128(number)) "
        f"FROM numbers({rows})",
        max_partitions_per_insert_block="0",
    )

    def move(count):
        table.move(node.sql(f"SELECT toDate('2025-01-01') + {count}").strip())

    if trimmed_days:
        move(trimmed_days)
        table.trim()
    earlier = set(table.data_files()) if trimmed_days else set()
    move(days)
    size = sum(path.stat().st_size for path in set(table.data_files()) - earlier)
    freed, partitions = map(
        int, node.sql(f"SELECT count(), uniqExact(_partition_id) FROM {table.local}").split()
    )
    before = lake_reads(node)
    table.trim()
    if int(node.sql(f"SELECT count() FROM {table.local}")):
        raise SystemExit(f"The trim of {stem} left rows.")
    read_rows, read_bytes = (now - then for now, then in zip(lake_reads(node), before, strict=True))
    return partitions, freed, read_rows / freed, read_bytes / size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--partitions", type=int, default=50, help="and four times as many")
    options = parser.parse_args()
    rows, results = options.rows, []
    with logs.server() as node:
        for count in (options.partitions, options.partitions * 4):
            by_day = measure(node, f"days{count}", "toStartOfDay(time)", rows, count, 10)
            by_tenant = measure(node, f"tenants{count}", "tenant", rows, 90, count)
            results += [("By day", *by_day), ("By tenant", *by_tenant)]
        last_days = measure(node, "whole", "tuple()", rows, 100, 10, trimmed_days=95)
        results.append(("None; the last 5 days of 100", *last_days))
    print(f"{machine()}\n")
    print_table(
        ["Partition key", "Partitions", "Rows freed", "Rows read, times", "Bytes read, times"],
        [
            [key, f"{partitions:,}", f"{freed:,}", f"{by_rows:.2f}", f"{by_bytes:.2f}"]
            for key, partitions, freed, by_rows, by_bytes in sorted(results)
        ],
    )
    if any(not 1 <= by_rows <= MOST or by_bytes > MOST for *_, by_rows, by_bytes in results):
        raise SystemExit("A target is missed: each freed row is read, and at most twice.")


if __name__ == "__main__":
    main()
