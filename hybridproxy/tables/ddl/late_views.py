"""The views that set the cold rows of hot tables beside the lake's.

For a plain MergeTree, late rows are a further branch: the hot rows below the watermark that lie
past their range's offsets or, without those, that its mirror lacks.
For an engine that merges rows, they and the lake's rows of the same keys are merged.
Only the ranges that differ from their records are compared.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hybridproxy.iceberg.storage import in_files
from hybridproxy.sql.quote import among
from hybridproxy.tables.ddl.changed_ranges import ChangedRanges, is_in
from hybridproxy.tables.ddl.folding_trim import FoldingTrim
from hybridproxy.tables.ddl.range_conflicts import RangeConflicts
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.feeders import can_show_late_rows
from hybridproxy.tables.merging import USUAL_SETTINGS, without_final
from hybridproxy.tables.validate.checksum import row_hash

_ROW_BUCKETS = 2**16
_KEY_BUCKETS = 2**20


@dataclass(frozen=True)
class LateRows:
    definition: Definition
    feeders: Sequence[ChangedRanges]  # in the order of their segments
    lake: str = ""  # a subquery of the typed rows and their `_path`; empty if there is no table yet
    paths: Collection[str] = ()  # of its files
    hides_mirrors: bool = False  # `lake` leaves out the copies of some hot rows

    @property
    def shown(self) -> list[ChangedRanges]:
        return [each for each in self.feeders if can_show_late_rows(self.definition, each.feeder)]

    @property
    def unmerged_files(self) -> list[str]:
        """Those whose rows are still to be merged into the older rows of their keys."""
        files: list[str] = []
        if self.definition.merging.adds:
            for ledger in (each.ledger for each in self.feeders):
                files += [file for record in ledger.ranges.values() for file in record.files]
                files += [file for carried in ledger.unmerged.values() for file in carried]
        return files

    @property
    def are_waiting(self) -> str:
        """A query that gives a row unless the lake alone has the segment's rows."""
        if any(self._conflicts(ranges).unmergeable for ranges in self.shown):
            return "SELECT 1"
        queries = [ranges.any_changed for ranges in self.shown]
        queries += filter(None, (FoldingTrim(ranges).cancelled for ranges in self.shown))
        if len(queries) == 1:
            return queries[0]
        return " UNION ALL ".join(f"SELECT 1 FROM ({query})" for query in queries)

    def lake_alone(self) -> str:
        """A SELECT of what the lake serves, where that is not simply the rows of its files."""
        if self.unmerged_files:
            return self.merged(with_hot=False)
        return f"SELECT {self.definition.merging.names} FROM {self.lake}"

    def beside_the_lake(self) -> str:
        """A SELECT of the late rows of a plain MergeTree."""
        selects = [self._late_rows_of(ranges) for ranges in self.shown]
        return selects[0] if len(selects) == 1 else " UNION ALL ".join(f"({s})" for s in selects)

    def _late_rows_of(self, ranges: ChangedRanges) -> str:
        names, survey = self.definition.merging.names, ranges.survey
        if not self.lake:
            return f"SELECT {names} FROM {ranges.hot_table} WHERE {ranges.cold}"
        hot, has_record = ranges.hot_rows(survey.changed), ranges.has_record(ranges.hot_range)
        branches, conflicts = (
            [f"SELECT {names} {hot} AND NOT {has_record}"],
            self._conflicts(ranges),
        )
        if ranges.is_current and not ranges.ledger.ranges:
            return self._union([ranges.scalar], [*branches, conflicts.failing_branch("")])
        if ranges.offsets:
            late = f"{ranges.hot_rows(survey.appended)} AND {ranges.past_offsets}"
            branches.append(f"SELECT {names} {late}")
        hashed = row_hash(self.definition.columns)
        differing = "_hp_differences.1"
        differs = is_in("_hp_differences.2", f"{hashed} % {_ROW_BUCKETS}")
        copy = f"{hashed} AS _hp_hash, row_number() OVER (PARTITION BY _hp_hash) AS _hp_copy"
        # A trim that is undone may attach parts after the survey. Their mirror is not `near`.
        surveyed = f"{ranges.hot_rows(differing)} AND {ranges.near}"
        branches.append(
            f"SELECT {names} FROM (SELECT {names}, {copy} {surveyed} "
            f"AND {differs}) WHERE (_hp_hash, _hp_copy) NOT IN "
            f"(SELECT {copy} {self._mirror_of(ranges, differing)} AND {differs})"
        )
        branches.append(conflicts.failing_branch(conflicts.changed_rows(differing, differs)))
        differences = f"({self._differences(ranges)}) AS _hp_differences"
        return self._union([ranges.scalar, differences], branches)

    def _mirror_of(self, ranges: ChangedRanges, names: str) -> str:
        return f"{ranges.lake_rows(self.lake, names)} AND {ranges.near} AND {ranges.mirror}"

    def _differences(self, ranges: ChangedRanges) -> str:
        """Two arrays: the ranges in handover whose rows have changed, and the buckets that differ.

        Few rows differ as a rule, and only their buckets are compared row by row.
        """
        hashed, compared = row_hash(self.definition.columns), ranges.survey.compared
        rows = (
            f"SELECT {ranges.hot_range} AS _hp_range, {hashed} AS _hp_hash, 1 AS _hp_is_hot "
            f"{ranges.hot_rows(compared)} AND {ranges.has_record(ranges.hot_range)} UNION ALL "
            f"SELECT {ranges.lake_range}, {hashed}, 0 {self._mirror_of(ranges, compared)}"
        )
        buckets = (
            f"SELECT _hp_range, _hp_hash % {_ROW_BUCKETS} AS _hp_bucket, "
            "countIf(_hp_is_hot) AS _hp_hot, sum(_hp_hash * _hp_is_hot) AS _hp_hot_sum, "
            f"sum(_hp_hash * (NOT _hp_is_hot)) AS _hp_cold_sum FROM ({rows}) "
            "GROUP BY _hp_range, _hp_bucket"
        )
        changed = (
            "SELECT _hp_range, groupArrayIf(_hp_bucket, _hp_hot_sum != _hp_cold_sum) "
            f"AS _hp_buckets FROM ({buckets}) GROUP BY _hp_range "
            f"HAVING NOT {ranges.is_as_recorded('sum(_hp_hot)', 'sum(_hp_hot_sum)')}"
        )
        return f"SELECT groupArray(_hp_range), groupUniqArrayArray(_hp_buckets) FROM ({changed})"

    def merged(self, *, with_hot: bool) -> str:
        """A SELECT of the whole segment, for an engine that merges rows."""
        merging = self.definition.merging
        if not self.lake:
            stored = (merging.stored_rows(each.hot_table, each.cold) for each in self.shown)
            rows = " UNION ALL ".join(f"SELECT {merging.names} {s}" for s in stored)
            return without_final(rows, self.definition.name)
        if not with_hot:
            return " UNION ALL ".join(self._merging(f"FROM {self.lake} WHERE 1", [], []))
        lake, scalars, touched, newer, failing = f"FROM {self.lake} WHERE 1", [], [], [], []
        bucket = f"cityHash64({merging.key}) % {_KEY_BUCKETS}"
        for ranges in reversed(self.shown):  # the first segment has the newest rows
            scalars.append(ranges.scalar)
            if (trim := FoldingTrim(ranges)).records:
                scalars.append(trim.scalar)
            hot = ranges.hot_rows(ranges.survey.changed)
            if merging.adds:
                hot, stale = _folded_sides(trim)
                lake += f" AND NOT ({stale})"
            # Each branch must part the keys alike, though rows arrive between their reads.
            keys = f"{ranges.survey.name}_keys"
            scalars.append(f"(SELECT groupUniqArray(toUInt32({bucket})) {hot}) AS {keys}")
            has_key = f"{bucket} IN (SELECT arrayJoin({keys}))"
            touched.append(f"({_may_share_keys(ranges)} AND {has_key})")
            newer.append(f"FROM (SELECT {merging.names} {hot}) WHERE {has_key}")
            conflicts = self._conflicts(ranges)
            failing.append(conflicts.failing_branch(conflicts.changed_keys))
        branches = [*self._merging(lake, touched, newer), *failing]
        return without_final(self._union(scalars, branches), self.definition.name)

    def _merging(self, lake: str, touched: Sequence[str], newer: Sequence[str]) -> list[str]:
        """Two SELECTs: the lake's rows that no newer row touches, and the others merged with those.

        `lake` and each of `newer` are a FROM and a WHERE. Carried rows count as newer too.
        """
        merging, carried = self.definition.merging, in_files(self.unmerged_files)
        names, key = merging.names, merging.key
        if self.unmerged_files:
            touched = [*touched, f"{key} IN (SELECT {key} {lake} AND {carried})"]
        is_touched = f"({' OR '.join(touched)})"
        levels = [f"SELECT {names}, toUInt8({carried}) AS _hp_level {lake} AND {is_touched}"]
        for level, rows in enumerate(newer, start=2):
            levels.append(f"SELECT {names}, toUInt8({level}) {rows}")
        merged = merging.merged(" UNION ALL ".join(levels))
        return [f"SELECT {names} {lake} AND NOT {is_touched}", f"({merged})"]

    def _conflicts(self, ranges: ChangedRanges) -> RangeConflicts:
        waiting = ranges.ledger.unmerged
        lost = [name for name, files in waiting.items() if any(f not in self.paths for f in files)]
        return RangeConflicts(ranges, self.lake, lost)

    def _union(self, scalars: Sequence[str], branches: Sequence[str]) -> str:
        """Of those branches that are not empty."""
        return (
            f"WITH {', '.join(scalars)} SELECT {self.definition.merging.names} "
            f"FROM ({' UNION ALL '.join(filter(None, branches))}) SETTINGS {USUAL_SETTINGS}"
        )


def _may_share_keys(ranges: ChangedRanges) -> str:
    """True of the lake rows whose keys may be among the changed ranges' hot ones."""
    if not ranges.ledger.predicate:  # no mover has cut ranges so that each key lies in one
        return f"notEmpty({ranges.survey.changed})"
    return is_in(ranges.survey.changed, ranges.lake_range)


def _folded_sides(trim: FoldingTrim) -> tuple[str, str]:
    """FROM and WHERE for the hot rows to serve, and what is true of the lake rows they replace.

    A range's hot rows hold all that its mirror does, unless they are coming or going.
    """
    ranges, changed = trim.ranges, trim.ranges.survey.changed
    discarded = [name for name, record in ranges.ledger.ranges.items() if record.discarded]
    in_lake = [*ranges.ledger.in_transit, *discarded]
    hidden = [name for name in in_lake if name not in trim.records]
    hot = ranges.hot_rows(changed, trim.served_parts)
    is_hot = f"(NOT {among(ranges.lake_range, in_lake)} OR {trim.is_crossed(ranges.lake_range)})"
    stale = [is_in(changed, ranges.lake_range), is_hot, ranges.cold, ranges.mirror]
    return f"{hot} AND NOT {among(ranges.hot_range, hidden)}", " AND ".join(stale)
