"""Generated queries on a table of many types: a trial finds no difference where there is none."""

import json

import pytest

from tests.answers import schemas
from tests.answers.queries import generate
from tests.support.proxy import run, write_config
from tests.support.query_log import flush_log
from tests.support.stack import servers

QUERIES = 12


@pytest.mark.slow
def test_before_the_first_trim_and_before_the_second(tmp_path):
    with servers(tmp_path, timezone=schemas.ZONE) as stack:
        node, schema = stack.initiator, schemas.create(stack, schemas.LAYOUTS - 1)
        node.sql(
            "CREATE TABLE db.regions ENGINE = TinyLog AS SELECT code, region FROM db.countries"
        )
        name = f"db.{schema.name}"
        path = write_config(stack.config(tables={name: schema.config}, trim_grace="0s"), tmp_path)

        def command(verb, *words):
            done = run(verb, name, *words, "--config", path)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        def outcomes():
            found = json.loads(command("trial", "--json"))
            assert found["moved_rows"]["outcome"] == "equal"
            return [each["outcome"] for each in found["queries"]]

        queries = [generate(schema, seed) for seed in range(QUERIES)]
        answered = sum(node.request(each.sql, each.params).status == 200 for each in queries)
        flush_log(node)
        command("move", "hot_from", "2025-03-10")
        assert outcomes() == ["equal"] * answered
        command("trim", "--force")
        command("move", "hot_from", schema.move_to)
        assert outcomes() == ["equal"] * answered
        assert answered > QUERIES // 2
