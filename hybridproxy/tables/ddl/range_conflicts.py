"""SQL by which a view finds the ranges in conflict, and fails the queries that need their rows.

It follows the rules of a mover's `assess`, so that no mover need have run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.ledger.ranges import offsets_of
from hybridproxy.sql.quote import among
from hybridproxy.tables.ddl.changed_ranges import (
    ChangedRanges,
    first_blocks,
    is_in,
    last_mutations,
    listed,
    looked_up,
)
from hybridproxy.tables.ddl.failing import failing_rows, how_to_resolve
from hybridproxy.tables.ddl.folding_trim import FoldingTrim
from hybridproxy.tables.offsets import past
from hybridproxy.tables.validate.checksum import row_hash


@dataclass(frozen=True)
class RangeConflicts:
    ranges: ChangedRanges
    lake: str  # a subquery of the typed rows and their `_path`
    unmergeable: Sequence[str]  # ranges whose carried rows another engine has rewritten

    def failing_branch(self, changed_on_one_side: str) -> str:
        """A SELECT of no rows. It fails if the query wants a row of a conflict, on either side."""
        ranges, definition = self.ranges, self.ranges.definition
        found = [ranges.emptied, *self._known, self._crossing_a_trim]
        if ranges.steady:
            found.append(changed_on_one_side)
        if not definition.merging.replaces:  # there, a row that comes twice counts once
            found += [self._repeated, self._restored_in_a_trim]
        if not any(found):
            return ""
        names = definition.merging.names
        rows = (
            f"SELECT {names}, {ranges.hot_range} AS _hp_range FROM {ranges.hot_table} "
            f"WHERE {ranges.cold} AND {is_in(ranges.survey.changed, ranges.hot_range)}"
        )
        if ranges.ledger.ranges or ranges.ledger.trim or self.unmergeable:
            rows += (
                f" UNION ALL SELECT {names}, {ranges.lake_range} FROM {self.lake} "
                f"WHERE {ranges.cold}"
            )
        conflicts = " UNION ALL ".join(select for select in found if select)
        rows = (
            f"WITH (SELECT groupArray(_hp_range) FROM ({conflicts})) AS _hp_conflicts "
            f"SELECT {names} FROM ({rows}) WHERE {is_in('_hp_conflicts', '_hp_range')}"
        )
        message = (
            f"This query needs rows of {definition.name} that are in conflict. "
            f"{how_to_resolve(definition.name)}"
        )
        return failing_rows(names, rows, message)

    def changed_rows(self, names: str, differs: str) -> str:
        """A SELECT of those of the ranges that lack a recorded row, in a plain MergeTree.

        Both sides hold the same rows among those that do not satisfy `differs`.
        """
        ranges = self.ranges
        group = f"if({differs}, {self._hash}, 0)"
        groups = self._side_by_side(names, group, f"{ranges.mirror} AND {ranges.near}")
        return (
            f"SELECT _hp_range FROM ({groups}) WHERE {among('_hp_range', ranges.steady)} "
            f"GROUP BY _hp_range HAVING sum(least(_hp_hot, _hp_cold)) != {ranges.recorded_rows}"
        )

    @property
    def changed_keys(self) -> str:
        """A SELECT of the ranges whose change no late rows explain, where rows merge."""
        ranges, merging = self.ranges, self.ranges.definition.merging
        # A merge may clean away the rows that mark a key as deleted.
        live = f"NOT ({merging.hidden})" if merging.replaces and merging.hidden else "1"
        groups = self._side_by_side("_hp_doubted.1", merging.key, f"{ranges.mirror} AND {live}")
        faults = ["countIf(_hp_hot = 0) > 0"]
        if merging.cancels:  # late rows alone can make a key vanish
            faults[0] += " AND has(_hp_doubted.2, _hp_range)"
        if merging.adds:
            discarded = [name for name, record in ranges.records.items() if record.discarded]
            faults += [
                f"sum(_hp_cold) != {ranges.recorded_rows}",
                "countIf(_hp_cold > 0 AND _hp_hot_sum != _hp_cold_sum) > 0 "
                "AND has(_hp_doubted.3, _hp_range)",
                among("_hp_range", discarded),
            ]
        is_intact = ranges.is_as_recorded("sum(_hp_hot)", "sum(_hp_hot_sum)")
        return (
            f"SELECT _hp_range FROM (WITH ({self._doubted}) AS _hp_doubted SELECT _hp_range "
            f"FROM ({groups}) GROUP BY _hp_range "
            f"HAVING NOT {is_intact} AND ({' OR '.join(faults)}))"
        )

    @property
    def _doubted(self) -> str:
        """Three arrays: the ranges to compare, the mutated ones, and those that lost parts."""
        ranges, records = self.ranges, self.ranges.records
        steady = among(ranges.hot_range, ranges.steady)
        changed = is_in(ranges.survey.changed, ranges.hot_range)
        blocks = ranges.with_blocks(f"{ranges.cold} AND {steady} AND {changed}", {})
        mutations = looked_up({name: last_mutations(each) for name, each in records.items()})
        firsts = looked_up({name: first_blocks(each) for name, each in records.items()})
        unsure = [name for name, each in records.items() if not each.stamp or not each.blocks]
        # The mutation of a trim may rename the parts of other ranges too.
        is_mutated = "0" if ranges.trimmed_by_offset else f"_hp_last != {mutations}"
        return (
            f"SELECT groupArray(_hp_range), groupArrayIf(_hp_range, {is_mutated}), "
            f"groupArrayIf(_hp_range, _hp_first > {firsts}) FROM ({blocks}) "
            f"WHERE _hp_last != {mutations} OR _hp_first > {firsts} OR {among('_hp_range', unsure)}"
        )

    def _side_by_side(self, names: str, group: str, in_lake: str) -> str:
        """A SELECT of the counts and checksums of the hot rows and those lake rows, by group."""
        ranges = self.ranges
        row = f"{group} AS _hp_group, {self._hash} AS _hp_hash"
        return (
            "SELECT _hp_range, countIf(_hp_is_hot) AS _hp_hot, "
            "countIf(NOT _hp_is_hot) AS _hp_cold, sum(_hp_hash * _hp_is_hot) AS _hp_hot_sum, "
            "sum(_hp_hash * (NOT _hp_is_hot)) AS _hp_cold_sum FROM ("
            f"SELECT {ranges.hot_range} AS _hp_range, {row}, 1 AS _hp_is_hot "
            f"{ranges.hot_rows(names)} UNION ALL SELECT {ranges.lake_range}, {row}, 0 "
            f"{ranges.lake_rows(self.lake, names)} AND {in_lake}"
            ") GROUP BY _hp_range, _hp_group"
        )

    @property
    def _known(self) -> list[str]:
        """SELECTs of the conflicts that the ledger itself tells of."""
        records, found = self.ranges.ledger.ranges, []
        if disputed := [name for name, each in records.items() if each.is_disputed]:
            found.append(f"{listed(disputed)} WHERE has({self.ranges.survey.changed}, _hp_range)")
        if self.unmergeable:
            found.append(listed(self.unmergeable))
        return found

    @property
    def _crossing_a_trim(self) -> str:
        """A SELECT of the ranges that have got a late row while they are being trimmed.

        Where rows fold, it may have merged into one that is about to go. Only offsets tell.
        """
        ranges, trim = self.ranges, self.ranges.ledger.trim
        if not trim or not ranges.definition.merging.adds:
            return ""
        if (by_offset := FoldingTrim(ranges)).records:
            return by_offset.conflicts
        parts = [*trim.parts, *(part.name for part in trim.mutated)]
        verified = sorted({"_".join(name.split("_")[:3]) for name in parts})
        blocks = "extract(_part, '^[^_]+_[0-9]+_[0-9]+')"
        return (
            f"SELECT DISTINCT CAST({ranges.hot_range}, 'String') AS _hp_range "
            f"FROM {ranges.hot_table} WHERE {ranges.cold} "
            f"AND {among(ranges.hot_range, trim.ranges)} AND NOT {among(blocks, verified)}"
        )

    @property
    def _repeated(self) -> str:
        """A SELECT of the ranges whose hot rows equal trimmed ones, after a restore."""
        ranges, restored = self.ranges, self.ranges.survey.maybe_restored
        hot = f"{ranges.hot_rows(restored)} AND ({ranges.at_trimmed_times})"
        repeated = (
            f"SELECT DISTINCT {ranges.lake_range} AS _hp_range "
            f"{ranges.lake_rows(self.lake, restored)} AND NOT {ranges.mirror} "
            f"AND {ranges.near} AND {self._hash} IN (SELECT {self._hash} {hot})"
        )
        if not any(each.already_cold for each in ranges.records.values()):
            return repeated
        # Late rows that were carried over may equal trimmed ones too, and a mover has seen those.
        groups = self._side_by_side(restored, self._hash, ranges.near)
        beyond_the_record = (
            f"SELECT _hp_range FROM ({groups}) GROUP BY _hp_range "
            f"HAVING sum(least(_hp_hot, _hp_cold)) > {ranges.recorded_rows}"
        )
        return f"SELECT _hp_range FROM ({repeated}) WHERE _hp_range IN ({beyond_the_record})"

    @property
    def _restored_in_a_trim(self) -> str:
        """The same for the ranges of a trim by offset, any of whose rows may be trimmed already."""
        ranges, restored = self.ranges, self.ranges.survey.maybe_restored
        records = [ranges.records[n] for n in ranges.trimmed_by_offset if n in ranges.records]
        if not records:
            return ""
        later = ranges.hot_rows(restored, past(offsets_of(records), ranges.shard))
        return (
            f"SELECT DISTINCT {ranges.lake_range} AS _hp_range "
            f"{ranges.lake_rows(self.lake, restored)} AND {ranges.near} "
            f"AND {among(ranges.lake_range, ranges.trimmed_by_offset)} "
            f"AND {self._hash} IN (SELECT {self._hash} {later})"
        )

    @property
    def _hash(self) -> str:
        return row_hash(self.ranges.definition.columns)
