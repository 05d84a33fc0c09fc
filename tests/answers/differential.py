"""Compare the proxy with the oracle on generated queries over generated schemas.

For a long run: python -m tests.answers.differential --queries 20000 --schemas 12
"""

import argparse
import collections
import contextlib
import http.client
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hybridproxy.embedded.node import Reply
from tests.answers import schemas
from tests.answers.compare import NAMES_AND_TYPES, difference
from tests.answers.native import compare_native
from tests.answers.queries import generate
from tests.support.proxy import NATIVE, proxy, run
from tests.support.stack import servers

_SEEN_IN_THE_LOG = {
    "runs that read a rollup": "AS _hp_[r]ollup",
    "runs that read local columns": "__[l]ocal__",
    "runs that read where a locator points": "/[*] located",
    "runs that keep top groups": "GROUP BY [^()]*(HAVING .*)? ORDER BY .* LIMIT [0-9]+ UNION [A]LL",
}
NO_CACHE = {"Cache-Control": "no-cache"}


@contextlib.contextmanager
def generated_tables(folder, count, only_moved=False):
    with servers(folder, timezone=schemas.ZONE) as stack:
        for node in (stack.initiator, stack.oracle):  # the far shard lacks the lookup table
            node.sql(
                "CREATE TABLE db.regions ENGINE = TinyLog AS SELECT code, region FROM db.countries"
            )
        seeds = [n for n in range(count) if n % schemas.LAYOUTS == schemas.MOVED or not only_moved]
        made = [schemas.create(stack, seed) for seed in seeds]
        config = stack.config() | {"tables": {f"db.{each.name}": each.config for each in made}}
        with proxy(config | NATIVE | {"trim_grace": "3s"}, folder) as hybrid:
            for each in (each for each in made if each.move_to):
                for verb, *words in (["move", "hot_from", each.move_to], ["trim", "--force"]):
                    done = run(verb, f"db.{each.name}", *words, "--config", hybrid.config)
                    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
            yield stack, hybrid, made


def ask(endpoint, sql, params, headers=None):
    """A failure in mid-stream counts like any other."""
    try:
        return endpoint.request(sql, params, headers)
    except http.client.IncompleteRead as error:
        return Reply(500, {"x-clickhouse-exception-code": "in mid-stream"}, error.partial)


def compare(oracle, hybrid, query, tally, cached=True):
    """Gives the first fault. Where the cache applies, it asks twice: cold, then warm."""
    params = NAMES_AND_TYPES | query.params
    expected = ask(oracle, query.sql, params)
    if expected.status != 200:
        tally["invalid"] += 1
        refused = ask(hybrid, query.sql, params).status != 200
        tally["invalid, yet answered"] += not refused
        return None
    if "extremes" in f"{query.sql}{params}" and "Tuple(" in expected.text.split("\n")[1]:
        tally["undefined"] += 1  # on the oracle too, it depends on how the rows fall into blocks
        return None
    reply = ask(hybrid, query.sql, params, None if cached else NO_CACHE)
    replies = [reply]
    if reply.headers.get("x-hybrid-cache", "off") != "off":
        replies.append(ask(hybrid, query.sql, params))
        tally[f"cache {replies[1].headers.get('x-hybrid-cache')}"] += 1
    tally[reply.headers.get("x-hybrid-plan")] += 1
    for each in replies:
        if fault := difference(expected, each, query.ordered):
            kind, cache = each.headers.get("x-hybrid-plan"), each.headers.get("x-hybrid-cache")
            return f"{fault}\n  {kind}, cache {cache}, {query.params}\n  {query.sql}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--schemas", type=int, default=schemas.LAYOUTS)
    parser.add_argument("--first", type=int, default=0, help="the first query's seed")
    parser.add_argument("--moved", action="store_true", help="only on the tables that were moved")
    parser.add_argument(
        "--native-every", type=int, default=1, help="ask each Nth query over TCP too"
    )
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        generated_tables(Path(folder), arguments.schemas, arguments.moved) as (stack, hybrid, made),
        ThreadPoolExecutor(arguments.threads) as pool,
    ):

        def check(seed):
            own, turn = collections.Counter(), seed // len(made)
            query = generate(made[seed % len(made)], seed)
            fault = compare(stack.oracle, hybrid, query, own, cached=turn % 2 == 0)
            if not fault and turn % arguments.native_every == 0:
                fault = compare_native(stack.oracle, hybrid, query, own, turn % 3 == 0)
            return fault, own

        tally = collections.Counter()
        seeds = range(arguments.first, arguments.first + arguments.queries)
        for seed, (fault, own) in zip(seeds, pool.map(check, seeds), strict=True):
            tally += own + collections.Counter(queries=1, different=bool(fault))
            if fault or own["view"]:
                print(f"seed {seed}: {fault or 'right, but from the view'}", flush=True)
            if tally["queries"] % 1000 == 0:
                print(dict(tally), flush=True)
        stack.initiator.sql("SYSTEM FLUSH LOGS")
        for label, pattern in _SEEN_IN_THE_LOG.items():
            counted = stack.initiator.sql(
                "SELECT uniqExact(query) FROM system.query_log WHERE type = 'QueryFinish' "
                f"AND query_kind = 'Select' AND match(query, '{pattern}')"
            )
            tally[label] = int(counted)
    print(dict(tally))
    return bool(tally["different"])


if __name__ == "__main__":
    sys.exit(main())
