"""What a fence adds to the text of a view."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from hybridproxy.model import Column
from hybridproxy.sql.quote import identifier, literal


@dataclass(frozen=True)
class RowFilter:
    condition: str = ""  # true of the rows that the caller may read
    columns: Mapping[str, str] = field(default_factory=dict)  # what is shown in a column's place

    def declared(self, columns: Iterable[Column]) -> tuple[Column, ...]:
        """A caller may be granted an ALIAS without the columns that it reads. So where some are
        closed, the view computes it. MATERIALIZED keeps it out of `SELECT *` all the same."""
        return tuple(
            replace(column, default_kind="MATERIALIZED")
            if self.columns and column.default_kind == "ALIAS"
            else column
            for column in columns
        )

    def around(self, select: str, columns: Iterable[Column]) -> str:
        if not self.condition:
            return select
        aliases = [
            f"CAST(({column.default_expression}), {literal(column.type)}) "
            f"AS {identifier(column.name)}"
            for column in columns
            if column.default_kind == "ALIAS"
        ]
        if not self.columns:
            known = f"WITH {', '.join(aliases)} " if aliases else ""
            return f"{known}SELECT * FROM ({select}) WHERE {self.condition}"
        rows = f"SELECT {', '.join(['*', *aliases])} FROM ({select}) WHERE {self.condition}"
        shown = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in self.columns.items())
        return f"SELECT * REPLACE ({shown}) FROM ({rows})"
