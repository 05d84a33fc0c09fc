"""What `status` shows of moves. Importing it is light."""

from __future__ import annotations

import asyncio
import importlib
from typing import TYPE_CHECKING

from hybridproxy.tables.status.model import Move, MoveFacts

if TYPE_CHECKING:
    from hybridproxy.mover.pair import TierPair
    from hybridproxy.tables.definition import Definition
    from hybridproxy.tables.publish.publisher import Publisher

# The last count for each hot table and segment, behind what it was counted from.
_counted: dict[tuple[object, ...], tuple[object, int]] = {}


async def report(publisher: Publisher, definition: Definition) -> MoveFacts:
    if not any(segment.iceberg for segment in definition.segments):
        return MoveFacts(late_rows=None, last_move=None)
    await asyncio.to_thread(importlib.import_module, "hybridproxy.mover.pair")
    from hybridproxy.mover.hot_table import UnmovableError
    from hybridproxy.mover.pair import pairs_of

    try:
        links = await pairs_of(publisher, definition)
    except UnmovableError:
        return MoveFacts(late_rows=None, last_move=None)
    moves = [link.lake.ledger.last_move for link in links if link.lake]
    last = max(filter(None, moves), key=lambda move: move.at, default=None)
    return MoveFacts(
        late_rows=sum([await _late_rows(link) for link in links]) if links else None,
        last_move=Move(**last.model_dump()) if last else None,
    )


async def _late_rows(link: TierPair) -> int:
    from hybridproxy.mover.move.assess import assess

    async with link.sides(link.cold_guard, served_cold=True) as sides:
        # Parts never change, so the count stands for as long as these and the lake do.
        parts = f"FROM {link.source.table.sql} WHERE {sides.where}"
        basis = (
            await sides.tallies("_part", parts, checksum=False),
            sides.where,
            link.lake and link.lake.table.metadata_location,
        )
        key = (link.definition.name, link.hot.name, link.cold.name)
        if key not in _counted or _counted[key][0] != basis:
            partitions = await sides.partitions()
            every = [partition.id for partition in partitions]
            needs = await assess(sides, partitions, served_cold=True, by_count=every)
            _counted[key] = basis, sum(need.rows for need in needs)
        return _counted[key][1]
