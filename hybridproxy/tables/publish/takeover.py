"""Earlier releases kept a segment's objects under names that stayed, and replaced them in place.

The first generation takes over from those, and the collector drops them like any other.
"""

from __future__ import annotations

from hybridproxy.clickhouse.errors import ClickHouseError, is_denied
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.access import IS_OURS
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import TableError


async def refuse_lost_policies(replica: ReplicaObjects, definition: Definition) -> None:
    """Raise if somebody has put a row policy on such an object. No query would meet it again."""
    names = []
    for segment in definition.segments:
        mark = replica.mark(segment.view)
        if mark and mark.fit and not segment.generation and not segment.direct:
            names += [segment.view.name, segment.final_view and segment.final_view.name]
            if segment.iceberg:
                names.append(segment.table.name)
    if not names:
        return
    select = (
        "SELECT short_name, table FROM system.row_policies "
        f"WHERE database = {literal(definition.name.database)} "
        f"AND {among('table', filter(None, names))} AND NOT {IS_OURS} LIMIT 1"
    )
    try:
        found = await replica.clickhouse.rows(select, QUIET)
    except ClickHouseError as error:
        if is_denied(error):
            return
        raise
    if found:
        [[policy, table]] = found
        problem = (
            f"the row policy {policy} is on {table}, which queries would no longer read. Create it "
            "on the hybrid name or on the segment's source, and then drop it there."
        )
        raise TableError(definition.name, problem)
