"""Outside hybridproxy/ledger, nothing writes to a field of the ledger.

It goes by names, so a write to another class's field of the same name needs a line in OTHERS.
"""

import ast
from pathlib import Path

import pytest
from pydantic import BaseModel

import hybridproxy
from hybridproxy.ledger import state

ROOT = Path(hybridproxy.__file__).parent
MODELS = [m for m in vars(state).values() if isinstance(m, type) and issubclass(m, BaseModel)]
FIELDS = {name for m in MODELS if m.__module__ == state.__name__ for name in m.model_fields}
MUTATORS = {
    *("append", "clear", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault"),
    *("sort", "update", "__delitem__", "__setitem__", "__setattr__"),
}
# Names of objects that are no part of the ledger.
OTHERS = {
    *("self", "batch", "branch", "converted", "expired", "expr", "fields", "found", "message"),
    *("outcome", "replay", "testimony", "verified"),
}


def is_in_ledger(node, aliases):
    """Whether the expression is a field of the ledger, or something within one."""
    if isinstance(node, ast.Name):
        return node.id in aliases
    if isinstance(node, ast.Subscript):
        return is_in_ledger(node.value, aliases)
    if not isinstance(node, ast.Attribute):
        return False
    owner = ast.unparse(node.value).rpartition(".")[2]
    return (node.attr in FIELDS and owner not in OTHERS) or is_in_ledger(node.value, aliases)


def aliases_in(function):
    """The local names that are given a field, as `copies = ledger.copies` does."""
    found = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.NamedExpr):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = zip(target.elts, node.value.elts, strict=False)
            for name, value in pairs:
                if isinstance(name, ast.Name) and is_in_ledger(value, found):
                    found.add(name.id)
    return found


def is_write(node, aliases):
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return is_in_ledger(node, aliases)
    if isinstance(node, ast.AugAssign):
        return is_in_ledger(node.target, aliases)
    if isinstance(node, ast.Attribute) and node.attr in MUTATORS:
        return is_in_ledger(node.value, aliases)
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
        return getattr(node.args[1], "value", None) in FIELDS
    return False


def writes(source):
    found = set()
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            aliases = aliases_in(function)
            found |= {node.lineno for node in ast.walk(function) if is_write(node, aliases)}
    return sorted(found)


@pytest.mark.parametrize(
    "line",
    [
        "record.rows, other = 0, 1",
        "self.pair.ledger.trim = None",
        "lake.ledger.freed_bytes += size",
        "del ledger.sources[name]",
        "ledger.fields.serial = 1",
        "trim.sessions.append(session)",
        "name, copies = 1, ledger.copies; copies[name] = 2",
        "files = record.files; files += more",
        "partial(ledger.unmerged.__delitem__, name)",
        "setattr(lake.ledger, 'fields', converted)",
    ],
)
def test_a_write_is_recognised(line):
    assert writes(f"def f(): {line}") == [1]


def test_only_events_change_the_ledger():
    # The parser lies below the ledger, and so cannot import it.
    paths = [p for p in ROOT.rglob("*.py") if p.relative_to(ROOT).parts[0] not in ("ledger", "sql")]
    assert [f"{path}:{line}" for path in paths for line in writes(path.read_bytes())] == []
