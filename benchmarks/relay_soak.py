"""1,000 connections for five minutes, while the file is reloaded. Needs `wrk` on PATH.

python -m benchmarks.relay_soak
"""

import argparse
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.race import machine, print_table
from benchmarks.relay_peers import megabytes, node_and_proxy, wrk
from hybridproxy.config.edit import set_watermark
from hybridproxy.model import TableName
from hybridproxy.proxy.sockets import allow_many_files

RELOAD_SECONDS = 5
PLANNED = "/?query=SELECT+throwIf(sum(n)+!=+499500)+FROM+db.numbers"  # a wrong answer fails
GROWTH_ALLOWED = 1.05


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--connections", type=int, default=1000)
    options = parser.parse_args()
    allow_many_files()

    planned = max(1, options.connections // 10)
    shares = {"/?query=SELECT+1": options.connections - planned, PLANNED: planned}
    memory, splits = [], set()
    with node_and_proxy() as (_, hybrid), ThreadPoolExecutor() as pool:
        loads = [
            pool.submit(wrk, hybrid.url + path, count, options.seconds)
            for path, count in shares.items()
        ]
        while not all(load.done() for load in loads):
            time.sleep(RELOAD_SECONDS)
            memory.append(megabytes(hybrid.pid, "VmRSS"))
            splits.add(hybrid.sql("SHOW CREATE db.numbers"))
            set_watermark(hybrid.config, TableName("db", "numbers"), "split", str(len(memory)))
            hybrid.process.send_signal(signal.SIGHUP)
        rates, failures = zip(*(load.result() for load in loads), strict=True)

    quarter = max(1, len(memory) // 4)  # the first one is for warming up
    early, late = map(statistics.median, (memory[quarter : 2 * quarter], memory[-quarter:]))
    print(machine(), end="\n\n")
    print_table(
        [f"{options.connections:,} connections for {options.seconds} s", ""],
        [
            ["Queries", f"{sum(rates) * options.seconds:,.0f}"],
            ["Errors", sum(failures)],
            ["Reloads", len(memory)],
            ["Definitions seen", len(splits)],
            ["Resident MB, second quarter", f"{early:.0f}"],
            ["Resident MB, last quarter", f"{late:.0f}"],
        ],
    )
    raise SystemExit(bool(sum(failures)) or late > early * GROWTH_ALLOWED or len(splits) < 2)


if __name__ == "__main__":
    main()
