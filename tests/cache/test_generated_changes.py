"""The same generated queries, over a warm cache, after each kind of change."""

import collections
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridproxy.embedded.node import wait_until
from tests.answers import schemas
from tests.answers.differential import compare, generated_tables
from tests.answers.queries import generate
from tests.answers.test_generated import QUERIES_EACH
from tests.support.proxy import run
from tests.support.stack import change_accounts

LOGIN = {"user": "tenant", "password": "tenant"}
POLICY = "".join(f"<g{n}><filter>code != 'DE'</filter></g{n}>" for n in range(schemas.LAYOUTS))


@pytest.mark.slow
def test_no_change_leaves_a_stale_answer(tmp_path):
    with (
        generated_tables(tmp_path, schemas.LAYOUTS) as (stack, hybrid, made),
        ThreadPoolExecutor(3) as pool,
    ):
        generated = (generate(schema, seed) for schema in made for seed in range(QUERIES_EACH))
        queries = [dataclasses.replace(each, params=each.params | LOGIN) for each in generated]

        def ask_all():
            tallies = [collections.Counter() for _ in queries]
            faults = pool.map(functools.partial(compare, stack.oracle, hybrid), queries, tallies)
            assert [fault for fault in faults if fault] == []
            return sum(tallies, collections.Counter())

        assert ask_all()["cache hit"] > 10

        moved = run("move", "db.g0", "b", "2025-06-20", "--config", hybrid.config)
        assert moved.returncode == 0, moved.stderr
        assert ask_all()["cache hit"] > 10

        for name, moved in ((schema.name, schema.move_to) for schema in made):
            cold = f"SELECT id FROM db.{name} WHERE _segment = 'cold' ORDER BY id LIMIT 50"
            doomed = f"id IN ({', '.join(hybrid.sql(cold).split())})"
            stack.open_catalog().load_table(f"{'db' if moved else 'lake'}.{name}").delete(doomed)
            stack.oracle.sql(f"DELETE FROM db.{name} WHERE {doomed}")
        count = "SELECT " + " + ".join(f"(SELECT count() FROM db.{s.name})" for s in made) + " AS n"
        wait_until(lambda: hybrid.sql(count) == stack.oracle.sql(count), "the commits", 30)
        assert ask_all()["cache hit"] > 10

        change_accounts(stack, hybrid, "</events>", f"</events>{POLICY}")
        assert stack.oracle.sql(count, **LOGIN) != stack.oracle.sql(count)
        assert ask_all()["pushdown"] > 10

        change_accounts(stack, hybrid, "<password>tenant<", "<password>new<")
        refused = ask_all()
        assert (refused["invalid"], refused["invalid, yet answered"]) == (len(queries), 0)
