"""The lake on a real S3 server, beside MergeTree parts that were moved to an S3 disk.

python -m benchmarks.s3 [--rows N] [--rounds N] [--delay SECONDS] [WORKLOAD ...]

Both keep the last month on the local disk. In a cold run ClickHouse's caches of marks and metadata
are empty. In a warm one they are not, and the S3 disk also runs with a file system cache that is as
large as our `keep_local`. The proxy's own cache is used only where said.
"""

import argparse
import collections
import contextlib
import statistics

from benchmarks import logs, workloads
from benchmarks.cold import FIRST_RUN
from benchmarks.peers import scratch
from benchmarks.race import checker, machine, print_table, race, speed_up
from tests.mover.store import KEY, SECRET, Store
from tests.support.proxy import proxy
from tests.support.tcp import relay

_STORAGE = """<filesystem_caches_path>{folder}/caches/</filesystem_caches_path>
<storage_configuration>
  <disks>
    <s3>
      <type>s3</type><endpoint>{url}/bench/parts/</endpoint>
      <access_key_id>{key}</access_key_id><secret_access_key>{secret}</secret_access_key>
    </s3>
    <s3_cached>
      <type>cache</type><disk>s3</disk><path>parts</path><max_size>{size}</max_size>
      <max_file_segment_size>4Mi</max_file_segment_size><boundary_alignment>1Mi</boundary_alignment>
    </s3_cached>
  </disks>
  <policies><tiered><move_factor>0</move_factor><volumes>
    <default><disk>default</disk></default><cold><disk>s3_cached</disk></cold>
  </volumes></tiered></policies>
</storage_configuration>"""
_CACHES = ("MARK", "INDEX MARK", "PRIMARY INDEX", "ICEBERG METADATA", "PARQUET METADATA")
_UNCACHED = {"enable_filesystem_cache": "0"}
_LAKE, _DISK, _CACHED_DISK, _REPEATED = "lake", "S3 disk", "S3 disk with its cache", "repeated"


@contextlib.contextmanager
def s3_server(folder):
    store = Store(folder / "store")
    try:
        store.start()
        store.files().create_dir("bench")
        yield store
    finally:
        store.stop()


def tiered_both_ways(node, store, traffic, workload):
    """Gives the table, whose plain twin has the same months on the S3 disk."""
    url = f"http://127.0.0.1:{traffic.port}"
    catalog = {"type": "sql", "uri": f"sqlite:///{store.folder}/catalog.db", **store.properties}
    catalog |= {"warehouse": "s3://bench/lake", "clickhouse.endpoint": url}
    table = workload.loaded(node, catalog=catalog)
    old = f"table = '{table.stem}_plain' AND partition < '202506'"
    size = workloads.bytes_on_disk(node, old) // 10
    node.stop()  # the size of a cache is in the server's configuration
    node.extra_config = _STORAGE.format(
        url=url, key=KEY, secret=SECRET, folder=node.folder, size=size
    )
    node.start()
    node.sql(f"ALTER TABLE {table.plain} MODIFY SETTING storage_policy = 'tiered'")
    for month in range(202501, 202506):
        node.sql(f"ALTER TABLE {table.plain} MOVE PARTITION {month} TO DISK 's3_cached'")
    table.move(workloads.HOT_FROM)
    table.trim()
    return table


def race_counting(contenders, expected, traffic, rounds, between=None):
    """Median seconds, requests and bytes, by query and contender.

    Each round goes through all queries, as a dashboard does, so they share a file system cache.
    `between` runs before each, off the clock.
    """
    counted = collections.defaultdict(list)

    def reset():
        if between:
            between()
        traffic.requests = traffic.received = 0

    def count(key, _, answer):
        query, who = key
        checker(expected[query])(who, 0, answer)
        counted[key].append((traffic.requests, traffic.received))
        reset()

    reset()
    results = collections.defaultdict(dict)
    for key, seconds in race(contenders, rounds, count).items():
        query, who = key
        results[query][who] = seconds, *map(statistics.median, zip(*counted[key][1:], strict=True))
    return results


def measure(node, traffic, table, queries, rounds):
    def empty_caches():
        for name in _CACHES:
            node.sql(f"SYSTEM DROP {name} CACHE")

    with proxy(table.config(), table.folder) as hybrid:
        both, further = {}, {}
        for name, query in queries.items():
            both[name, _LAKE] = logs.asking(hybrid, query, table.name, FIRST_RUN)
            both[name, _DISK] = logs.asking(node, query, table.plain, settings=_UNCACHED)
            further[name, _CACHED_DISK] = logs.asking(node, query, table.plain)
            further[name, _REPEATED] = logs.asking(hybrid, query, table.name)
        expected = {name: both[name, _DISK]() for name in queries}
        return {
            "Cold": race_counting(both, expected, traffic, rounds, empty_caches),
            "Warm": race_counting(both | further, expected, traffic, rounds),
        }


def report(title, results):
    shown = [who for who in next(iter(results.values())) if who != _REPEATED]
    figures = [(1000, ".0f"), (1, ".0f"), (1e-6, ".1f")]
    print()
    print_table(
        [f"{title}: {' / '.join(shown)}", "ms", "Requests", "MB read"],
        [
            [name]
            + [
                " / ".join(f"{each[who][at] * scale:{form}}" for who in shown)
                for at, (scale, form) in enumerate(figures)
            ]
            for name, each in results.items()
        ],
    )
    times = [{who: found[0] for who, found in each.items()} for each in results.values()]
    for ours in sorted(times[0].keys() & {_LAKE, _REPEATED}):
        for peer in shown[1:]:
            mean, worst = speed_up(times, ours, peer), min(t[peer] / t[ours] for t in times)
            print(f"{ours}: {mean:.2f} times as fast as the {peer}, and {worst:.2f} at worst")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["requests", "logs"])
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=float, default=0.02, help="added to each request")
    options = parser.parse_args()
    print(f"Medians of {options.rounds}; {options.rows:,} rows; {machine()}")
    for name in options.workloads:
        workload = workloads.workload(name, options.rows)
        with (
            scratch() as folder,
            s3_server(folder) as store,
            relay(store.ports["s3.port"]) as traffic,
            logs.server() as node,
        ):
            table = tiered_both_ways(node, store, traffic, workload)
            traffic.delay = options.delay
            for mode, found in measure(
                node, traffic, table, workload.queries, options.rounds
            ).items():
                report(f"{name}, {mode.lower()}", found)
            lake = sum(task.file.file_size_in_bytes for task in table.iceberg().scan().plan_files())
            parts = workloads.bytes_on_disk(node, "disk_name = 's3_cached'")
        print(f"\nStored: {lake / 1e6:.0f} MB in the lake, {parts / 1e6:.0f} MB on the S3 disk")


if __name__ == "__main__":
    main()
