"""The deployment files, as far as their own tools can judge them without an engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hybridproxy.config.load import load
from tests.support.programs import ROOT, program

DEPLOY = ROOT / "deploy"


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def port(address):
    return int(address.rpartition(":")[2])


@pytest.fixture
def loaded(monkeypatch):
    def with_environment(path, names):
        for name in names:
            monkeypatch.setenv(name, "secret")
        return load(path)

    return with_environment


def test_compose_gives_the_proxy_what_its_file_needs(loaded):
    services = YAML(typ="safe").load(DEPLOY / "compose/compose.yaml")["services"]
    config = loaded(DEPLOY / "compose/proxy/hybrid.yaml", services["hybridproxy"]["environment"])
    published = [port(mapping) for mapping in services["hybridproxy"]["ports"]]
    assert published == [port(config.listen), port(config.native_listen), port(config.admin_listen)]
    for service in services.values():
        assert all(mapping.startswith("127.0.0.1:") for mapping in service.get("ports", []))
        for volume in service.get("volumes", []):
            assert volume[0] != "." or (DEPLOY / "compose" / volume.partition(":")[0]).exists()


def test_the_pods_fit_their_file_and_the_manual(loaded):
    manual = (ROOT / "docs/deployment.md").read_text()
    config = loaded(DEPLOY / "kubernetes/hybrid.yaml", re.findall(r"--from-literal=(\w+)", manual))
    deployment, _ = YAML(typ="safe").load_all(DEPLOY / "kubernetes/deployment.yaml")
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {
        "http": port(config.listen),
        "native": port(config.native_listen),
        "admin": port(config.admin_listen),
    }
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + config.drain_timeout


def test_every_alert_has_a_unit_test_and_a_remedy():
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yaml").read_text())
    assert alerts
    for path in (DEPLOY / "prometheus/alerts_test.yaml", ROOT / "docs/runbook.md"):
        assert [alert for alert in alerts if alert not in path.read_text()] == []


@pytest.mark.heavy
def test_promtool_passes_the_rules():
    promtool = program("promtool")
    assert "SUCCESS" in output(promtool, "test", "rules", DEPLOY / "prometheus/alerts_test.yaml")


@pytest.mark.heavy
def test_compose_accepts_its_file():
    command = [program("docker-compose", conda="docker-compose"), "config", "--format", "json"]
    secrets = dict.fromkeys(["CLICKHOUSE_PASSWORD", "LAKE_SECRET", "ADMIN_TOKEN"], "secret")
    model = json.loads(output(*command, cwd=DEPLOY / "compose", env=os.environ | secrets))
    build = model["services"]["hybridproxy"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DEPLOY / "Dockerfile"


@pytest.mark.heavy
def test_the_manifests_fit_kubernetes_schemas():
    from kubernetes_validate import utils

    kubectl = program("kubectl", conda="kubernetes-client")
    rendered = output(kubectl, "kustomize", DEPLOY / "kubernetes")
    kinds = [
        utils.validate(each, utils.latest_version(), strict=True) and each["kind"]
        for each in YAML(typ="safe").load_all(rendered)
    ]
    assert kinds == ["ConfigMap", "Service", "Service", "Deployment", "PodDisruptionBudget"]


@pytest.mark.heavy
def test_systemd_has_no_complaint(tmp_path):
    unit = Path(shutil.copy(DEPLOY / "systemd/hybridproxy.service", tmp_path))
    unit.write_text(unit.read_text().replace("/opt/hybridproxy", sys.prefix))
    assert unit.name not in output(program("systemd-analyze"), "verify", unit)
