"""Which Iceberg field holds each column. Names change on either side; field ids do not."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel

NOTE = "ClickHouse "  # begins the comment of each field that hybridproxy creates
# Where no Iceberg type keeps every value, the column's own name is for other engines, and a
# second field with this suffix is what queries read.
EXACT_SUFFIX = "__exact"


class Conversion(BaseModel):
    """A change of a column's type, which the lake's values have yet to undergo."""

    type: str
    default: str = ""  # takes the place of NULL, if the type has none


class ColumnField(BaseModel):
    id: int = 0  # 0 while the lake has none
    readable: int = 0  # the field for other engines, if there are two
    name: str = ""  # of the column, when the fields were last named after it
    type: str = ""  # in which the lake's values were written
    conversions: list[Conversion] = []  # since then, in order
    default: str = ""  # the column's expression, as last seen
    is_materialized: bool | None = None  # whether that was MATERIALIZED, if it is known
    redefined: bool = False  # the lake's values may come from an earlier expression
    filled: str = ""  # the expression that MATERIALIZE COLUMN wrote into older rows
    filled_types: list[str] = []  # those that its values had before the present one

    @property
    def ids(self) -> list[int]:
        return [each for each in (self.id, self.readable) if each]

    @property
    def present_type(self) -> str:
        return self.conversions[-1].type if self.conversions else self.type

    @property
    def meaning(self) -> tuple[object, ...]:
        """Differs whenever the same files give the column other values."""
        return self.id, self.type, self.filled, *self.conversions, *self.filled_types

    def is_converted(self, column_type: str) -> bool:
        """Whether a stored value may differ from the one that the column has by now."""
        return bool(self.conversions) or self.type != column_type

    def rewritten(self, column_type: str, ids: Sequence[int]) -> ColumnField:
        """In new fields that hold every row's present value. The last is the one to read."""
        return ColumnField(
            id=ids[-1],
            readable=ids[0] if len(ids) > 1 else 0,
            type=column_type,
            default=self.default,
            is_materialized=self.is_materialized,
            redefined=self.redefined,
        )


class FieldMap(BaseModel):
    serial: int = 0  # counts the versions in the ledger; a definition follows on from one of them
    columns: dict[str, ColumnField] = {}
    retired: list[int] = []  # fields of dropped columns, which no new column may take for its own
    # The last mutation that it has followed, and the table that ran it.
    table_uuid: str = ""
    mutation: int = 0
    counts_types: bool = False  # earlier releases left changes of type out of `mutation`
