"""It runs from a wheel and from a git URL, far from the checkout."""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hybridproxy.embedded.node import wait_until
from tests.support.demo import demo, edit_watermark, segments_on
from tests.support.programs import ROOT
from tests.support.walk import walk

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_all_that_the_package_imports_is_declared():
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    declared.add("pydantic-core")  # pydantic pins it
    providers = importlib.metadata.packages_distributions()
    foreign = set(imported("hybridproxy")) - {
        "hybridproxy",
        "compression",
        *sys.stdlib_module_names,
    }
    assert [
        module
        for module in sorted(foreign)
        if not declared & {canonicalize_name(name) for name in providers.get(module, [module])}
    ] == []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from no more than the Dockerfile copies."""
    source = tmp_path_factory.mktemp("source")
    for line in re.findall(r"^COPY ([^-].*) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(build, cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_the_whole_package(wheel):
    files = [path for path in (ROOT / "hybridproxy").rglob("*.*") if path.suffix != ".pyc"]
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {str(path.relative_to(ROOT)) for path in files}


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", requirement], check=True)
    return str(folder / "venv/bin/hybridproxy")


@pytest.mark.heavy
def test_the_core_install_tiers_a_table_and_has_no_engine(wheel, tmp_path):
    command = install(tmp_path, wheel)
    refused = subprocess.run([command, "demo"], capture_output=True, text=True, check=False)
    assert "`demo` extra" in refused.stderr
    walk([command], tmp_path)


@pytest.mark.heavy
def test_the_walk_and_the_demo_run_from_a_git_url(tmp_path):
    command = install(tmp_path, f"hybridproxy[demo] @ git+file://localhost{ROOT}")
    (tmp_path / "walk").mkdir()
    walk([command], tmp_path / "walk")
    with demo(tmp_path, command=[command]) as hybrid:
        edit_watermark(hybrid, "2025-09-01")
        wait_until(lambda: "edit held" in hybrid.admin.request().text, "the hold")
        move = [command, "move", "db.events", "hot_from", "2025-09-01", "--config", hybrid.config]
        subprocess.run(move, cwd=tmp_path, check=True)
        wait_until(lambda: segments_on(hybrid, "2025-08-31") == "cold", "the new watermark")
        assert hybrid.sql("SELECT count() FROM db.events") == "1000000\n"
