"""The views that set the hot table's cold rows beside the lake's.

For a plain MergeTree, late rows are a further branch: the hot rows below the watermark that lie
past their range's offsets or, without those, that its mirror lacks.
For an engine that merges rows, they and the lake's rows of the same keys are merged.
Only the ranges that differ from their records are compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.iceberg.storage import in_files
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.ddl.changed_ranges import APPENDED, CHANGED, COMPARED, ChangedRanges, is_in
from hybridproxy.tables.ddl.folding_trim import FoldingTrim
from hybridproxy.tables.ddl.range_conflicts import RangeConflicts
from hybridproxy.tables.validate.checksum import row_hash

_BUCKETS = 2**16
# With a caller's other values the view would fail, as it does if `readonly` forbids these.
_USUAL_SETTINGS = (
    "empty_result_for_aggregation_by_empty_set = 0, aggregate_functions_null_for_empty = 0, "
    "enable_global_with_statement = 1"
)


@dataclass(frozen=True)
class LateRows:
    ranges: ChangedRanges
    lake: str = ""  # a subquery of the typed rows and their `_path`; empty if there is no table yet
    unmergeable: Sequence[str] = ()  # ranges whose carried rows another engine has rewritten

    @property
    def unmerged_files(self) -> list[str]:
        """Those whose rows are still to be merged into the older rows of their keys."""
        ledger = self.ranges.ledger
        if not self.ranges.definition.merging.adds:
            return []
        lists = [*(record.files for record in ledger.ranges.values()), *ledger.unmerged.values()]
        return [file for files in lists for file in files]

    @property
    def are_waiting(self) -> str:
        """A query that gives a row unless the lake alone has the segment's rows."""
        return "SELECT 1" if self.unmergeable else self.ranges.any_changed

    def beside_the_lake(self) -> str:
        """A SELECT of the late rows of a plain MergeTree."""
        ranges = self.ranges
        names = ranges.definition.merging.names
        if not self.lake:
            return f"SELECT {names} FROM {ranges.hot_table} WHERE {ranges.cold}"
        hot, has_record = ranges.hot_rows(CHANGED), ranges.has_record(ranges.hot_range)
        branches = [f"SELECT {names} {hot} AND NOT {has_record}"]
        if ranges.is_current and not ranges.ledger.ranges:
            return self._checked([], branches, "")
        if ranges.offsets:
            late = f"{ranges.hot_rows(APPENDED)} AND {ranges.past_offsets}"
            branches.append(f"SELECT {names} {late}")
        hashed = row_hash(ranges.definition.columns)
        differing, differs = "_hp_differences.1", is_in("_hp_differences.2", self._bucket)
        copy = f"{hashed} AS _hp_hash, row_number() OVER (PARTITION BY _hp_hash) AS _hp_copy"
        branches.append(
            f"SELECT {names} FROM (SELECT {names}, {copy} {ranges.hot_rows(differing)} "
            f"AND {differs}) WHERE (_hp_hash, _hp_copy) NOT IN "
            f"(SELECT {copy} {self._mirror_of(differing)} AND {differs})"
        )
        scalar = f"({self._differences}) AS _hp_differences"
        return self._checked([scalar], branches, self._conflicts.changed_rows(differing, differs))

    @property
    def _bucket(self) -> str:
        return f"{row_hash(self.ranges.definition.columns)} % {_BUCKETS}"

    def _mirror_of(self, names: str) -> str:
        ranges = self.ranges
        return f"{ranges.lake_rows(self.lake, names)} AND {ranges.near} AND {ranges.mirror}"

    @property
    def _differences(self) -> str:
        """Two arrays: the ranges in handover whose rows have changed, and the buckets that differ.

        Few rows differ as a rule, and only their buckets are compared row by row.
        """
        ranges, hashed = self.ranges, row_hash(self.ranges.definition.columns)
        rows = (
            f"SELECT {ranges.hot_range} AS _hp_range, {hashed} AS _hp_hash, 1 AS _hp_is_hot "
            f"{ranges.hot_rows(COMPARED)} AND {ranges.has_record(ranges.hot_range)} UNION ALL "
            f"SELECT {ranges.lake_range}, {hashed}, 0 {self._mirror_of(COMPARED)}"
        )
        buckets = (
            f"SELECT _hp_range, _hp_hash % {_BUCKETS} AS _hp_bucket, "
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
        ranges, merging = self.ranges, self.ranges.definition.merging
        names, key, files = merging.names, merging.key, self.unmerged_files
        if not self.lake:
            stored = merging.stored_rows(ranges.hot_table, ranges.cold)
            return self._without_final(f"SELECT {names} {stored}")
        hot, lake = ranges.hot_rows(CHANGED), f"FROM {self.lake} WHERE 1"
        if with_hot and merging.adds:
            hot, stale = self._folded_sides()
            lake += f" AND NOT ({stale})"
        newer = []
        if files:
            newer.append(f"SELECT {key} {lake} AND {in_files(files)}")
        if with_hot:
            newer.append(f"SELECT {key} {hot}")
        touched = f"{key} IN ({' UNION ALL '.join(newer)})"
        if not files:
            touched = f"notEmpty({CHANGED}) AND {touched}"
        levels = [f"SELECT {names}, toUInt8({in_files(files)}) AS _hp_level {lake} AND {touched}"]
        if with_hot:
            levels.append(f"SELECT {names}, toUInt8(2) {hot}")
        merged = merging.merged(" UNION ALL ".join(levels))
        branches = [f"SELECT {names} {lake} AND NOT ({touched})", f"({merged})"]
        if not with_hot:
            return " UNION ALL ".join(branches)
        trim = FoldingTrim(ranges)
        scalars = [trim.scalar] if trim.records else []
        return self._without_final(self._checked(scalars, branches, self._conflicts.changed_keys))

    def _folded_sides(self) -> tuple[str, str]:
        """FROM and WHERE for the hot rows to serve, and what is true of the lake rows they replace.

        A range's hot rows hold all that its mirror does, unless they are coming or going.
        """
        ranges, trim = self.ranges, FoldingTrim(self.ranges)
        discarded = [name for name, record in ranges.ledger.ranges.items() if record.discarded]
        in_lake = [*ranges.ledger.in_transit, *discarded]
        hidden = [name for name in in_lake if name not in trim.records]
        hot = ranges.hot_rows(CHANGED, trim.served_parts)
        is_hot = (
            f"(NOT {among(ranges.lake_range, in_lake)} OR {trim.is_crossed(ranges.lake_range)})"
        )
        stale = [is_in(CHANGED, ranges.lake_range), is_hot, ranges.cold, ranges.mirror]
        return f"{hot} AND NOT {among(ranges.hot_range, hidden)}", " AND ".join(stale)

    @property
    def _conflicts(self) -> RangeConflicts:
        return RangeConflicts(self.ranges, self.lake, self.unmergeable)

    def _checked(self, scalars: list[str], branches: list[str], changed_on_one_side: str) -> str:
        if failing := self._conflicts.failing_branch(changed_on_one_side):
            branches = [*branches, failing]
        return (
            f"WITH {', '.join([self.ranges.scalar, *scalars])} "
            f"SELECT {self.ranges.definition.merging.names} FROM ({' UNION ALL '.join(branches)}) "
            f"SETTINGS {_USUAL_SETTINGS}"
        )

    def _without_final(self, select: str) -> str:
        """The caller's `final` would hide the very rows and parts that tell of a change."""
        message = (
            f"{self.ranges.definition.name} cannot show late rows to an account that has both "
            "final = 1 and readonly = 1. Give it readonly = 2"
        )
        honoured = f"throwIf(getSetting('final'), {literal(message)}) = 0"
        return f"SELECT * FROM ({select}) WHERE {honoured} SETTINGS final = 0"
