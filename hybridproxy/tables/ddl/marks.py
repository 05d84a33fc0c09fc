"""The comment by which an object is known as ours. The hybrid view's holds the definition."""

from __future__ import annotations

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from hybridproxy.model import DerivedKind, TableName, Terms

MARK = "hybridproxy "  # JSON follows

DERIVED_KINDS: tuple[DerivedKind, ...] = get_args(DerivedKind)


class Recipe(BaseModel):
    """What a derived table holds of each data file."""

    model_config = ConfigDict(frozen=True)

    kind: DerivedKind
    name: str  # for people, such as a projection's
    keys: tuple[str, ...]
    aggregates: tuple[str, ...] = ()
    expression: str = ""
    terms: Terms | None = None
    layout: str = ""  # a digest of its keys and indexes, where the rest does not decide those


class Choice(BaseModel):
    """What `keep_local` keeps. Each of its tables has it in its mark, for the next one."""

    model_config = ConfigDict(frozen=True)

    columns: tuple[str, ...] = ()
    locators: tuple[str, ...] = ()
    wish: str  # a digest of the keys in the file
    made_at: float
    upkeep: float  # the ledger's `last_upkeep` by then
    freed_row_bytes: float  # of which the budget is a share


class Mark(BaseModel):
    """Of any object but the hybrid view."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    name: TableName  # a copy of our object has our comment, but not our name
    owner: TableName  # the hybrid table
    identity: str = ""  # of its segment, as `Definition.identity` gives it
    columns: str = ""  # a digest of the hybrid table's
    snapshot: str = ""  # the Iceberg metadata file that it names

    # Of a view
    text: str = ""  # a digest of its definition
    reads: bool = False  # False if it is empty, or fails, for want of a source
    fit: str = ""  # a digest of the casts, which have been tried
    access: str = ""  # a digest of the access rules that it enforces with the proxy's rights

    # Of a derived table
    recipe: Recipe | None = None
    basis: str = ""  # a digest of all that decides what one data file gives
    covers: str = ""  # of that, the files and the segment's predicate
    is_filling: bool = False
    rows: int | None = None  # with any other number it is damaged
    choice: Choice | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """In earlier releases, every derived table was a rollup."""
        if rollup := stored.get("rollup"):
            return {**stored, "recipe": {"kind": "rollup", **rollup}}
        return stored

    @property
    def holds_cold_rows(self) -> bool:
        """Whether it is a table that reads the lake or is derived from it, and so no view."""
        return bool(self.snapshot or self.recipe) and not self.text

    @property
    def comment(self) -> str:
        return MARK + self.model_dump_json(exclude_defaults=True)
