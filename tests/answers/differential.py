"""Compare the proxy with the oracle on generated queries over generated schemas.

For a long run: python -m tests.answers.differential --queries 20000 --schemas 12
"""

import argparse
import collections
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.answers import schemas
from tests.answers.compare import NAMES_AND_TYPES, difference
from tests.answers.queries import generate
from tests.support.proxy import proxy
from tests.support.stack import servers

NO_CACHE = {"Cache-Control": "no-cache"}


@contextlib.contextmanager
def generated_tables(folder, count):
    with servers(folder, timezone=schemas.ZONE) as stack:
        for node in (stack.initiator, stack.oracle):  # the far shard lacks the lookup table
            node.sql(
                "CREATE TABLE db.regions ENGINE = TinyLog AS SELECT code, region FROM db.countries"
            )
        made = [schemas.create(stack, seed) for seed in range(count)]
        config = stack.config() | {"tables": {f"db.{each.name}": each.config for each in made}}
        with proxy(config, folder) as hybrid:
            yield stack, hybrid, made


def compare(oracle, hybrid, query, tally):
    """Ask without the cache, and where it applies, with it cold and warm. Gives the first fault."""
    params = NAMES_AND_TYPES | query.params
    expected = oracle.request(query.sql, params)
    if expected.status != 200:
        tally["invalid"] += 1
        refused = hybrid.request(query.sql, params).status != 200
        tally["invalid, yet answered"] += not refused
        return None
    reply = hybrid.request(query.sql, params)
    replies = [reply]
    if reply.headers.get("x-hybrid-cache", "off") != "off":
        replies += [hybrid.request(query.sql, params), hybrid.request(query.sql, params, NO_CACHE)]
        tally[f"cache {replies[1].headers.get('x-hybrid-cache')}"] += 1
    tally[reply.headers.get("x-hybrid-plan")] += 1
    for each in replies:
        if fault := difference(expected, each, query.ordered):
            rung, cache = each.headers.get("x-hybrid-plan"), each.headers.get("x-hybrid-cache")
            return f"{fault}\n  {rung}, cache {cache}, {query.params}\n  {query.sql}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--schemas", type=int, default=schemas.LAYOUTS)
    parser.add_argument("--first", type=int, default=0, help="the first query's seed")
    arguments = parser.parse_args()
    tally = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        generated_tables(Path(folder), arguments.schemas) as (stack, hybrid, made),
    ):
        for seed in range(arguments.first, arguments.first + arguments.queries):
            query = generate(made[seed % len(made)], seed)
            if fault := compare(stack.oracle, hybrid, query, tally):
                tally["different"] += 1
                print(f"seed {seed}: {fault}", flush=True)
            if (seed + 1) % 1000 == 0:
                print(dict(tally), flush=True)
    print(dict(tally))
    return bool(tally["different"])


if __name__ == "__main__":
    sys.exit(main())
