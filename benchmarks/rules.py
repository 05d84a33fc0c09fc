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
from hybridproxy.planner import planner
from hybridproxy.planner.rewrite import latest_rows, predicate_last, skip_predicate
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.router import Router
from hybridproxy.router.side_queries import OwnSideQueries
from hybridproxy.tables.runtime.registry import Registry
from tests.mover.tiering import Tiering

BY_TIME = "MergeTree PARTITION BY toYYYYMM(time) ORDER BY time"
HALF = "2025-04-01"


def without_predicate_last():
    rules = [each for each in planner.RULES.branch if each is not predicate_last.predicate_last]
    return mock.patch.object(planner, "RULES", planner.RULES._replace(branch=rules))


def without(module, function, result=None):
    return lambda: mock.patch.object(module, function, return_value=result)


# By name: the table's engine, the query, and what turns the rule off.
CASES = {
    "skip_predicate, in the lake": (
        logs.ENGINE,
        "SELECT status, count() FROM $T GROUP BY status ORDER BY status",
        without(skip_predicate, "_skip_in_iceberg"),
    ),
    "skip_predicate, in the hot table": (
        logs.ENGINE,
        "SELECT status, count() FROM $T GROUP BY status ORDER BY status",
        without(skip_predicate, "_skip_in_merge_tree"),
    ),
    "skip_predicate, for a projection": (
        logs.ENGINE,
        logs.QUERIES["by projection"],
        without(skip_predicate, "_skip_in_merge_tree"),
    ),
    "predicate_last": (
        logs.ENGINE,
        "SELECT count() FROM $T WHERE path = '/api/items/25000'",
        without_predicate_last,
    ),
    "latest_rows._unfiltered": (
        BY_TIME,
        "SELECT * FROM $T ORDER BY time DESC LIMIT 20",
        without(latest_rows, "_unfiltered", ""),
    ),
}


def tiered(node, stem, engine, rows):
    """Half of its rows are in the lake alone."""
    options = {"cluster": "", "key": "time", "keys": {"trim_grace": "6s"}}
    table = Tiering([node], stem, logs.COLUMNS, engine, **options).create()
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
        tables = {
            engine: tiered(node, f"logs{number}", engine, options.rows)
            for number, engine in enumerate([logs.ENGINE, BY_TIME])
        }
        for name, (engine, query, turned_off) in CASES.items():
            table = tables[engine]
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
