"""The source has the shape that docs/architecture.md describes."""

import ast
import graphlib
from pathlib import Path

import pytest

import hybridproxy

ROOT = Path(hybridproxy.__file__).parent
LAYERS = [
    {"__main__", "cli", "commands"},
    {"proxy", "trial"},
    {"router"},
    {"observability"},
    {"mover", "embedded"},
    {"planner", "tables"},
    {"statements"},
    {"iceberg"},
    {"ledger"},
    {"clickhouse"},
    {"config"},
    {"tls", "ipc", "model", "readings"},
    {"sql", "errors", "__init__"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
PURE_PACKAGES = {"ledger", "planner", "statements", "sql", "model", "errors"}
# Libraries that reach no file, socket, process or clock, but for the calls in IMPURE_CALLS.
PURE_LIBRARIES = {
    *("__future__", "abc", "bisect", "cachetools", "collections", "contextlib", "copy"),
    *("base64", "contextvars", "pydantic", "shlex", "zlib"),
    *("dataclasses", "datetime", "decimal", "enum", "fractions", "functools", "hashlib"),
    *("itertools", "json", "math", "operator", "re", "string", "threading", "types", "typing"),
}
IMPURE_CALLS = {"open", "print", "input", "__import__", "datetime.now", "date.today"}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def package_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.fixture(scope="module")
def nodes():
    """Every node of every module, so also those in functions and under TYPE_CHECKING."""
    return {path: list(ast.walk(ast.parse(path.read_bytes()))) for path in ROOT.rglob("*.py")}


@pytest.fixture(scope="module")
def imports(nodes):
    """Pairs of the importer and the imported module."""
    own, found = set(map(name_of, nodes)), set()
    for path, each in nodes.items():
        for node in each:
            if isinstance(node, ast.Import):
                found |= {(name_of(path), alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                above = [name_of(path.parents[node.level - 1])] if node.level else []
                base = ".".join(filter(None, [*above, node.module]))
                names = (f"{base}.{alias.name}" for alias in node.names)
                found |= {(name_of(path), name if name in own else base) for name in names}
    return found


@pytest.fixture(scope="module")
def internal(imports):
    return {(a, b) for a, b in imports if b.split(".")[0] == "hybridproxy"}


def test_there_is_no_import_circle(internal):
    graph = graphlib.TopologicalSorter()
    for importer, imported in sorted(internal):
        graph.add(imported, importer)
        # Importing a module first runs the packages above it, unless they are running already.
        while imported := imported.rpartition(".")[0]:
            if not f"{importer}.".startswith(f"{imported}."):
                graph.add(imported, importer)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports\n".join(error.args[1]), pytrace=False)


def test_no_import_points_upward(internal):
    assert sorted((a, b) for a, b in internal if DEPTH[package_of(b)] < DEPTH[package_of(a)]) == []


def test_only_the_iceberg_layer_imports_its_libraries(imports):
    users = {a for a, b in imports if b.split(".")[0] in ("pyiceberg", "pyiceberg_core", "pyarrow")}
    assert users
    assert sorted(user for user in users if package_of(user) != "iceberg") == []


def test_the_pure_packages_have_no_way_to_do_io(nodes, imports, internal):
    def is_pure(pair):
        if pair in internal:
            return package_of(pair[1]) in PURE_PACKAGES
        return pair[1].split(".")[0] in PURE_LIBRARIES

    faults = [
        each for each in imports if package_of(each[0]) in PURE_PACKAGES and not is_pure(each)
    ]
    for path, each in nodes.items():
        for node in each if package_of(name_of(path)) in PURE_PACKAGES else ():
            if isinstance(node, ast.AsyncFunctionDef):
                faults.append((name_of(path), f"async def {node.name}"))
            elif isinstance(node, ast.Call):
                called = ".".join(ast.unparse(node.func).split(".")[-2:])
                if called in IMPURE_CALLS:
                    faults.append((name_of(path), f"{called}()"))
    assert sorted(faults) == []


def is_sequence_literal(node):
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes)
    return isinstance(node, ast.List | ast.Tuple | ast.JoinedStr)


def is_boolean(node):
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "bool"
    return isinstance(node, ast.Compare)


def is_sequence_times_boolean(node):
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    sides = (node.left, node.right)
    return any(map(is_sequence_literal, sides)) and any(map(is_boolean, sides))


@pytest.mark.parametrize(
    ("text", "is_fault"),
    [
        ("[part] * (a in b)", True),
        ("(not a) * 'text'", True),
        ("f'({a})' * bool(a)", True),
        ("'=' * (-len(a) % 4)", False),
        ("2 * (a > b)", False),
    ],
)
def test_a_sequence_times_a_boolean_is_recognised(text, is_fault):
    assert is_sequence_times_boolean(ast.parse(text, mode="eval").body) == is_fault


def is_loop_over_maybe_nothing(node):
    if not isinstance(node, ast.For | ast.comprehension) or not isinstance(node.iter, ast.IfExp):
        return False
    return any(ast.unparse(side) in ("()", "[]") for side in (node.iter.body, node.iter.orelse))


def test_no_list_or_string_is_multiplied_by_a_boolean(nodes):
    faults = []
    for path, each in nodes.items():
        faults += [f"{path}:{node.lineno}" for node in each if is_sequence_times_boolean(node)]
    assert sorted(faults) == []


def test_no_loop_hides_a_condition_in_what_it_goes_through(nodes):
    assert is_loop_over_maybe_nothing(ast.parse("for x in xs if c else (): pass").body[0])
    faults = []
    for path, each in nodes.items():
        faults += [f"{path}:{n.iter.lineno}" for n in each if is_loop_over_maybe_nothing(n)]
    assert sorted(faults) == []
