"""The lake on a real S3 server, beside MergeTree parts that were moved to an S3 disk.

python -m benchmarks.s3 [--rows N] [--rounds N] [--delay SECONDS]

Both keep the last month on the local disk, and neither has a file system cache. In a cold run
ClickHouse's caches of marks and metadata are empty. The proxy's own cache is used only where said.
"""

import argparse
import collections
import contextlib
import statistics

from benchmarks import logs
from benchmarks.cold import FIRST_RUN
from benchmarks.peers import scratch
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.mover.store import KEY, SECRET, Store
from tests.support.proxy import proxy
from tests.support.tcp import relay

_STORAGE = """<storage_configuration>
  <disks><s3>
    <type>s3</type><endpoint>{url}/bench/parts/</endpoint>
    <access_key_id>{key}</access_key_id><secret_access_key>{secret}</secret_access_key>
  </s3></disks>
  <policies><tiered><move_factor>0</move_factor><volumes>
    <default><disk>default</disk></default><cold><disk>s3</disk></cold>
  </volumes></tiered></policies>
</storage_configuration>"""
_CACHES = ("MARK", "INDEX MARK", "PRIMARY INDEX", "ICEBERG METADATA", "PARQUET METADATA")


@contextlib.contextmanager
def s3_server(folder):
    store = Store(folder / "store")
    try:
        store.start()
        store.files().create_dir("bench")
        yield store
    finally:
        store.stop()


def race_counting(contenders, traffic, rounds, expected, between):
    """Median seconds, requests and bytes by contender. `between` runs off the clock."""
    counted, check = collections.defaultdict(list), checker(expected)

    def count(who, number, answer):
        check(who, number, answer)
        counted[who].append((traffic.requests, traffic.received))
        between()
        traffic.requests = traffic.received = 0

    between()
    seconds = race(contenders, rounds, count)
    return {
        who: (seconds[who], *map(statistics.median, zip(*counted[who][1:], strict=True)))
        for who in contenders
    }


def measure(node, store, traffic, options):
    catalog = {"type": "sql", "uri": f"sqlite:///{store.folder}/catalog.db", **store.properties}
    catalog |= {"warehouse": "s3://bench/lake"}
    catalog["clickhouse.endpoint"] = f"http://127.0.0.1:{traffic.port}"
    table = logs.loaded(node, "logs", options.rows, catalog=catalog)
    node.sql(f"ALTER TABLE {table.plain} MODIFY SETTING storage_policy = 'tiered'")
    for month in range(202501, 202506):
        node.sql(f"ALTER TABLE {table.plain} MOVE PARTITION {month} TO DISK 's3'")
    table.move("2025-06-01")
    table.trim()
    traffic.delay = options.delay

    def empty_caches():
        for name in _CACHES:
            node.sql(f"SYSTEM DROP {name} CACHE")

    cold, warm = {}, {}
    with proxy(table.config(), table.folder) as hybrid:
        for name, query in logs.QUERIES.items():
            both = {
                "lake": logs.asking(hybrid, query, table.name, FIRST_RUN),
                "disk": logs.asking(node, query, table.plain),
            }
            repeated, expected = (
                {"repeated": logs.asking(hybrid, query, table.name)},
                both["disk"](),
            )
            cold[name] = race_counting(both, traffic, options.rounds, expected, empty_caches)
            warm[name] = race_counting(both | repeated, traffic, options.rounds, expected, list)
    lake = sum(task.file.file_size_in_bytes for task in table.iceberg().scan().plan_files())
    parts = node.sql(
        "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND disk_name = 's3'"
    )
    return cold, warm, lake, int(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=float, default=0.02, help="added to each request")
    options = parser.parse_args()
    with scratch() as folder, s3_server(folder) as store, relay(store.ports["s3.port"]) as traffic:
        url = f"http://127.0.0.1:{traffic.port}"
        with logs.server(_STORAGE.format(url=url, key=KEY, secret=SECRET)) as node:
            cold, warm, lake, parts = measure(node, store, traffic, options)
    print(f"\nMedians of {options.rounds}; {options.rows:,} rows; {machine()}")
    for title, results in (("Cold", cold), ("Warm", warm)):
        print()
        print_table(
            [f"{title}: lake / S3 disk", "ms", "Requests", "MB read"],
            [
                [name]
                + [
                    f"{each['lake'][at] * scale:{form}} / {each['disk'][at] * scale:{form}}"
                    for at, (scale, form) in enumerate([(1000, ".0f"), (1, ".0f"), (1e-6, ".1f")])
                ]
                for name, each in results.items()
            ],
        )
        times = [{who: found[0] for who, found in each.items()} for each in results.values()]
        for who in sorted(times[0].keys() - {"disk"}):
            print(f"{who}: {speed_up(times, who, 'disk'):.2f} times as fast, geometric mean")
    print(f"\nStored: {lake / 1e6:.0f} MB in the lake, {parts / 1e6:.0f} MB on the S3 disk")


if __name__ == "__main__":
    main()
