"""When late rows can be read straight from the hot table, with no comparison of rows.

That is so while the table has only had inserts since its rows were exported. The late view then
gives the same rows, but it finds that out anew in each query, at several times the cost.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.ledger.ranges import offsets_of
from hybridproxy.sql.quote import among
from hybridproxy.tables.ddl.changed_ranges import ChangedRanges, first_blocks, last_mutations
from hybridproxy.tables.forms import AppendedRows, KeyedRows
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.offsets import begins_up_to, past, place_sql, up_to


def appended_rows(feeders: Sequence[ChangedRanges]) -> AppendedRows | None:
    """For the first of the feeders, which takes the inserts, while the others have no late rows.

    None if the ledger alone tells that only the late view will do.
    """
    ranges, *others = feeders
    ledger, merging = ranges.ledger, ranges.definition.merging
    if not ranges.feeder.direct or not ranges.is_current:
        return None
    if ledger.trim or ledger.restore or ranges.deleting:
        return None
    if ranges.may_be_restored and not merging.replaces:  # there, a row that comes twice counts once
        return None
    found = _by_key(ranges) if merging.mode else _by_offset(ranges)
    if not found:
        return None
    # What the lake has gained from another feeder since, this one may not have handed over yet.
    where = " AND ".join(filter(None, [found.where, ranges.cold if ranges.predicate else ""]))
    questions = tuple(each.any_changed for each in others)
    return found.model_copy(update={"where": where, "others": questions})


def _by_offset(ranges: ChangedRanges) -> AppendedRows | None:
    if ranges.offsets.keys() != ranges.ledger.ranges.keys():
        return None
    if not ranges.ledger.ranges:
        return AppendedRows(where="", unless=_any_came_back(ranges))
    # A partition that has no offset was not exported, or has been trimmed. All its rows are past.
    return AppendedRows(
        where=ranges.past_offsets,
        unless=_any_differs(ranges, ranges.bears_offsets_out, len(ranges.offsets)),
        parts=_old_parts(ranges),
        late_parts=f"{_cold_parts(ranges)} AND {ranges.past_offsets}",
    )


def _by_key(ranges: ChangedRanges) -> AppendedRows | None:
    definition, records = ranges.definition, ranges.ledger.ranges
    # A subquery stands in for a view here. It computes no ALIAS, and applies no access rules.
    has_alias = len(definition.merging.columns) < len(definition.columns)
    if ranges.segment.access or (definition.merging.adds and has_alias):
        return None
    for record in records.values():
        if record.is_disputed or record.discarded or not record.stamp or not record.blocks:
            return None
    period = f"toInt64({definition.merging.in_server_zone(ranges.time_key) or 0})"
    if definition.merging.replaces:
        where = past(offsets_of(records.values()), ranges.shard) if records else ""
        keyed = KeyedRows(late="", period=period)
    else:
        where, keyed = "", _folding(ranges, period)
    return AppendedRows(
        where=where, unless=_any_lost_parts(ranges), parts=_cold_parts(ranges), keyed=keyed
    )


def _folding(ranges: ChangedRanges, period: str) -> KeyedRows:
    """A late row may have vanished into an exported one, so no offset tells the two apart."""
    ledger, merging = ranges.ledger, ranges.definition.merging
    if not ledger.ranges:
        return KeyedRows(late="", period=period)
    key = merging.partition_key if ledger.by_partition else [ledger.partition_key]
    hashed = f"cityHash64({merging.in_server_zone(', '.join(key)) or 0})"
    changed = ranges.changed({"_hp_hash": ("min", hashed)})
    return KeyedRows(
        late=f"NOT {mirrored(ledger.ranges, ranges.hot_range)}",
        period=period,
        range_hash=hashed,
        changed=(
            f"SELECT _hp_range, _hp_hash FROM ({changed}) WHERE {among('_hp_range', ledger.ranges)}"
        ),
        already_cold={n: r.already_cold for n, r in ledger.ranges.items() if r.already_cold},
    )


def _any_lost_parts(ranges: ChangedRanges) -> str:
    """A query that gives a row unless each record's parts have only had inserts and merges."""
    if not ranges.steady:
        return _any_came_back(ranges)
    records = {name: ranges.records[name] for name in ranges.steady}
    known = (f"{name} {first_blocks(r)} {last_mutations(r)}" for name, r in records.items())
    is_intact = among("concat(_hp_range, ' ', _hp_first, ' ', _hp_last)", known)
    return _any_differs(ranges, is_intact, len(records))


def _came_back(ranges: ChangedRanges) -> str:
    """True of a hot row that bears the block number of a trimmed one, as after a restore.

    Empty if there can be none, or it would do no harm.
    """
    if not ranges.ledger.freed or ranges.definition.merging.replaces:
        return ""
    return f"{up_to(ranges.ledger.freed, ranges.shard)} AND ({ranges.at_trimmed_times})"


def _any_came_back(ranges: ChangedRanges) -> str:
    if not (came_back := _came_back(ranges)):
        return ""
    return f"SELECT 1 FROM {ranges.hot_table} WHERE {ranges.cold} AND {came_back}"


def _any_differs(ranges: ChangedRanges, is_intact: str, count: int) -> str:
    """A query that also gives a row unless `count` ranges satisfy `is_intact`."""
    sums, faults = {}, [f"countIf({is_intact}) != {count}"]
    if ranges.offsets:
        sums["_hp_earlier"] = "sum", up_to(ranges.all_offsets, ranges.shard)
    if came_back := _came_back(ranges):
        sums["_hp_freed"] = "sum", f"ifNull({came_back}, 0)"
        faults.append("sum(_hp_freed) > 0")
    by_range = ranges.with_blocks(ranges.cold, sums)
    verdict = f"SELECT {' OR '.join(faults)} AS _hp_fault FROM ({by_range})"
    return f"SELECT 1 FROM ({verdict}) WHERE _hp_fault"


def _old_parts(ranges: ChangedRanges) -> str:
    """A query of the parts that may hold exported rows. It reads one row of each."""
    is_old = begins_up_to({**ranges.ledger.freed, **ranges.all_offsets}, ranges.shard)
    return (
        f"SELECT {place_sql(ranges.shard, '_part')} AS _hp_part FROM {ranges.hot_table} "
        f"WHERE _part_offset = 0 AND {is_old} SETTINGS apply_deleted_mask = 0"
    )


def _cold_parts(ranges: ChangedRanges) -> str:
    """A query of the parts that hold cold rows."""
    return (
        f"SELECT DISTINCT {place_sql(ranges.shard, '_part')} AS _hp_part FROM {ranges.hot_table} "
        f"WHERE {ranges.cold}"
    )
