"""A partition as a predicate over a table's columns, for rows that lie in no part."""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.sql.commands import Partition
from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.tree import Call, Literal, Node, bare, walk


def key_expressions(partition_key: str) -> list[str]:
    """The parts of a key as system.tables has it, as ClickHouse evaluates them."""
    text = f"({partition_key})"
    return [_with_legacy_modulo(text, node) for node in _elements(parse_expression(text))]


def partition_id(partition_key: str) -> str:
    """What `_partition_id` is for a row. It is NULL where a part of the key is."""
    keys = key_expressions(partition_key)
    return f"partitionID({', '.join(keys)})" if keys else "'all'"


def rows_of(text: str, partition: Partition, partition_key: str) -> tuple[str, str]:
    """Two predicates: one that is true of all its rows, and one that is true of no others.

    They differ only for odd keys and for parts. The second is empty if there is none.
    """
    keys = key_expressions(partition_key)
    if partition.value is None:
        return "1", "1"
    if partition.kind == "value":
        return _rows_of_value(text, _elements(partition.value), keys)
    name = text[partition.value.start : partition.value.end]
    if partition.kind == "part":
        name = f"splitByChar('_', {name})[1]"
    exact = f"{partition_id(partition_key)} = {name}"
    wide = " OR ".join([exact, *map(_has_odd_id, keys)])
    return wide, "" if partition.kind == "part" else exact


def certain_partition_id(partition_key: str) -> str:
    """Like `partition_id`, but it fails for a row whose id it cannot tell."""
    is_odd = " OR ".join(["0", *map(_has_odd_id, key_expressions(partition_key))])
    failure = (
        f"throwIf({is_odd}, 'The _partition_id of a cold row with a Nullable key is not known')"
    )
    return f"if({failure}, '', assumeNotNull({partition_id(partition_key)}))"


def _has_odd_id(key: str) -> str:
    """partitionID() is not the table's own id for a NULL, nor for a Nullable(Date)."""
    return f"(isNullable({key}) AND (isNull({key}) OR toTypeName({key}) LIKE '%(Date)%'))"


def _rows_of_value(text: str, values: Sequence[Node], keys: Sequence[str]) -> tuple[str, str]:
    if not keys:
        return "1", "" if values else "1"
    if len(values) != len(keys):  # a parameter that holds a tuple, or a mistake
        whole = ", ".join(text[value.start : value.end] for value in values)
        return f"ifNull(({', '.join(keys)}) = ({whole}), 1)", ""
    wide, exact = [], []
    for key, node in zip(keys, values, strict=True):
        value = text[node.start : node.end]
        if isinstance(node, Literal) and node.kind == "null":
            wide.append(f"isNull({key})")
            exact.append(f"isNull({key})")
            continue
        exact.append(f"{key} = {value}")
        if isinstance(node, Literal) and (node.kind == "string" or value.isdigit()):
            wide.append(exact[-1])
        else:  # ClickHouse converts the value to the key's type, which may round it
            converted = f"CAST({value}, toTypeName({key}))"
            wide.append(f"({key} = {converted} OR (isNull({value}) AND isNull({key})))")
    return " AND ".join(wide), " AND ".join(exact)


def _elements(node: Node) -> list[Node]:
    node = bare(node)
    return node.args if isinstance(node, Call) and node.name == "tuple" else [node]


def _with_legacy_modulo(text: str, node: Node) -> str:
    """In a partition key, `%` keeps the result type that it had in old releases."""
    written, position = "", node.start
    for inner in walk(node):
        if isinstance(inner, Call) and inner.name == "modulo" and inner.start >= position:
            arguments = ", ".join(_with_legacy_modulo(text, each) for each in inner.args)
            written += f"{text[position : inner.start]}moduloLegacy({arguments})"
            position = inner.end
    written += text[position : node.end]
    is_operator = isinstance(node, Call) and node.operator and node.name != "modulo"
    return f"({written})" if is_operator else written
