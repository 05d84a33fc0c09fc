"""Native clients do the same on a table in place, through the proxy, and on the oracle."""

import pytest
from clickhouse_driver import errors

from hybridproxy.embedded.node import wait_until
from tests.answers.compare import difference
from tests.support import stack
from tests.support.native import driver
from tests.support.proxy import NATIVE, proxy

pytestmark = pytest.mark.slow
BY_COUNTRY = "SELECT country, count(), uniqExact(user_id) FROM {} GROUP BY country ORDER BY country"
USERS = stack.account("bi", "SELECT ON db.*", extra="<profile>readonly</profile>")
USERS += stack.account("outsider", "SELECT ON db.countries")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    with (
        stack.tiered(folder, 30_000, users=USERS) as tiered,
        proxy(stack.in_place(tiered) | NATIVE, folder) as hybrid,
    ):
        yield tiered, hybrid


def hits(hybrid):
    return hybrid.metric("hybridproxy_cache_requests_total", outcome="hit") or 0


@pytest.mark.parametrize("compression", [False, "zstd"])
@pytest.mark.parametrize("first", ["SELECT 1", "SET max_threads = 3"], ids=["plain", "session"])
def test_the_cache_serves_a_native_client(both, compression, first):
    tiered, hybrid = both
    statement = BY_COUNTRY.format("db.events")
    with driver(hybrid, compression=compression) as ours, driver(tiered.oracle) as plain:
        ours.execute(first)
        before = hits(hybrid)

        def is_served_from_the_cache():
            assert ours.execute(statement) == plain.execute(statement)
            return hits(hybrid) > before

        # The cache is off until a new proxy has read the lake's snapshot.
        wait_until(is_served_from_the_cache, "a hit")


def test_the_latest_rows_are_counted_before_they_are_shown(both):
    tiered, hybrid = both
    latest = "SELECT event_time FROM db.events WHERE {} ORDER BY event_time DESC LIMIT {}"
    with driver(hybrid) as ours, driver(tiered.oracle) as plain:
        for where, rows in [("1", 5), ("user_id % 100 = 0", 250), ("user_id % 2 = 0", 9000)]:
            statement = latest.format(where, rows)
            assert ours.execute(statement) == plain.execute(statement)


def test_rights_and_refusals_are_those_of_http(both):
    tiered, hybrid = both
    for user, statement in [
        ("outsider", "SELECT count() FROM db.events"),
        ("bi", "DROP TABLE db.events"),
        ("default", "SELECT count() FROM merge(db, '^events$')"),
    ]:
        login = {"user": user, "password": "" if user == "default" else user}
        with driver(hybrid, **login) as client, pytest.raises(errors.ServerException) as caught:
            client.execute(statement)
        assert (
            str(caught.value.code)
            == hybrid.request(statement, login).headers["x-clickhouse-exception-code"]
        )
    login, statement = {"user": "bi", "password": "bi"}, BY_COUNTRY.format("db.events")
    with driver(hybrid, **login) as ours, driver(tiered.oracle, **login) as plain:
        assert [ours.execute(statement) for _ in range(2)] == [plain.execute(statement)] * 2


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT count(), sum(cityHash64(event_time, user_id, tags)) FROM {}",
        BY_COUNTRY,
        "SELECT * FROM {} ORDER BY event_time, user_id, session_id",
        "SELECT uniqMerge(u) FROM (SELECT uniqState(user_id) AS u FROM {} GROUP BY country)",
        "SELECT count() FROM {} WHERE country GLOBAL IN (SELECT code FROM db.countries)",
        "SELECT toJSONString(props)::JSON, status::Dynamic FROM {} ORDER BY event_time, user_id",
    ],
)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_server_reads_through_remote(both, statement, shards):
    tiered, hybrid = both

    def through(endpoint):
        addresses = ",".join([f"127.0.0.1:{endpoint.tcp_port}"] * shards)
        source = f"remote('{addresses}', db.events)"
        return tiered.shards[1].request(
            statement.format(source), {"default_format": "TSVWithNamesAndTypes"}
        )

    expected = through(tiered.oracle)
    assert expected.status == 200, expected.text
    for _ in range(2):
        assert difference(expected, through(hybrid)) is None


def test_a_server_writes_any_type_through_remote(both):
    tiered, hybrid = both
    columns = "j JSON, v Variant(String, UInt64), u AggregateFunction(uniq, UInt64), d Dynamic"
    values = (
        "SELECT concat('{\"a', k % 5, '\":', k, '}')::JSON, k::Variant(String, UInt64), "
        "uniqState(number), k::Dynamic FROM numbers(200000) GROUP BY toUInt64(number % 5000) AS k"
    )
    summary = "SELECT sum(cityHash64(toString(j), toString(v), toString(d))), uniqMerge(u) FROM {}"
    found = []
    for endpoint in (hybrid, tiered.oracle):
        endpoint.sql(f"CREATE TABLE db.odd ({columns}) ORDER BY ()")
        table = f"remote('127.0.0.1:{endpoint.tcp_port}', db.odd)"
        tiered.shards[1].sql(f"INSERT INTO FUNCTION {table} {values}")
        found.append(tiered.shards[1].sql(summary.format(f"(SELECT * FROM {table})")))
    assert found[0] == found[1] and not found[0].startswith("0\t")
