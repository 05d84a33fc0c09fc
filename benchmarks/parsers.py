"""The project's parser beside sqlglot: what each reads, what a round trip changes, and the time.

python -m benchmarks.parsers [--queries N]

The statements are generated ones that ClickHouse accepts. Each is parsed and turned into text again
with no change, as a rewrite would, and the answer to that text is compared with the original's.
"""

import argparse
import collections
import logging
import time

import sqlglot

from benchmarks.peers import scratch
from benchmarks.race import machine, print_table, race
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from tests.answers.compare import NAMES_AND_TYPES, difference
from tests.answers.differential import ask, generated_tables
from tests.answers.queries import generate


def ours(text):
    query = parse_query(text)
    return text[query.start :]  # a rewrite is spliced from the text, by the spans


def theirs(text):
    return sqlglot.parse_one(text, read="clickhouse").sql("clickhouse")


PARSERS = {"hybridproxy": ours, f"sqlglot {sqlglot.__version__}": theirs}
LONG_IN = f"SELECT count() FROM t WHERE id IN ({', '.join(map(str, range(10_000)))})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=1000)
    options, valid = parser.parse_args(), 0
    tallies = {name: collections.Counter() for name in PARSERS}
    logging.getLogger("sqlglot").setLevel(logging.ERROR)
    with scratch() as folder, generated_tables(folder, 4) as (stack, _, made):
        for seed in range(options.queries):
            query = generate(made[seed % len(made)], seed)
            params = NAMES_AND_TYPES | query.params
            if (expected := ask(stack.oracle, query.sql, params)).status != 200:
                continue
            valid += 1
            for name, round_trip in PARSERS.items():
                started = time.perf_counter()
                try:
                    text = round_trip(query.sql)
                except (SqlError, sqlglot.errors.SqlglotError):
                    continue
                tallies[name].update(read=1, seconds=time.perf_counter() - started)
                answer = ask(stack.oracle, text, params)
                tallies[name]["same"] += not difference(expected, answer, query.ordered)
    long_in = race({name: lambda _, run=run: run(LONG_IN) for name, run in PARSERS.items()})
    print(f"{valid:,} valid statements; {machine()}\n")
    print_table(
        ["", "Read", "Same answer", "Mean, ms", "An IN of 10,000, ms"],
        [
            [
                name,
                *(each["read"], each["same"]),
                *(f"{1000 * each['seconds'] / each['read']:.2f}", f"{1000 * long_in[name]:.1f}"),
            ]
            for name, each in tallies.items()
        ],
    )


if __name__ == "__main__":
    main()
