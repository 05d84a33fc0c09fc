"""History belongs to a table, and not to its name. These records carry it from name to name.

When a table in place loses its name, its Iceberg table is *set aside* under a name of its own, and
the entry becomes *vacant*. Wherever the table then turns up, it is published with that lake.
"""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

from hybridproxy.config.tables import IcebergRef
from hybridproxy.model import TableName


class Parting(BaseModel):
    """A statement is about to drop or rename the table, or has just done so."""

    model_config = ConfigDict(frozen=True)

    kind: str
    at: float
    successors: tuple[TableName, ...] = ()  # the names that it may get. Queries of those wait.
    query_id: str = ""


class Former(BaseModel):
    """A table that had this entry's name, and is not published under any other."""

    model_config = ConfigDict(frozen=True)

    uuids: tuple[str, ...]
    lake: IcebergRef  # where it was set aside
    at: float
    is_dropped: bool  # so that its lake is deleted after keep_snapshots
    predicates: tuple[str, ...]  # of its segments, with their {watermarks}
    watermarks: dict[str, str]
