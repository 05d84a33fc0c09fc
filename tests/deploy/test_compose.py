"""Compose's own files, given to the same programs as plain processes."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hybridproxy.embedded.node import EmbeddedNode, running, wait_until
from tests.mover.store import KEY, SECRET, Store
from tests.support.programs import ROOT, program
from tests.support.proxy import proxy

pytestmark = pytest.mark.heavy
COMPOSE = ROOT / "deploy/compose"


@pytest.fixture
def lake(tmp_path):
    store = Store(tmp_path / "lake")
    try:
        store.start()
        *shell, script = YAML(typ="safe").load(COMPOSE / "compose.yaml")["services"]["bucket"][
            "entrypoint"
        ]
        master = f"127.0.0.1:{store.ports['master.port']}.{store.ports['master.port.grpc']}"
        path = f"{Path(program('weed', conda='seaweedfs')).parent}{os.pathsep}{os.environ['PATH']}"
        command = [*shell, script.replace("lake:9333", master)]
        subprocess.run(command, env={"PATH": path}, check=True, timeout=120)
        yield store
    finally:
        store.stop()


def test_the_proxy_tiers_the_sample_by_itself(lake, tmp_path):
    node = EmbeddedNode(folder=tmp_path / "clickhouse")
    text = (COMPOSE / "proxy/hybrid.yaml").read_text()
    for old, new in {
        "0.0.0.0:8124": "127.0.0.1:$LISTEN",
        "0.0.0.0:9124": "127.0.0.1:$NATIVE",
        "0.0.0.0:8125": "127.0.0.1:$ADMIN",
        "http://clickhouse:8123": node.url,
        "http://lake:8181": lake.catalog_url,
        "http://lake:8333": lake.properties["s3.endpoint"],
    }.items():
        assert old in text
        text = text.replace(old, new)
    secrets = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    secrets |= {"CLICKHOUSE_PASSWORD": "", "ADMIN_TOKEN": "token"}
    totals = "SELECT country, count(), sum(revenue), max(user_id) FROM {} GROUP BY 1 ORDER BY 1"
    with running([node]):
        for statement in (COMPOSE / "events.sql").read_text().split(";")[:-1]:
            node.sql(statement)
        expected = node.sql(totals.format("db.events_hot"))
        with proxy(text, tmp_path, env=secrets) as hybrid:

            def moved():
                assert '"level": "error"' not in hybrid.log.read_text(), hybrid.log.read_text()
                reply = hybrid.request(totals.format("db.events"))
                assert reply.text == expected
                time.sleep(1)  # leave the processor to the move
                return (
                    reply.headers.get("x-hybrid-segments") == "hot,cold"
                    and node.sql("SELECT count() > 700000 FROM db.events__cold") == "1\n"
                )

            wait_until(moved, "keep_hot to move the old rows", 180)
