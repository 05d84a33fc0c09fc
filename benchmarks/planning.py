"""What planning adds to a query, beside ClickHouse's answer to `SELECT 1` in the same run.

repeated  a statement that was planned before
new       one with a date that was never seen, as a sliding dashboard sends

Both are all that happens between reading a request and sending it on, side queries included.
The check of row policies runs beside the statement, and so is not in them.
"""

import argparse
import asyncio
import datetime
import itertools
import statistics
import time

from benchmarks import peers
from benchmarks.race import machine, print_table
from hybridproxy.clickhouse.client import connect
from hybridproxy.config.load import load
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.router import Router
from hybridproxy.router.side_queries import OwnSideQueries
from hybridproxy.tables.runtime.registry import Registry
from tests.support.proxy import proxy
from tests.support.stack import tiered

QUERIES = {
    "totals": "SELECT count(), sum(revenue) FROM db.events WHERE event_date >= '$DAY'",
    "time series": (
        "SELECT toStartOfDay(event_time) AS t, device, uniq(user_id) AS users FROM db.events "
        "WHERE event_date >= toDate('$DAY') AND status IN (200, 301) GROUP BY t, device ORDER BY t"
    ),
    "star join": (
        "WITH e AS (SELECT * FROM db.events WHERE event_date >= '$DAY') "
        "SELECT c.region AS region, avg(e.score) AS score FROM e "
        "LEFT JOIN db.countries AS c ON e.country = c.code GROUP BY region ORDER BY score DESC"
    ),
    "top rows": "SELECT * FROM db.events WHERE event_date >= '$DAY' ORDER BY revenue DESC LIMIT 50",
    "computed bound": (
        "SELECT count() FROM db.events WHERE event_date >= toStartOfWeek(toDate('$DAY'))"
    ),
}


async def measure(path, rounds):
    config = load(path)
    registry = Registry(path, config, publish=False)
    router, server = Router(registry), connect(config.upstream)
    following = asyncio.create_task(registry.run())

    async def timed(work):
        started = time.perf_counter()
        await work
        return time.perf_counter() - started

    async def route(query, days):
        sql = query.replace("$DAY", str(datetime.date(2025, 6, 1) - datetime.timedelta(days)))
        request = QueryRequest(sql, OwnSideQueries(server), replica=server.url)
        if (kind := (await router.route(request)).attempts[0].kind) != "pushdown":
            raise SystemExit(f"Planned as {kind}: {sql}")

    try:
        await registry.refresh()
        results, unseen = {}, itertools.count(1)
        for name, query in QUERIES.items():
            await route(query, 0)
            seconds = {"repeated": [], "new": [], "SELECT 1": []}
            for _ in range(rounds):
                seconds["repeated"].append(await timed(route(query, 0)))
                seconds["new"].append(await timed(route(query, next(unseen))))
                seconds["SELECT 1"].append(await timed(server.execute("SELECT 1")))
            results[name] = {kind: statistics.median(each) for kind, each in seconds.items()}
        return results
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)
        for each in (router, registry, server):
            await each.close()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    with (
        peers.scratch() as folder,
        tiered(folder, 10_000) as stack,
        proxy(stack.config(), folder) as publishing,
    ):
        results = asyncio.run(measure(publishing.config, rounds))
    print(f"\nMedians of {rounds}, in ms and as a ratio to SELECT 1; {machine()}\n")
    print_table(
        ["query", "repeated", "new", "SELECT 1"],
        [
            [name, *(f"{s * 1000:.2f} ({s / times['SELECT 1']:.2f})" for s in times.values())]
            for name, times in results.items()
        ],
    )


if __name__ == "__main__":
    main()
