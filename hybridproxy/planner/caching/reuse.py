"""The branches of a plan whose results can be remembered, and the statement that reads those."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hybridproxy.model import HybridTable, Segment, TableName
from hybridproxy.planner.caching.slices import Run, Slice, Slicing
from hybridproxy.planner.operators import NO_MERGE, Branch, Union
from hybridproxy.sql.splice import Operator, Sql, operators, to_sql

_COMPRESSION = "network_compression_method"


@dataclass(frozen=True)
class Middle:
    """The runs of slices whose every row passes the time filters."""

    slicing: Slicing
    column: str
    runs: tuple[Run, ...]
    slides: bool  # the filter cuts into an older slice


@dataclass(frozen=True)
class Edge:
    """The rest of a branch: the slices that a time filter cuts into, or else all of it."""

    sql: str
    files: str
    follows_clock: bool  # then it is computed each time


@dataclass(eq=False)
class Reusable(Operator):
    table: HybridTable
    segment: Segment
    live: Branch  # with nothing remembered
    timeless: Branch  # without the conditions that slices decide
    describe: str  # the question that gives its columns
    settings: str
    middle: Middle | None
    edge: Edge | None
    local: TableName | None = None  # the local columns, if it reads those
    name: str = ""  # for a table that holds its result

    def parts(self) -> Sequence[Sql]:
        return (self.live,)

    @cached_property
    def shape(self) -> str:
        """All the text that decides a piece's rows, but for the slices that it covers."""
        return f"{self.timeless}{self.settings}"

    @property
    def live_edge(self) -> str:
        return self.edge.sql if self.edge and self.edge.follows_clock else ""

    def piece(self, slices: Sequence[Slice]) -> str:
        """The query that gives the result of these neighbouring slices of the middle."""
        assert self.middle
        if len(slices) == len(self.middle.slicing.slices):
            return str(self.timeless)
        within = self.middle.slicing.within(self.middle.column, slices)
        return str(self.timeless.where(*self.timeless.scan.where, within))


class Reuse:
    def __init__(self, tree: Sql, settings: Container[str]) -> None:
        self._tree, self._may_compress = tree, _COMPRESSION not in settings
        self.branches = tuple(dict.fromkeys(n for n in operators(tree) if isinstance(n, Reusable)))
        for number, branch in enumerate(self.branches):
            branch.name = f"_hp_cached_{number}_"

    def sql(self, tables: Sequence[str], bulky: bool) -> str:
        """The statement, with each branch read from one of the table expressions."""
        stand_ins: dict[Sql, str] = dict(zip(self.branches, tables, strict=True))

        def swap(node: Operator) -> Sql:
            if isinstance(node, Reusable):
                edge = f" UNION ALL {node.live_edge}" if node.live_edge else ""
                return f"SELECT * FROM {stand_ins[node]}{edge}"
            if isinstance(node, Union) and len(node.branches) == 1:
                only = node.branches[0]
                if isinstance(only, Reusable) and not only.live_edge:
                    return f" {stand_ins[only]} "  # a subquery would cost a tenth of the time
            # ClickHouse copies external tables to every shard, by default through ZSTD.
            lightly = bulky and self._may_compress
            if lightly and isinstance(node, Branch) and NO_MERGE in node.settings:
                return replace(node, settings=[*node.settings, f"{_COMPRESSION} = 'LZ4'"])
            return node

        return to_sql(self._tree, swap)
