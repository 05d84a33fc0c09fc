"""SQL by which a view serves the ranges of a trim by offset, where late rows fold into older ones.

The lake serves what the parts up to the offsets merge into, and the hot table its later parts.
That holds whether or not the trim has deleted a part yet. If a merge has crossed an offset, the
hot table serves the range whole again, unless it has lost a part: then the range is in conflict.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hybridproxy.ledger.ranges import offsets_of
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.ddl.changed_ranges import (
    ChangedRanges,
    first_blocks,
    last_mutations,
    listed,
    looked_up,
)
from hybridproxy.tables.offsets import begins_up_to, crossed, ends_past, place_sql


@dataclass(frozen=True)
class FoldingTrim:
    ranges: ChangedRanges

    @cached_property
    def records(self) -> dict[str, RangeRecord]:
        """Of the trim's ranges. Empty if no such trim is under way."""
        ranges, trim = self.ranges, self.ranges.ledger.trim
        if not trim or not trim.by_offset or not ranges.definition.merging.adds:
            return {}
        return {name: ranges.records[name] for name in trim.ranges if name in ranges.records}

    @property
    def scalar(self) -> str:
        """For a WITH clause: the ranges that a merge has crossed, and those that lost a part."""
        ranges = self.ranges
        blocks = ranges.with_blocks(
            f"{ranges.cold} AND {begins_up_to(offsets_of(self.records.values()), ranges.shard)}",
            {"_hp_is_crossed": ("max", self._crossed)},
        )
        whole = (
            f"{name} {first_blocks(record)} {last_mutations(record)}"
            for name, record in self.records.items()
            if not record.discarded
        )
        is_whole = among("concat(_hp_range, ' ', _hp_first, ' ', _hp_last)", whole)
        return (
            f"(SELECT groupArray(_hp_range), groupArrayIf(_hp_range, NOT {is_whole}) "
            f"FROM ({blocks}) WHERE _hp_is_crossed) AS {self._name}"
        )

    def is_crossed(self, range_id: str) -> str:
        return f"has({self._name}.1, {range_id})" if self.records else "0"

    @property
    def conflicts(self) -> str:
        """A SELECT of the ranges that can be served from neither side."""
        if not self.records:
            return ""
        selects = [f"SELECT arrayJoin({self._name}.2) AS _hp_range", self.cancelled]
        return " UNION ALL ".join(filter(None, selects))

    @property
    def cancelled(self) -> str:
        """A SELECT of the ranges in which a merge may have left nothing of exported parts.

        Beside hot rows that shows in a part's name. Without those it looks like the trim's own
        work, so the query log must tell whether an OPTIMIZE has gone through the trim's hold.
        """
        ranges, trim, definition = self.ranges, self.ranges.ledger.trim, self.ranges.definition
        if not trim or not self.records or not definition.merging.cancels:
            return ""
        offsets, name = offsets_of(self.records.values()), f"CAST({ranges.hot_range}, 'String')"
        selects = [
            f"SELECT {name} AS _hp_range FROM {ranges.hot_table} "
            f"WHERE {crossed(offsets, ranges.shard, '0')} AND {among(name, self.records)} "
            f"GROUP BY _hp_range, {ranges.shard}, _part HAVING countIf({ranges.cold}) = 0"
        ]
        if definition.witnessed and definition.witnessed.optimized_at >= int(trim.begun_at):
            places = looked_up({n: len(record.offsets) for n, record in self.records.items()})
            present = (
                f"SELECT {name} AS _hp_range FROM {ranges.hot_table} "
                f"WHERE {begins_up_to(offsets, ranges.shard)} GROUP BY _hp_range "
                f"HAVING uniqExact({place_sql(ranges.shard)}) = {places}"
            )
            selects.append(f"{listed(self.records)} WHERE _hp_range NOT IN ({present})")
        return " UNION ALL ".join(selects)

    @property
    def served_parts(self) -> str:
        """True of the hot rows that the lake does not serve. It must apply before rows merge."""
        if not self.records:
            return ""
        ranges = self.ranges
        is_known = self.is_crossed(ranges.hot_range)
        later = ends_past(offsets_of(self.records.values()), ranges.shard)
        message = f"A merge has just crossed a trim of {ranges.definition.name}. Send it again"
        is_new = f"{ranges.cold} AND {self._crossed} AND NOT {is_known}"
        return f"({is_known} OR {later}) AND NOT throwIf(ifNull({is_new}, 0), {literal(message)})"

    @property
    def _name(self) -> str:
        return f"{self.ranges.survey.name}_crossed"

    @property
    def _crossed(self) -> str:
        return crossed(offsets_of(self.records.values()), self.ranges.shard, "1")
