"""The local columns: some columns of every cold row, sorted and indexed like the hot table."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hybridproxy.model import Column, SkipIndex, digest
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.ddl.marks import Recipe
from hybridproxy.tables.predicates import columns_in

_INDEXES_OF_SPEED = ("minmax", "set", "bloom_filter", "tokenbf_v1", "ngrambf_v1")
_BIT_PACKED = ("UInt16", "UInt32", "UInt64", "Int16", "Int32", "Int64")


def can_be_local(column: Column) -> bool:
    """Another table may give the paths of a JSON or Dynamic value other types."""
    return column.default_kind != "ALIAS" and not parse_type(column.type).is_opaque


@dataclass(frozen=True)
class LocalColumns:
    names: tuple[str, ...]
    # These are the hot table's.
    columns: Sequence[Column]
    sorting_key: Sequence[str]
    skip_indexes: Sequence[SkipIndex]
    time_column: str

    @cached_property
    def recipe(self) -> Recipe:
        layout = digest(self._order, self._indexes, self._period)
        return Recipe(kind="local", name="columns", keys=self.names, layout=layout)

    @property
    def settings(self) -> Mapping[str, str]:
        return {}

    def select(self, origin: str, rows: str) -> str:
        listed = ", ".join(map(identifier, self.names))
        return f"SELECT {origin}, toUInt32({self._period}) AS _hp_period, {listed} {rows}"

    def structure(self, columns: Sequence[Column]) -> str:
        declared = [f"{identifier(c.name)} {c.type} CODEC({_codec(c)})" for c in columns]
        settings = ["allow_nullable_key = 1", "min_bytes_for_wide_part = 0"]
        if any(kind.is_float for c in columns for kind in parse_type(c.type).walk()):
            settings.append("ratio_of_defaults_for_sparse_serialization = 1")  # it would lose -0
        # A filter on the time skips the parts of a table that is partitioned by it.
        partition = self._period if self.time_column in self.names else "_hp_period"
        return (
            f"({', '.join([*declared, *self._indexes])}) ENGINE = MergeTree "
            f"PARTITION BY {partition} ORDER BY tuple({', '.join(self._order)}) "
            f"SETTINGS {', '.join(settings)}"
        )

    def is_part_of(self, other: Recipe) -> bool:
        return other.kind == "local" and set(self.names) <= set(other.keys)

    @property
    def _period(self) -> str:
        """A file that leaves the lake makes only its own period's rows be copied again."""
        if not self.time_column:
            return "cityHash64(_hp_path) % 16"
        return f"ifNull(toYYYYMM({identifier(self.time_column)}, 'UTC'), 0)"

    @property
    def _order(self) -> list[str]:
        return list(itertools.takewhile(self._is_local, self.sorting_key))

    @property
    def _indexes(self) -> list[str]:
        """A text index is left out, since the plans spell out what it means."""
        return [
            f"INDEX {identifier(each.name)} {each.expression} TYPE {each.type} GRANULARITY 1"
            for each in self.skip_indexes
            if each.type.partition("(")[0] in _INDEXES_OF_SPEED and self._is_local(each.expression)
        ]

    def _is_local(self, expression: str) -> bool:
        named = named_in(expression, self.columns)
        return bool(named) and named <= set(self.names)


def named_in(expression: str, columns: Collection[Column]) -> set[str]:
    return columns_in(expression) & {column.name for column in columns}


def _codec(column: Column) -> str:
    kind = parse_type(column.type)
    if kind.is_time:
        return "Delta, T64, ZSTD(1)"
    return "T64, ZSTD(1)" if kind.name in _BIT_PACKED else "ZSTD(1)"
