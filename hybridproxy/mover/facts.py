"""Late rows, conflicts and alarms, found as a mover would find them, but changing nothing."""

from __future__ import annotations

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import UnmovableError
from hybridproxy.model import TableName
from hybridproxy.mover.conflicts import describe_conflicts, table_conflict
from hybridproxy.mover.delete.record import alarm
from hybridproxy.mover.pair import TierPair, pairs_of
from hybridproxy.mover.preflight.ttl import ttl_problems
from hybridproxy.mover.ranges.records import catch_up, review
from hybridproxy.mover.trim.merges import hold_alarms
from hybridproxy.readings import Expiring, from_now
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.derived.choice import Demand, share_covered
from hybridproxy.tables.derived.demand import recent_demand
from hybridproxy.tables.status.model import Conflict, LocalTables, Move, MoveFacts
from hybridproxy.tables.validate.checksum import PARTS_STAMP

# The last finding for each hot table and segment, behind what it was made from.
_found: dict[tuple[object, ...], tuple[object, int, list[Conflict]]] = {}
_demands: dict[TableName, Expiring[Demand]] = {}
_DEMAND_SECONDS = 3600  # it reads a week of the query log


async def move_facts(deployment: Deployment, definition: Definition, late: int | None) -> MoveFacts:
    try:
        pairs = await pairs_of(deployment, definition, intact=False)
    except UnmovableError:
        return MoveFacts(late)
    conflicts, alarms = [], []
    for pair in pairs:
        if conflict := await table_conflict(pair):
            if conflict not in conflicts:
                conflicts.append(conflict)
        elif not pair.cold.missing and not definition.pending:
            rows, found = await _assessed(pair, pairs)
            late, conflicts = (late or 0) + rows, conflicts + found
        alarms += [*await ttl_problems(pair), *hold_alarms(pair)]
    ledgers = [lake.ledger for lake in {pair.lake for pair in pairs} if lake]
    alarms += [alarm(definition.name, each) for ledger in ledgers for each in ledger.deletions]
    moves = (ledger.last_move for ledger in ledgers if ledger.last_move)
    last = max(moves, key=lambda move: move.at, default=None)
    return MoveFacts(
        late,
        Move(**last.model_dump()) if last else None,
        tuple(conflicts),
        tuple(alarms),
        sum(ledger.freed_bytes for ledger in ledgers) if ledgers else None,
        max((each.last_upkeep for each in ledgers if each.last_upkeep), default=None),
        await _local_tables(deployment, definition),
    )


async def _local_tables(deployment: Deployment, definition: Definition) -> LocalTables | None:
    if not (tables := [each for s in definition.segments for each in s.derived_tables]):
        return None
    clickhouse, name = deployment.clickhouse, definition.name
    listed = " OR ".join(f"({each.table.condition()})" for each in tables)
    size = await clickhouse.value(
        f"SELECT sum(total_bytes) FROM system.tables WHERE {listed}", EXACT
    )
    columns = tuple(dict.fromkeys(c for each in tables if each.kind == "local" for c in each.keys))
    if columns and not (name in _demands and _demands[name].is_fresh):
        demand = await recent_demand(clickhouse, definition)
        _demands[name] = Expiring(demand, from_now(_DEMAND_SECONDS))
    return LocalTables(
        size or 0,
        len(deployment.replicas_of(name).urls),
        columns,
        tuple(each.name for each in tables if each.kind == "locator"),
        share_covered(columns, _demands[name].value) if columns else None,
    )


async def _assessed(pair: TierPair, pairs: list[TierPair]) -> tuple[int, list[Conflict]]:
    """Parts never change, so a finding stands for as long as they and the lake do."""
    parts = f"SELECT {PARTS_STAMP} FROM {pair.source.table.sql} WHERE {pair.cold_predicate}"
    basis = (
        await pair.clickhouse.value(parts, EXACT),
        pair.definition.serial,
        pair.source.uuids,
        pair.lake and pair.lake.table.metadata_location,
    )
    key = (pair.definition.name, pair.hot.name, pair.cold.name)
    if key not in _found or _found[key][0] != basis or pair.source.has_patches:
        if pair.lake:
            pair.claim([str(each.source.table) for each in pairs])
        await catch_up(pair)
        found = await review(pair)
        needs = found.needs
        if pair.definition.exports_ahead:  # the others slow no query down
            served = await (await pair.comparison(pair.served_predicate)).ranges()
            needs = [need for need in needs if need.range.id in {one.id for one in served}]
        rows = sum(need.rows for need in needs)
        _found[key] = basis, rows, await describe_conflicts(pair, found.conflicts)
    return _found[key][1:]
