"""Other people's objects, the proxy's own grants, and who may read what."""

import re

import pytest
from pyiceberg.catalog import load_catalog

from hybridproxy.embedded.node import EmbeddedNode, running
from hybridproxy.errors import HybridError
from tests.support.proxy import run
from tests.support.stack import account
from tests.tables.lab import WHOLE


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE t ENGINE = MergeTree ORDER BY x AS SELECT 1 AS x",
        "CREATE VIEW t AS (SELECT 1 AS x) COMMENT 'hybridproxy {\"segments\": []}'",
    ],
)
def test_serve_refuses_a_name_that_is_taken(lab, statement):
    lab.overlapping()
    lab.sql(statement)
    before = lab.sql("SELECT create_table_query FROM system.tables WHERE database = database()")
    served = lab.start(lab.config(None))
    error = served.until(lambda: served.error)
    assert f"{lab.name} already exists" in str(error)
    assert "hybridproxy did not create it" in run("check", "-c", served.path).stderr
    assert (
        lab.sql("SELECT create_table_query FROM system.tables WHERE database = database()")
        == before
    )


def test_a_segment_object_goes_round_a_name_that_is_taken(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-07-01'"))
    lab.sql("CREATE VIEW t__cold AS SELECT 42")
    lab.publish(lab.config(None))
    assert (lab.sql("SELECT * FROM t__cold"), lab.total()) == ("42\n", WHOLE)


@pytest.mark.parametrize("lab", ["shown"], indirect=True)
def test_only_definer_mode_serves_an_account_with_the_hybrid_name_alone(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-07-01'"))
    guest, query = {"user": "guest", "password": "guest"}, "SELECT count(), sum(id) FROM t"
    served = lab.serve(lab.config(None))
    assert "ACCESS_DENIED" in lab.fails(query, **guest)
    for definer in (True, False):
        revision, served.entry["definer"] = served.table.revision, definer
        served.save()
        served.until(lambda: served.table.revision != revision)  # noqa: B023
        reply = lab.stack.initiator.request(query, {"database": "shown", **guest})
        assert (reply.text == WHOLE) is definer
        assert "ACCESS_DENIED" in lab.fails("SELECT count() FROM t__cold", **guest)


@pytest.mark.parametrize("lab", ["granted"], indirect=True)
def test_the_printed_grants_are_enough(lab):
    """Start with SELECT alone, grant what is printed, and publish every kind of segment."""
    node = EmbeddedNode(folder=lab.folder / "node")
    node.clusters = {"main": [[node.tcp_port]]}
    catalog = {**lab.stack.catalog, "warehouse": f"file://{node.folder}/warehouse"}
    lab.lake(lab.days("day < '2025-07-01'"), load_catalog("lake", **catalog))
    config = lab.config(None, definer=True)
    config["upstream"] = {"url": node.url, "user": "service", "password": "service"}
    config["tables"]["granted.t"]["segments"][0]["source"] = "cluster(main, granted.hot)"

    def start_with(grants):
        node.stop()
        node.users = account("service", *grants)
        node.start()

    with running([node]):
        node.sql("CREATE DATABASE granted")
        node.sql("CREATE TABLE granted.hot (day Date, id UInt64) ENGINE = Memory")
        start_with(["SELECT ON granted.*"])
        with pytest.raises(HybridError, match="the account service lacks") as refusal:
            lab.publish(config)
        assert "GRANT SELECT ON system.row_policies TO service;" in str(refusal.value)
        assert "the account service lacks" in run("check", "-c", lab.file(config)).stderr
        start_with(re.findall(r"GRANT (.*) TO service;", str(refusal.value)))
        checked = run("check", "-c", lab.file(config))
        assert checked.returncode == 0, checked.stderr
        assert not checked.stderr
        lab.publish(config)
        lab.with_publisher(config, lambda p: p.set_watermark(lab.name, "w", "2025-08-01"))
        lab.stack.open_catalog().load_table("granted.t").append(lab.days("id = 0"))
        lab.publish(config)
        assert node.sql("SELECT count() FROM granted.t") == "1811\n"
