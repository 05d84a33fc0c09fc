"""The definitions of tables that are made like the hot one."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping, Sequence

from hybridproxy.model import Column
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.ttl import outside_brackets

_SCRATCH_SETTINGS = (
    "allow_nullable_key = 1",
    # One file may hold rows of many partitions.
    "max_parts_in_total = 100000000",
    "parts_to_delay_insert = 1000000",
    "parts_to_throw_insert = 1000000",
    # A sparse column may give 0 for -0.
    "ratio_of_defaults_for_sparse_serialization = 1",
)


class Purpose(enum.Enum):
    """What a scratch table is for. It gets only as much of the hot table as that takes."""

    FILTER = enum.auto()  # rows are sorted or removed, and no merge changes one
    COMPUTE = enum.auto()  # values are changed too, so it has the columns' defaults
    MERGE = enum.auto()  # it has the hot table's engine


def scratch_definition(
    source: HotTable, columns: Sequence[Column], further: Mapping[str, str], purpose: Purpose
) -> str:
    """What follows the name in CREATE TABLE: the hot table's columns and keys.

    It has no TTL, constraint, index or projection, so it takes any cold row and keeps it.
    `columns` are the hybrid table's, and `further` has the types of columns of our own.
    """
    declared = {column.name: _without_default(column) for column in columns}
    if purpose is Purpose.COMPUTE:  # a default may need a dictionary that only the shards have
        declared |= _as_created(source)
    listed = [*declared.values(), *(f"{name} {kind}" for name, kind in further.items())]
    merging = source.merging
    engine = merging.engine if purpose is Purpose.MERGE else "MergeTree"
    allowed = re.findall(r"\ballow_\w+ = 1", source.engine.engine_full)
    return (
        f"({', '.join(listed)}) ENGINE = {engine} "
        f"PARTITION BY ({', '.join(merging.partition_key)}) "
        f"ORDER BY ({', '.join(merging.sorting_key)}) "
        f"SETTINGS {', '.join(sorted({*_SCRATCH_SETTINGS, *allowed}))}"
    )


def staging_definition(source: HotTable, replication: Sequence[str] = ()) -> str:
    """For a table whose parts become the hot table's own. `replication` are the first arguments
    of a Replicated engine: a path of its own in Keeper and the replica's name, or none.

    So it has every index, projection and disk of that table, and its TTL too: ClickHouse would
    schedule no expiry for a part that was written without one.
    """
    engine = source.engine.engine_full
    if source.replicated:
        tokens = tokens_of(engine)
        first_clause = tokens[outside_brackets(tokens, ("PARTITION", "PRIMARY", "ORDER"))]
        arguments = ", ".join([*replication, *source.merging.arguments])
        engine = f"{source.engine.engine}({arguments}) {engine[first_clause.start :]}"
    return f"AS {source.local.sql} ENGINE = {engine}"


def _without_default(column: Column) -> str:
    typed = f"{identifier(column.name)} {column.type}"
    return f"{typed} ALIAS {column.default_expression}" if column.default_kind == "ALIAS" else typed


def _as_created(source: HotTable) -> dict[str, str]:
    """Each column as the CREATE statement has it, without what is about its storage."""
    text, declared = source.engine.create_table_query, {}
    for tokens in source.engine.elements:
        if tokens[0].kind == "quoted":  # the others begin with INDEX, PROJECTION or the like
            last = tokens[outside_brackets(tokens, ("CODEC", "STATISTICS", "TTL")) - 1]
            declared[unquote(tokens[0].text)] = text[tokens[0].start : last.end]
    return declared
