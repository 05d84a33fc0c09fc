"""What each of the planner's small rules gains, on a query that it is meant for.

The statement is planned with the rule and without it, and both go straight to ClickHouse.

python -m benchmarks.rules [--rows N] [--rounds N]
"""

import argparse
import asyncio
from unittest import mock

from benchmarks import logs
from benchmarks.race import checker, machine, print_table, race
from hybridproxy.clickhouse.client import connect
from hybridproxy.config.load import load
from hybridproxy.planner.rewrite import skip_predicate
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.router import Router
from hybridproxy.router.side_queries import OwnSideQueries
from hybridproxy.tables.runtime.registry import Registry
from tests.mover.tiering import Tiering

HALF = "2025-04-01"


def without(module, function):
    return lambda: mock.patch.object(module, function, return_value=None)


# By name: the query, and what turns the rule off.
CASES = {
    "skip_predicate, in the lake": (
        "SELECT status, count() FROM $T GROUP BY status ORDER BY status",
        without(skip_predicate, "_skip_in_iceberg"),
    ),
    "skip_predicate, in the hot table": (
        "SELECT status, count() FROM $T GROUP BY status ORDER BY status",
        without(skip_predicate, "_skip_in_merge_tree"),
    ),
    "skip_predicate, for a projection": (
        logs.QUERIES["by projection"],
        without(skip_predicate, "_skip_in_merge_tree"),
    ),
}


def tiered(node, rows):
    """Half of its rows are in the lake alone."""
    options = {"cluster": "", "key": "time", "keys": {"trim_grace": "6s"}}
    table = Tiering([node], "logs", logs.COLUMNS, logs.ENGINE, **options).create()
    table.fill(logs.rows(rows))
    for each in (table.local, table.plain):
        node.sql(f"OPTIMIZE TABLE {each} FINAL")
    table.move(HALF)
    table.trim()
    return table


async def first_attempt(table, query):
    """The statement that a proxy with no cache would send first."""
    config = load(table.path)
    registry = Registry(table.path, config, publish=False)
    router, server = Router(registry), connect(config.upstream)
    request = QueryRequest(
        query.replace("$T", table.name),
        OwnSideQueries(server),
        replica=server.url,
        no_cache=True,
        repeatable=True,
    )
    try:
        await registry.refresh()
        return (await router.route(request)).attempts[0].statement
    finally:
        for each in (router, registry, server):
            await each.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--rounds", type=int, default=31)
    options, rows = parser.parse_args(), []
    with logs.server() as node:
        table = tiered(node, options.rows)
        for name, (query, turned_off) in CASES.items():
            statements = {"with": asyncio.run(first_attempt(table, query))}
            with turned_off():
                statements["without"] = asyncio.run(first_attempt(table, query))
            if statements["with"] == statements["without"]:
                raise SystemExit(f"{name} did not apply. It may need more --rows.")
            contenders = {key: logs.asking(node, sql, "") for key, sql in statements.items()}
            expected = logs.asking(node, query, table.plain)()
            times = race(contenders, options.rounds, checker(expected))
            figures = [1000 * times["without"], 1000 * times["with"]]
            gain = 1 - times["with"] / times["without"]
            rows.append([name, *(f"{each:.1f}" for each in figures), f"{gain:.0%}"])
    print(f"\nMedians of {options.rounds}; {options.rows:,} rows; {machine()}\n")
    print_table(["Rule", "Without, ms", "With, ms", "Time saved"], rows)


if __name__ == "__main__":
    main()
