"""What a fence adds to the text of a view."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hybridproxy.model import Column
from hybridproxy.sql.quote import identifier


@dataclass(frozen=True)
class RowFilter:
    condition: str = ""  # true of the rows that the caller may read
    columns: Mapping[str, str] = field(default_factory=dict)  # what is shown in a column's place

    def around(self, select: str, columns: Iterable[Column]) -> str:
        if not self.condition:
            return select
        select = f"SELECT * FROM ({select}) WHERE {self.condition}"
        aliases = [
            f"({column.default_expression}) AS {identifier(column.name)}"
            for column in columns
            if column.default_kind == "ALIAS"
        ]
        if aliases:
            select = f"WITH {', '.join(aliases)} {select}"
        if self.columns:
            shown = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in self.columns.items())
            select = f"SELECT * REPLACE ({shown}) FROM ({select})"
        return select
