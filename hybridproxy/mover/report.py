"""What `status` shows of moves. Importing it is light."""

from __future__ import annotations

import asyncio
import importlib
from typing import TYPE_CHECKING

from hybridproxy.errors import UnmovableError
from hybridproxy.tables.status.model import Move, MoveFacts

if TYPE_CHECKING:
    from hybridproxy.mover.pair import TierPair
    from hybridproxy.tables.definition import Definition
    from hybridproxy.tables.deployment import Deployment

# The last count for each hot table and segment, behind what it was counted from.
_counted: dict[tuple[object, ...], tuple[object, int]] = {}


async def report(deployment: Deployment, definition: Definition) -> MoveFacts:
    if not any(segment.iceberg for segment in definition.segments):
        return MoveFacts(late_rows=None, last_move=None)
    await asyncio.to_thread(importlib.import_module, "hybridproxy.mover.pair")
    from hybridproxy.mover.pair import pairs_of

    try:
        pairs = await pairs_of(deployment, definition)
    except UnmovableError:
        return MoveFacts(late_rows=None, last_move=None)
    moves = [pair.lake.ledger.last_move for pair in pairs if pair.lake]
    last = max(filter(None, moves), key=lambda move: move.at, default=None)
    return MoveFacts(
        late_rows=sum([await _late_rows(pair) for pair in pairs]) if pairs else None,
        last_move=Move(**last.model_dump()) if last else None,
    )


async def _late_rows(pair: TierPair) -> int:
    from hybridproxy.mover.move.assess import assess

    async with pair.comparison(pair.cold_predicate, served_cold=True) as comparison:
        # Parts never change, so the count stands for as long as these and the lake do.
        parts = f"FROM {pair.source.table.sql} WHERE {comparison.where}"
        basis = (
            await comparison.checksums("_part", parts, checksum=False),
            comparison.where,
            pair.lake and pair.lake.table.metadata_location,
        )
        key = (pair.definition.name, pair.hot.name, pair.cold.name)
        if key not in _counted or _counted[key][0] != basis:
            partitions = await comparison.partitions()
            every = [partition.id for partition in partitions]
            needs = await assess(comparison, partitions, served_cold=True, by_count=every)
            _counted[key] = basis, sum(need.rows for need in needs)
        return _counted[key][1]
