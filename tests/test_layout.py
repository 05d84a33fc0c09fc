"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import hybridproxy

ROOT = Path(hybridproxy.__file__).parent
LAYERS = [
    {"__main__", "cli", "commands"},
    {"proxy"},
    {"router"},
    {"observability"},
    {"mover", "embedded"},
    {"planner", "tables"},
    {"iceberg"},
    {"clickhouse"},
    {"config"},
    {"tls", "ipc", "model"},
    {"sql", "errors", "__init__"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def imports():
    for path in ROOT.rglob("*.py"):
        importer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "hybridproxy":
                for name in node.names:
                    imported = f"{node.module}.{name.name}".split(".")[1]
                    yield importer, "__init__" if imported == "__version__" else imported


def test_no_import_points_upward():
    assert {(a, b) for a, b in imports() if DEPTH[b] < DEPTH[a]} == set()


def test_the_planner_has_no_way_to_do_io():
    assert {b for a, b in imports() if a == "planner"} == {"planner", "sql", "model"}
