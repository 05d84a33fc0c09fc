import collections

import pytest

from tests.answers import schemas
from tests.answers.differential import compare, generated_tables
from tests.answers.native import compare_native
from tests.answers.queries import generate

pytestmark = pytest.mark.slow

QUERIES_EACH = 50
NATIVE_QUERIES_EACH = 20


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    with generated_tables(tmp_path_factory.mktemp("generated"), schemas.LAYOUTS) as started:
        yield started


@pytest.mark.parametrize("layout", range(schemas.LAYOUTS))
def test_generated_queries_match_the_oracle(generated, layout):
    stack, hybrid, made = generated
    tally = collections.Counter()
    faults = [
        compare(stack.oracle, hybrid, generate(made[layout], seed), tally, cached=seed % 2 == 0)
        for seed in range(QUERIES_EACH)
    ]
    assert [fault for fault in faults if fault] == []
    assert tally["pushdown"] + tally["single"] > QUERIES_EACH / 2, tally
    assert tally["cache hit"] > 0, tally


@pytest.mark.parametrize("layout", range(schemas.LAYOUTS))
def test_generated_queries_match_the_oracle_over_the_native_protocol(generated, layout):
    stack, hybrid, made = generated

    def counts():
        planned = hybrid.metric("hybridproxy_queries_total", plan="pushdown") or 0
        return planned, hybrid.metric("hybridproxy_cache_requests_total", outcome="hit") or 0

    tally, before = collections.Counter(), counts()
    faults = [
        compare_native(stack.oracle, hybrid, generate(made[layout], seed), tally, seed % 2 == 0)
        for seed in range(NATIVE_QUERIES_EACH)
    ]
    assert [fault for fault in faults if fault] == []
    assert tally["native"] > NATIVE_QUERIES_EACH / 2, tally
    assert all(now > then for now, then in zip(counts(), before, strict=True))


@pytest.mark.parametrize(
    ("layout", "where", "segments"),
    [
        (0, "ts >= toDateTime('2025-09-01 00:00:00')", "hot"),  # through `derived`
        (0, "ts >= toDateTime('2025-08-31 23:59:59')", "hot,warm"),
        (0, "day >= '2025-09-01'", "hot"),
        (0, "day > DATE '2025-08-31'", "hot"),
        (0, "0 OR toDate('2025-08-31') <= day", "hot,warm"),
        (0, "day >= toDate('2025-08-32')", "hot,warm,cold"),  # which is 1970 to ClickHouse
        (2, "id < 500", "cold"),
        (2, "id <= 500", "warm,cold"),
        (1, "day > '2025-05-15' AND day < '2025-09-01'", "warm"),  # the other way round
        (1, "day = '2025-05-15'", "warm,cold"),
        (2, "id BETWEEN 500 AND 1000", "warm"),
        (2, f"id IN ({', '.join(map(str, range(300)))})", "cold"),
        (3, "tenant = 5", "warm"),  # a guard that is not a range
        (3, "tenant IN (4, 6) OR tenant = 8", "hot,cold"),
        (4, "ms >= '2025-09-01 00:00:00.250' AND code = 'DE'", "warm"),
        (5, "code > 'JP'", "hot"),
        (5, "code >= 'JP'", "hot,warm"),
        (6, "id BETWEEN 500 AND 999", "warm"),  # the hole in a guard
        (6, "id BETWEEN 500 AND 1000", "warm,cold"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_kind_of_guard_prunes(generated, layout, where, segments):
    stack, hybrid, _ = generated
    sql = f"SELECT count(), sum(id) FROM db.g{layout} WHERE {where}"
    reply = hybrid.request(sql)
    assert (reply.text, reply.headers["x-hybrid-segments"]) == (stack.oracle.sql(sql), segments)


def test_generated_queries_match_the_oracle_beside_late_rows(generated):
    stack, hybrid, made = generated
    schema, tally = next(each for each in made if each.move_to), collections.Counter()
    for node, rows in [(stack.oracle, schema.name), (stack.initiator, f"{schema.name}__all")]:
        again = f"SELECT * FROM db.{rows} WHERE day < '{schema.move_to}' AND id % 20 = 0"
        node.sql(f"INSERT INTO db.{schema.name} {again}")
    reply = hybrid.request(f"SELECT count() FROM db.{schema.name}")
    assert reply.headers["x-hybrid-segments"] == "hot,cold,cold-late"
    faults = [
        compare(stack.oracle, hybrid, generate(schema, seed), tally, cached=seed % 2 == 0)
        for seed in range(QUERIES_EACH, 2 * QUERIES_EACH)
    ]
    assert [fault for fault in faults if fault] == []
    assert tally["cache hit"] > 0, tally
