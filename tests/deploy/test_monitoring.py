"""A real Prometheus scrapes the demo, with the scrape file, rules and dashboard that we ship."""

import json
import re
import shutil
import subprocess

import pytest

from hybridproxy.embedded.node import Endpoint, wait_until
from tests.support.demo import demo
from tests.support.programs import ROOT, daemon, program

pytestmark = pytest.mark.heavy
DEPLOY = ROOT / "deploy"
VARIABLES = {"$job": "hybridproxy", "$table": ".*", "$__rate_interval": "1m"}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    with demo(tmp_path_factory.mktemp("demo")) as started:
        # A policy, so that the mover and the lake's lag have something to report.
        text = started.config.read_text().replace(
            "  watermarks:", "  keep_hot: 40 years\n    export_after: 1 day\n    watermarks:"
        )
        started.config.write_text(f"{text}move_interval: 1s\n")
        wait_until(lambda: started.metric("hybridproxy_mover_last_success_timestamp_seconds"), "it")
        yield started


@pytest.fixture(scope="module")
def prometheus(hybrid, tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("prometheus"), Endpoint()
    shutil.copy(DEPLOY / "prometheus/alerts.yaml", folder)
    (folder / "admin_token").write_text("unused")
    (folder / "prometheus.yml").write_text(
        (DEPLOY / "compose/prometheus.yaml")
        .read_text()
        .replace("hybridproxy:8125", f"127.0.0.1:{hybrid.admin.port}")
        .replace("/run/secrets/", "")
        .replace("15s", "1s")
    )
    command = [
        program("prometheus", conda="prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{server.port}",
    ]
    with daemon(command, folder / "log", lambda: server.answers("/-/ready"), cwd=folder):
        yield server


def values(prometheus, expression):
    reply = prometheus.request(params={"query": expression}, path="/api/v1/query")
    assert reply.status == 200, reply.text
    results = json.loads(reply.body)["data"]["result"]
    return [result["value"][1] for result in results if result["value"][1] != "NaN"]


def keep_busy(hybrid):
    hybrid.sql("SELECT country, count() FROM db.events GROUP BY country")
    hybrid.sql("SELECT url FROM db.events WHERE user_id = 1")


def test_every_dashboard_expression_returns_data(hybrid, prometheus):
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(expressions) > 20
    for expression in expressions:
        filled = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], expression)
        wait_until(lambda e=filled: values(prometheus, e) or keep_busy(hybrid), filled)
    assert values(prometheus, "sum(hybridproxy_segment_served_rows)") == ["1000000"]


def test_the_rules_and_the_manual_name_real_metrics(hybrid, prometheus):
    def named(path):
        return set(re.findall(r"hybridproxy_[a-z_]+", path.read_text()))

    exposed = set(
        re.findall(r"# TYPE (hybridproxy_\w+)", hybrid.admin.request(path="/metrics").text)
    )
    assert named(ROOT / "docs/operations.md") == exposed
    for name in named(DEPLOY / "prometheus/alerts.yaml"):
        wait_until(lambda name=name: values(prometheus, name), name)


def test_promtool_passes_the_metrics(hybrid):
    keep_busy(hybrid)
    result = subprocess.run(
        [program("promtool"), "check", "metrics"],
        input=hybrid.admin.request(path="/metrics").body,
        capture_output=True,
        check=False,
    )
    assert (result.returncode, result.stderr.decode()) == (0, "")
