"""Each heavy client gets an environment of its own, because their requirements clash."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import CACHE, program

HERE = Path(__file__).parent
_PYTHON = {
    "ibis": ["ibis-framework[clickhouse]==12.*", "packaging"],
    "asynch": ["asynch"],
    "dbt": ["dbt-clickhouse==1.10.*", "dbt-core<1.12"],
    "sqlmesh": ["sqlmesh[clickhouse]==0.236.*"],
    "superset": [
        *("apache-superset==6.1.*", "clickhouse-connect"),
        *("rich", "cachetools", "flask-caching==2.3.1"),
    ],
}
_NODE = {"node": ["@clickhouse/client@1"], "dbmate": ["dbmate@2"]}


def attempt(*command, cwd=None, **env):
    environment = os.environ | {name: str(value) for name, value in env.items()}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def call(*command, **options):
    """Run a program to its end, and return its output."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def _once(name, packages, install):
    folder = CACHE / "clients" / name
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != packages:
        folder.mkdir(parents=True, exist_ok=True)
        install(folder)
        stamp.write_text("\n".join(packages))
    return folder


def python_client(name):
    """The environment's folder of programs."""

    def install(folder):
        call(sys.executable, "-m", "venv", folder)
        call(folder / "bin/python", "-m", "pip", "install", "--quiet", *_PYTHON[name])

    return _once(name, _PYTHON[name], install) / "bin"


def node_client(name="node"):
    """The folder of modules."""
    packages = _NODE[name]

    def install(folder):
        call(program("npm"), "install", "--silent", "--prefix", folder, *packages)

    return _once(name, packages, install) / "node_modules"
