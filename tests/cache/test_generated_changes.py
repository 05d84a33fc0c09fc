"""The same generated queries, over a warm cache, after each kind of change."""

import collections
import dataclasses

from hybridproxy.embedded.node import wait_until
from tests.answers.differential import compare, generated_tables
from tests.answers.queries import generate
from tests.support.proxy import run
from tests.support.stack import change_accounts

LOGIN = {"user": "tenant", "password": "tenant"}
POLICY = "<g0><filter>code != 'DE'</filter></g0>"


def test_no_change_leaves_a_stale_answer(tmp_path):
    with generated_tables(tmp_path, 1) as (stack, hybrid, [schema]):
        generated = (generate(schema, seed) for seed in range(40))
        queries = [dataclasses.replace(each, params=each.params | LOGIN) for each in generated]

        def ask_all():
            tally = collections.Counter()
            faults = [compare(stack.oracle, hybrid, query, tally) for query in queries]
            assert [fault for fault in faults if fault] == []
            return tally

        assert ask_all()["cache hit"] > 10

        moved = run("move", "db.g0", "b", "2025-06-20", "--config", hybrid.config)
        assert moved.returncode == 0, moved.stderr
        assert ask_all()["cache hit"] > 10

        stack.open_catalog().load_table("lake.g0").delete("id >= 100 AND id < 200")
        stack.oracle.sql("DELETE FROM db.g0 WHERE id >= 100 AND id < 200")
        count = "SELECT count() FROM db.g0"
        wait_until(lambda: hybrid.sql(count) == stack.oracle.sql(count), "the commit", 30)
        assert ask_all()["cache hit"] > 10

        change_accounts(stack, hybrid, "</events>", f"</events>{POLICY}")
        assert stack.oracle.sql(count, **LOGIN) != stack.oracle.sql(count)
        assert ask_all()["pushdown"] > 10

        change_accounts(stack, hybrid, "<password>tenant<", "<password>new<")
        refused = ask_all()
        assert (refused["invalid"], refused["invalid, yet answered"]) == (len(queries), 0)
