"""When late rows can be read straight from the hot table, with no look at the lake.

That is so in a plain MergeTree while it has only had inserts since its rows were exported. The late
view then gives the same rows, but it finds that out anew in each query, at several times the cost.
"""

from __future__ import annotations

from hybridproxy.tables.ddl.changed_ranges import ChangedRanges
from hybridproxy.tables.definition import AppendedRows
from hybridproxy.tables.offsets import begins_up_to, place_sql, up_to


def appended_rows(ranges: ChangedRanges) -> AppendedRows | None:
    """None if the ledger alone tells that only the late view will do."""
    definition, ledger = ranges.definition, ranges.ledger
    if len(definition.segments) != 2 or not definition.segments[0].direct:
        return None
    if definition.merging.mode or not ranges.is_current:
        return None
    if ledger.trim or ledger.restore or ranges.deleting or ranges.may_be_restored:
        return None
    if ranges.offsets.keys() != ledger.ranges.keys():
        return None
    if not ledger.ranges:
        return AppendedRows(where="", unless=_any_came_back(ranges))
    # A partition that has no offset was not exported, or has been trimmed. All its rows are past.
    return AppendedRows(
        where=ranges.past_offsets,
        unless=_any_differs(ranges),
        parts=_old_parts(ranges),
        late_parts=_late_parts(ranges),
    )


def _came_back(ranges: ChangedRanges) -> str:
    """True of a hot row that bears the block number of a trimmed one, as after a restore."""
    return f"{up_to(ranges.ledger.freed, ranges.shard)} AND ({ranges.at_trimmed_times})"


def _any_came_back(ranges: ChangedRanges) -> str:
    if not ranges.ledger.freed:
        return ""
    return f"SELECT 1 FROM {ranges.hot_table} WHERE {ranges.cold} AND {_came_back(ranges)}"


def _any_differs(ranges: ChangedRanges) -> str:
    """A query that also gives a row unless each record's rows are there, up to its offsets."""
    sums = {"_hp_earlier": ("sum", up_to(ranges.all_offsets, ranges.shard))}
    faults = [f"countIf({ranges.bears_offsets_out}) != {len(ranges.offsets)}"]
    if ranges.ledger.freed:
        sums["_hp_freed"] = "sum", f"ifNull({_came_back(ranges)}, 0)"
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


def _late_parts(ranges: ChangedRanges) -> str:
    """A query of the parts that hold late rows. It skips those that hold only exported rows."""
    return (
        f"SELECT DISTINCT {place_sql(ranges.shard, '_part')} AS _hp_part FROM {ranges.hot_table} "
        f"WHERE {ranges.cold} AND {ranges.past_offsets}"
    )
