"""The files under config/, each through a real proxy and compared with the oracle."""

import contextlib
from pathlib import Path

import pytest

from hybridproxy.embedded import sample
from hybridproxy.embedded.node import wait_until
from tests.support import stack
from tests.support.proxy import proxy, run

EXAMPLES = Path(__file__).parents[2] / "config"
ROWS = 6000
EVERYTHING = "SELECT count(), sum(cityHash64(formatRow('RowBinary', *))) FROM db.events"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with stack.servers(tmp_path_factory.mktemp("examples"), ROWS) as started:
        yield started


class Example:
    def __init__(self, servers, hybrid, env):
        self.servers, self.hybrid, self.env = servers, hybrid, env

    def reads(self, where):
        query = f"{EVERYTHING} WHERE {where}"
        reply = self.hybrid.request(query)
        assert reply.text == self.servers.oracle.sql(query)
        assert self.hybrid.sql(EVERYTHING) == self.servers.oracle.sql(EVERYTHING)
        return reply.headers["x-hybrid-segments"]

    def comes_to_read(self, where, segment):
        wait_until(lambda: self.reads(where) == segment, f"segment {segment}")

    def edit_is_held(self, old, new):
        path = self.hybrid.config
        path.write_text(path.read_text().replace(old, new))
        wait_until(lambda: "cannot move to" in self.hybrid.log.read_text(), "the hold")

    def run(self, *words):
        result = run(*words, "--config", self.hybrid.config, env=self.env)
        assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def example(servers, name, **changes):
    env = {
        "CLICKHOUSE_URL": servers.initiator.url,
        "CATALOG_URI": servers.catalog["uri"],
        "WAREHOUSE": servers.catalog["warehouse"],
        "CANARY_ADDRESS": f"127.0.0.1:{servers.shards[1].tcp_port}",
    }
    text = (EXAMPLES / name).read_text()
    for old, new in changes.items():
        text = text.replace(f"cluster({old},", f"cluster({new},")
    text += "listen: 127.0.0.1:$LISTEN\nadmin_listen: 127.0.0.1:$ADMIN\ntrim_grace: 4s\n"
    try:
        with proxy(text, servers.folder, env=env) as hybrid:
            running = Example(servers, hybrid, env)
            running.run("check")
            yield running
    finally:
        for node in servers.shards:
            node.sql("DROP DATABASE db SYNC")
            node.sql("CREATE DATABASE db")
        if (catalog := servers.open_catalog()).table_exists("lake.events"):
            catalog.drop_table("lake.events")


@pytest.mark.slow
def test_three_tiers(servers):
    servers.load_sharded("events_hot", "event_date >= '2025-10-01'")
    servers.load_sharded("events_warm", "event_date >= '2025-04-01' AND event_date < '2025-10-01'")
    servers.write_iceberg("events", as_iceberg(servers, "event_date < '2025-04-01'"), "event_date")
    with example(servers, "three-tiers.yaml") as tiers:
        months = [tiers.reads(f"toYYYYMM(event_date) = {m}") for m in (202503, 202504, 202510)]
        assert months == ["cold", "warm", "hot"]
        assert tiers.reads("event_time >= '2025-11-01 00:00:00'") == "hot"
        tiers.edit_is_held("hot_from: 2025-10-01", "hot_from: 2025-11-01")
        servers.initiator.sql(
            "INSERT INTO db.events_warm SELECT * FROM db.events_hot WHERE toMonth(event_date) = 10"
        )
        tiers.comes_to_read("event_date = '2025-10-15'", "warm")
        tiers.run("move", "db.events", "warm_from", "2025-05-01")
        tiers.run("trim", "db.events")
        tiers.comes_to_read("event_date = '2025-04-15'", "cold")


@pytest.mark.slow
def test_resharding(servers):
    sample.load_mergetree(servers.shards, "db.events_local", ROWS, "event_date < '2025-10-01'")
    servers.load_sharded("events_new", "event_date >= '2025-10-01'")
    with example(servers, "resharding.yaml", old="main") as resharding:
        resharding.edit_is_held("new_from: 2025-10-01", "new_from: 2025-09-01")
        assert resharding.reads("event_date = '2025-09-15'") == "old"
        servers.initiator.sql(
            "INSERT INTO db.events_new SELECT * FROM cluster(main, db.events_local) "
            "WHERE toYYYYMM(event_date) = 202509 SETTINGS distributed_foreground_insert = 1"
        )
        resharding.comes_to_read("event_date = '2025-09-15'", "new")


@pytest.mark.slow
def test_canary(servers):
    stable, canary = servers.shards
    sample.load_mergetree([stable], "db.events_stable", ROWS)
    sample.load_mergetree([canary], "db.events_canary", ROWS, "user_id % 16 < 4")
    user = {
        n: servers.oracle.sql(f"SELECT min(user_id) FROM db.events WHERE user_id % 16 = {n}")
        for n in (1, 5)
    }
    with example(servers, "canary.yaml") as split:
        assert [split.reads(f"user_id = {user[n]}") for n in (1, 5)] == ["canary", "stable"]
        split.edit_is_held("canary_share: 4", "canary_share: 8")
        canary.sql(
            f"INSERT INTO db.events_canary SELECT * FROM {servers.events} "
            "WHERE user_id % 16 BETWEEN 4 AND 7"
        )
        split.comes_to_read(f"user_id = {user[5]}", "canary")


@pytest.mark.slow
def test_lake_cache(servers):
    servers.write_iceberg("events", as_iceberg(servers, "1"), "event_date")
    sample.load_mergetree(
        [servers.initiator], "db.events_cache", ROWS, "toMonth(event_date) IN (9, 10, 11)"
    )
    with example(servers, "lake-cache.yaml") as cached:
        months = [cached.reads(f"toYYYYMM(event_date) = {m}") for m in (202508, 202509, 202512)]
        assert months == ["older", "cache", "newer"]
        cached.edit_is_held("cached_until: 2025-12-01", "cached_until: 2026-01-01")
        cached.hybrid.sql(
            "INSERT INTO db.events_cache SELECT * FROM db.events "
            "WHERE toYYYYMM(event_date) = 202512"
        )
        cached.comes_to_read("event_date = '2025-12-15'", "cache")


def as_iceberg(servers, where):
    return (
        "SELECT * REPLACE (toDateTime64(event_time, 6, 'UTC') AS event_time, "
        "toDecimal128(user_id, 0)::Decimal(20, 0) AS user_id, toString(session_id) AS session_id, "
        "toString(country)::String AS country, toString(device) AS device, "
        "toInt32(status) AS status, "
        f"toInt64(duration_ms) AS duration_ms) FROM {servers.events} WHERE {where}"
    )
