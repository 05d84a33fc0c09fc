"""What each kind of derived table must tell. All else about it is the same for every kind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from hybridproxy.model import Column
from hybridproxy.tables.ddl.marks import Recipe


class Derivation(Protocol):
    """How one derived table follows from the lake's rows."""

    @property
    def recipe(self) -> Recipe:
        """Equal for tables that can take each other's parts."""

    @property
    def settings(self) -> Mapping[str, str]:
        """Of the statements that read the lake for it."""

    def select(self, origin: str, rows: str) -> str:
        """Its rows. `origin` are the first items, `_hp_path` and `_hp_whole`, which tell a row's
        file. `rows` begins with FROM, and gives the hybrid table's columns."""

    def structure(self, columns: Sequence[Column]) -> str:
        """What follows the name in CREATE TABLE, given the columns of `select`."""

    def is_part_of(self, other: Recipe) -> bool:
        """Whether a table of that recipe has all of its columns, with the same values."""
