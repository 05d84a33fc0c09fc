"""What `status` shows of moves. Importing it is light."""

from __future__ import annotations

import asyncio
import importlib

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.status.model import MoveFacts
from hybridproxy.tables.validate.checksum import PARTS_STAMP, difference, row_hash

_checked: dict[object, object] = {}  # for each segment, the parts that had no stranded row


async def report(deployment: Deployment, definition: Definition) -> MoveFacts:
    first, *others = definition.segments
    stranded = [await _stranded(deployment, definition, s) for s in others if not s.iceberg]
    late = sum(stranded) if stranded and is_merge_tree(first.engine) else None
    if len(stranded) == len(others):
        return MoveFacts(late)
    module = await asyncio.to_thread(importlib.import_module, "hybridproxy.mover.facts")
    facts: MoveFacts = await module.move_facts(deployment, definition, late)
    return facts


async def _stranded(
    deployment: Deployment, definition: Definition, segment: SegmentDefinition
) -> int:
    """Rows of the first segment that belong to one which no mover writes, and are not there."""
    first, clickhouse = definition.segments[0], deployment.clickhouse
    if not is_merge_tree(first.engine) or segment.missing or definition.merging.mode:
        return 0
    where = f"WHERE {definition.predicates()[segment.name]}"
    rows, theirs = (f"FROM {each.relation.sql} {where}" for each in (first, segment))
    stamp = f"SELECT count(), {PARTS_STAMP} FROM {first.table.sql} {where}"
    [[count, parts]] = await clickhouse.rows(stamp, EXACT)
    key, basis = (definition.name, segment.name), (parts, definition.serial)
    if count and _checked.get(key) != basis:
        hashed = row_hash(definition.columns)
        if lacking := (await difference(clickhouse, hashed, "0", rows, theirs)).only_left:
            return int(lacking)
        _checked[key] = basis
    return 0
