"""Which Iceberg field holds each column. Names change on either side; field ids do not."""

from __future__ import annotations

from pydantic import BaseModel

NOTE = "ClickHouse "  # begins the comment of each field that hybridproxy creates
# Where no Iceberg type keeps every value, the column's own name is for other engines, and a
# second field with this suffix is what queries read.
EXACT_SUFFIX = "__exact"


class ColumnField(BaseModel):
    id: int = 0  # 0 while the lake has none
    readable: int = 0  # the field for other engines, if there are two
    name: str = ""  # of the column, when the fields were last named after it
    type: str = ""  # in which the lake's values were written
    default: str = ""  # the column's expression, as last seen
    filled: str = ""  # the expression that MATERIALIZE COLUMN wrote into older rows

    @property
    def ids(self) -> list[int]:
        return [each for each in (self.id, self.readable) if each]


class FieldMap(BaseModel):
    serial: int = 0  # counts the versions in the ledger; a definition follows on from one of them
    columns: dict[str, ColumnField] = {}
    retired: list[int] = []  # fields of dropped columns, which no new column may take for its own
    # The last mutation that it has followed, and the table that ran it.
    table_uuid: str = ""
    mutation: int = 0
