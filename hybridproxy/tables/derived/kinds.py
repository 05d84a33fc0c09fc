"""What each kind of derived table must tell. All else about it is the same for every kind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from hybridproxy.clickhouse.topology import TableEngine
from hybridproxy.model import Column
from hybridproxy.planner.functions import Functions
from hybridproxy.tables.ddl.marks import DerivedKind, Recipe
from hybridproxy.tables.derived.rollups import Rollups


class Kind(Protocol):
    def applies_to(self, hot: TableEngine) -> bool:
        """False spares a mover all further questions."""

    def recipes(self, hot: TableEngine, functions: Functions) -> Iterable[Recipe]:
        """The tables of this kind that are worth keeping for a hot table."""

    def items(self, recipe: Recipe) -> list[str]:
        """A SELECT list over the table's columns, each item with an alias."""

    def grouped_by(self, recipe: Recipe) -> list[str] | None:
        """The aliases by which a file's rows are grouped. None if each row is kept."""

    def engine(self, recipe: Recipe, columns: Sequence[Column]) -> str:
        """What follows `ENGINE =`, given the columns that the items make."""


KINDS: dict[DerivedKind, Kind] = {"rollup": Rollups()}
