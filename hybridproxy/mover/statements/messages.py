"""What a proxy asks of the process that works on statements. Importing it is light."""

from __future__ import annotations

from typing import Literal, NamedTuple

from hybridproxy.model import TableName

# What became of a caller's statement. After `lost`, no answer was heard.
Outcome = Literal["acknowledged", "failed", "lost"]


class Finish(NamedTuple):
    """Take up whatever is under way on the table."""

    table: TableName


class WriteColumns(NamedTuple):
    """Give the lake the columns as they are now."""

    table: TableName
    fills: bool  # also the values of new columns, in a limited number of files
