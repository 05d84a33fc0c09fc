"""What can be read off a segment's predicate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hybridproxy.config.fragments import fill
from hybridproxy.sql.lexer import SqlError, unquote
from hybridproxy.sql.lexer import columns_in as columns_in
from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.quote import literal
from hybridproxy.sql.tree import Call, Literal, Name, Node, Parameter, bare, walk
from hybridproxy.sql.types import Type
from hybridproxy.tables.watermarks import Watermark

_COMPARISONS = {"less", "lessOrEquals", "greater", "greaterOrEquals", "equals", "notEquals"}
_AS_PARAMETER = ":String}"


def subjects(predicate: str) -> dict[str, str]:
    """What each watermark is compared with: `toDate(t) >= {w}` gives {"w": "toDate(t)"}."""
    text, tree = _parsed(predicate)
    return {
        value.name: text[subject.start : subject.end]
        for subject, value in _comparisons(tree)
        if isinstance(value, Parameter) and not any(isinstance(n, Parameter) for n in walk(subject))
    }


def upper_bound(predicate: str) -> tuple[str, str] | None:
    """The column and the watermark of a predicate that is `t < {w}` and no more."""
    match _parsed(predicate)[1]:
        case Call(name="less", args=[Name(parts=[column]), Parameter(name=watermark)]):
            return column, watermark
    return None


def pin_times(predicate: str, types: Mapping[str, Type], timezone: str) -> str:
    """Give each written time its zone, so that a caller's session_timezone cannot move it."""
    text, tree = _parsed(predicate)
    edits = {}
    for subject, value in _comparisons(tree):
        kind = types.get(subject.parts[-1]) if isinstance(subject, Name) else None
        if kind and kind.core.is_time and _is_string(value):
            typed = Watermark.of(unquote(text[value.start : value.end]), kind, timezone)
            edits[value.start, value.end] = typed.literal
    if tree:
        for node in walk(tree):
            if isinstance(node, Call) and node.args and _is_string(node.args[0]):
                zoneless = {"toDateTime": 1, "toDateTime64": 2}.get(node.name) == len(node.args)
                if zoneless:
                    edits[node.end - 1, node.end] = f", {literal(timezone)})"
    for (start, end), replacement in sorted(edits.items(), reverse=True):
        text = text[:start] + replacement + text[end:]
    return text.replace(_AS_PARAMETER, "}") if edits else predicate


def _parsed(predicate: str) -> tuple[str, Node | None]:
    text = fill(predicate, lambda name: f"{{{name}{_AS_PARAMETER}")
    try:
        return text, parse_expression(text)
    except SqlError:
        return text, None


def _comparisons(tree: Node | None) -> Iterator[tuple[Node, Node]]:
    """Each pair of compared operands, both ways round."""
    if not tree:
        return
    for node in walk(tree):
        if isinstance(node, Call) and node.name in {*_COMPARISONS, "between", "notBetween"}:
            for other in node.args[1:]:
                yield bare(node.args[0]), bare(other)
                yield bare(other), bare(node.args[0])


def _is_string(node: Node) -> bool:
    return isinstance(node, Literal) and node.kind == "string"
