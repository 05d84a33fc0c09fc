"""Faults that the users of other proxies and engines have reported."""

from concurrent.futures import ThreadPoolExecutor

from hybridproxy.embedded.node import wait_until
from hybridproxy.proxy import frames
from tests.server import wire
from tests.support.proxy import proxy


def test_unknown_url_parameters_are_kept(tiered, hybrid):
    """ContentSquare/chproxy#338"""
    query = "SELECT count() FROM db.events WHERE country = {c:String}"
    params = {"param_c": "DE", "log_comment": "x", "query_id": "commented"}
    assert hybrid.sql(query, **params) == tiered.oracle.sql(query, **params) != "0\n"
    assert wire.logged(tiered.initiator, "log_comment", "commented") == "x\n"


def test_a_compressed_failure_is_no_empty_success(tiered, hybrid):
    """ContentSquare/chproxy#593"""
    request = "SELECT no_such_column FROM db.events", {"compress": "1"}
    expected, actual = tiered.oracle.request(*request), hybrid.request(*request)
    assert (actual.status, wire.code(actual)) == (expected.status, wire.code(expected)) == (404, 47)
    assert b"no_such_column" in frames.unpack(actual.body)


def test_the_callers_query_id_is_kept(tiered, hybrid):
    """ContentSquare/chproxy#164"""
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(hybrid.request, wire.slow(60, "db.events"), {"query_id": "mine"})
        wait_until(lambda: wire.runs(tiered.initiator, "mine"), "the query to start")
        hybrid.sql("KILL QUERY WHERE query_id = 'mine'")
    assert answer.result().headers["x-clickhouse-query-id"] == "mine"
    assert wire.code(answer.result()) == 394
    assert wire.logged(tiered.initiator, "exception_code", "mine") == "394\n"


def test_a_restart_with_a_segment_gone(tiered, tmp_path):
    """Altinity/ClickHouse#1347"""
    sql = tiered.initiator.sql
    sql("CREATE TABLE db.doomed_cold ENGINE = Memory AS SELECT * FROM db.events_cold")
    config = tiered.config(name="db.doomed")
    config["tables"]["db.doomed"]["segments"][1]["source"] = "db.doomed_cold"
    config["tables"] |= tiered.config(name="db.spared")["tables"]
    count, recent = "SELECT count() FROM db.%s", " WHERE event_date >= '2025-07-01'"
    everything = tiered.oracle.sql(count % "events")
    with proxy(config, tmp_path) as before:
        assert before.sql(count % "doomed") == everything
    sql("DROP TABLE db.doomed_cold")
    with proxy(config, tmp_path, ready=False) as after:
        assert after.sql(count % "spared") == everything
        assert after.sql(count % "doomed" + recent) == tiered.oracle.sql(count % "events" + recent)
        refused = after.request(count % "doomed")
    assert refused.status != 200 and wire.code(refused) and "cold" in refused.text
