"""The mover's speed beside ClickHouse's own `FORMAT Parquet`, and its peak memory.

python -m benchmarks.export [--rows N] [--rounds N]
"""

import argparse
import asyncio
import itertools
import shutil
import sys
import urllib.request

import pyarrow.parquet as pq

from benchmarks.logs import peak_memory
from benchmarks.peers import scratch
from benchmarks.race import machine, print_table, race
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.embedded import sample
from hybridproxy.iceberg import schema
from hybridproxy.iceberg.export import export
from hybridproxy.iceberg.writer import DataFiles
from hybridproxy.ledger.field_map import ColumnField, FieldMap
from hybridproxy.model import TableName
from hybridproxy.mover.hot_table import describe
from hybridproxy.tables import sources
from hybridproxy.tables.validate.checksum import row_hash
from tests.support.proxy import write_config
from tests.support.stack import servers

LEAST_RATE, MOST_MEMORY, MOST_GROWTH = 0.35, 2**30, 1.25


def load(stack, name, rows):
    """One partition: the year's events, all dated in its first month."""
    for index, node in enumerate(stack.shards):
        node.sql(f"CREATE TABLE db.{name}_local AS db.model_local")
        node.sql(
            f"INSERT INTO db.{name}_local "
            "SELECT * REPLACE (toDate('2024-12-31') + toDayOfMonth(event_date) AS event_date) "
            f"FROM {sample.events(rows)} WHERE intHash32(user_id) % 2 = {index}"
        )
        node.sql(f"OPTIMIZE TABLE db.{name}_local FINAL")
    engine = f"Distributed(main, db, {name}_local)"
    stack.initiator.sql(f"CREATE TABLE db.{name} AS db.{name}_local ENGINE = {engine}")


def speed(stack, name, rows, rounds):
    """Median seconds for each way to put the table's rows in a file."""
    numbers, catalog = itertools.count(), stack.open_catalog()

    def parquet(order):
        select = f"SELECT * FROM db.{name} {order} FORMAT Parquet".encode()
        path = stack.folder / "peer.parquet"
        with urllib.request.urlopen(stack.initiator.url, select) as reply, path.open("wb") as file:
            shutil.copyfileobj(reply, file, 2**20)
        return pq.read_metadata(path).num_rows

    async def mover(checksum):
        async with ClickHouse(stack.initiator.url) as clickhouse:
            columns, _ = await sources.describe(clickhouse, f"db.{name}")
            source = await describe(clickhouse, TableName("db", name), columns, "event_date")
            table = schema.create(catalog, f"lake.speed{next(numbers)}", source, ())
            fields = {each.name: ColumnField(id=each.field_id) for each in table.schema().fields}
            shape = schema.Layout.of(source, table, FieldMap(columns=fields))
            select = shape.select(f"FROM db.{name}", row_hash(columns) if checksum else "0")
            files = DataFiles(table, shape.schema, f"{table.location()}/data/", shape.bloom_filters)
            exported = await export(clickhouse, select, source.row_bytes, files, lambda _: None)
        return sum(file.record_count for file in exported.files)

    def check(who, _, written):
        if written != rows:
            raise SystemExit(f"{who} wrote {written:,} rows, not {rows:,}")

    contenders = {
        "FORMAT Parquet": lambda _: parquet(""),
        "FORMAT Parquet, sorted": lambda _: parquet("ORDER BY event_time, user_id"),
        "export": lambda _: asyncio.run(mover(checksum=False)),
        "export with the checksum": lambda _: asyncio.run(mover(checksum=True)),
    }
    return race(contenders, rounds, check, warm_up=0)


def whole_move(stack, name):
    """The peak memory of `hybridproxy move`, and the sizes of the files that it writes."""
    config = stack.config(managed=True, watermark="2025-01-01", name=f"db.{name}_hybrid")
    hot, cold = config["tables"][f"db.{name}_hybrid"]["segments"]
    hot["source"], cold["iceberg"]["table"] = f"db.{name}", f"lake.{name}"
    words = ["move", f"db.{name}_hybrid", "hot_from", "2025-02-01"]
    peak = peak_memory([*words, "--config", write_config(config, stack.folder)])
    tasks = stack.open_catalog().load_table(f"lake.{name}").scan().plan_files()
    return peak, [task.file.file_size_in_bytes for task in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="in the smaller partition")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sizes = {"small": options.rows, "large": options.rows * 10}
    with scratch() as folder, servers(folder) as stack:
        sample.load_mergetree(stack.shards, "db.model_local", 24)
        for name, rows in sizes.items():
            print(f"Loading {rows:,} rows ...", file=sys.stderr)
            load(stack, name, rows)
        seconds = speed(stack, "small", options.rows, options.rounds)
        moves = {name: whole_move(stack, name) for name in sizes}
    peer = seconds["FORMAT Parquet"]
    print(f"{options.rows:,} rows in one partition, on two shards; {machine()}\n")
    print_table(
        ["", "Seconds", "Rows a second", "Rate against FORMAT Parquet"],
        [
            [who, f"{s:.2f}", f"{options.rows / s:,.0f}", f"{peer / s:.2f}"]
            for who, s in seconds.items()
        ],
    )
    print()
    print_table(
        ["Rows in the partition", "Peak memory of move, MB", "Files, MB"],
        [
            [f"{sizes[name]:,}", f"{peak / 1e6:.0f}", ", ".join(f"{f / 1e6:.0f}" for f in files)]
            for name, (peak, files) in moves.items()
        ],
    )
    small, large = (peak for peak, _ in moves.values())
    if peer / seconds["export"] < LEAST_RATE or large > min(MOST_MEMORY, small * MOST_GROWTH):
        raise SystemExit(
            "A target is missed: 0.35 of the rate, 1 GB, or no growth with the partition."
        )


if __name__ == "__main__":
    main()
