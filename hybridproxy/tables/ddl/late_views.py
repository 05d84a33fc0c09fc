"""The views that set the hot table's cold rows beside the lake's.

For a plain MergeTree, late rows are a further branch: the hot rows below the watermark, less the
mirror. For an engine that merges rows, they and the lake's rows of the same keys are merged.
Scalar subqueries find the ranges that differ from their records, so that no other is read twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.iceberg.ledger import SourceLedger
from hybridproxy.iceberg.storage import in_files
from hybridproxy.sql.quote import among, identifier, literal, negated
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.handover import MAX_REPEATED_ROWS, mirrored
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.validate.checksum import PARTS_STAMP, row_hash

_BUCKETS = 2**16


@dataclass(frozen=True)
class LateRows:
    """`lake` is a subquery of the typed rows and their `_path`; empty if there is no table yet."""

    definition: Definition
    segment: SegmentDefinition
    ledger: SourceLedger
    lake: str = ""

    @property
    def unmerged_files(self) -> list[str]:
        lists = (*(r.files for r in self.ledger.ranges.values()), *self.ledger.unmerged.values())
        return [file for files in lists for file in files if self.definition.merging.adds]

    @property
    def changed_ranges(self) -> str:
        """A SELECT of the ranges whose hot rows may not be the recorded ones, and their counts."""
        merges = bool(self.definition.merging.mode)
        known = [
            f"{name} {record.stamp if merges else record.rows}"
            for name, record in self.ledger.ranges.items()
            if self._is_current
        ]
        found = f"concat(_hp_range, ' ', {PARTS_STAMP if merges else 'toString(count())'})"
        return (
            f"SELECT {self._hot_range} AS _hp_range, count() AS _hp_rows FROM {self._hot} "
            f"WHERE {self._cold} GROUP BY _hp_range HAVING NOT {among(found, known)}"
        )

    def beside_the_lake(self) -> str:
        """A SELECT of the late rows of a plain MergeTree."""
        names, hashed = self.definition.merging.names, row_hash(self.definition.columns)
        hot = f"FROM {self._hot} WHERE {self._cold} AND {self._is_changed(self._hot_range)}"
        if not self.lake:
            return f"SELECT {names} FROM {self._hot} WHERE {self._cold}"
        recorded = self._is_recorded(self._hot_range)
        mirror = f"FROM {self.lake} WHERE {self._cold} AND {self._near} AND {self._mirror}"
        bucket = f"{hashed} % {_BUCKETS}"
        # Few rows differ as a rule, and only their buckets are compared row by row.
        buckets = (
            "SELECT groupArray(_hp_bucket) FROM (SELECT _hp_bucket FROM ("
            f"SELECT {bucket} AS _hp_bucket, {hashed} AS _hp_sum {hot} AND {recorded} UNION ALL "
            f"SELECT {bucket}, bitNot({hashed}) + 1 {mirror}"
            ") GROUP BY _hp_bucket HAVING sum(_hp_sum) != 0)"
        )
        differs = f"notEmpty(_hp_buckets) AND has(_hp_buckets, {bucket})"
        surplus = (
            f"SELECT * FROM (SELECT {names}, {self._hot_range} AS _hp_range, {hashed} AS _hp_hash, "
            f"row_number() OVER (PARTITION BY _hp_hash) AS _hp_copy {hot} AND {recorded} AND "
            f"{differs}) WHERE (_hp_hash, _hp_copy) NOT IN (SELECT {hashed} AS _hp_hash, "
            f"row_number() OVER (PARTITION BY _hp_hash) {mirror} AND {differs})"
        )
        rows = f"SELECT {names} {hot} AND NOT {recorded} UNION ALL SELECT {names} FROM ({surplus})"
        checks = [self._no_restore(hot), self._as_recorded(surplus)]
        return (
            f"WITH {self._scalars}, ({buckets}) AS _hp_buckets SELECT {names} FROM ({rows}) "
            f"WHERE {' AND '.join(filter(None, checks))}"
        )

    def merged(self, *, with_hot: bool) -> str:
        """A SELECT of the whole segment, for an engine that merges rows."""
        merging = self.definition.merging
        names, key, files = merging.names, merging.key, self.unmerged_files
        changed = f"{self._cold} AND {self._is_changed(self._hot_range)}"
        if not self.lake:
            return self._without_final(
                f"SELECT {names} {merging.stored_rows(self._hot, self._cold)}"
            )
        kept, newer = "1", []
        if with_hot and merging.adds:
            # A range's hot rows hold all that its mirror does, unless they are coming or going.
            discarded = [name for name, record in self.ledger.ranges.items() if record.discarded]
            moving = [*self.ledger.unsettled, *discarded]
            changed += f" AND NOT {among(self._hot_range, moving)}"
            range_id = self.ledger.partition_key
            stale = f"{self._is_changed(range_id)} AND NOT {among(range_id, moving)}"
            kept = f"NOT ({stale} AND {self._cold} AND {self._mirror})"
        lake = f"FROM {self.lake} WHERE {kept}"
        hot = merging.stored_rows(self._hot, changed)
        newer += [f"SELECT {key} {lake} AND {in_files(files)}"] * bool(files)
        newer += [f"SELECT {key} {hot}"] * with_hot
        touched = f"{key} IN ({' UNION ALL '.join(newer)})"
        if not files:
            touched = f"notEmpty(_hp_changed) AND {touched}"
        levels = [f"SELECT {names}, toUInt8({in_files(files)}) AS _hp_level {lake} AND {touched}"]
        levels += [f"SELECT {names}, toUInt8(2) {hot}"] * with_hot
        merged = merging.merged(" UNION ALL ".join(levels))
        rows = f"SELECT {names} {lake} AND NOT ({touched}) UNION ALL ({merged})"
        if not with_hot:
            return rows
        check = self._no_restore(hot) if merging.adds else "1"
        return self._without_final(
            f"WITH {self._scalars} SELECT {names} FROM ({rows}) WHERE {check}"
        )

    def _without_final(self, select: str) -> str:
        """The caller's `final` would hide the very rows and parts that tell of a change."""
        message = (
            f"{self.definition.name} cannot show late rows to an account that has both final = 1 "
            "and readonly = 1. Give it readonly = 2"
        )
        honoured = f"throwIf(getSetting('final'), {literal(message)}) = 0"
        return f"SELECT * FROM ({select}) WHERE {honoured} SETTINGS final = 0"

    @property
    def _hot(self) -> str:
        return self.definition.segments[0].table.sql

    @property
    def _cold(self) -> str:
        return f"({self.definition.predicates()[self.segment.name]})"

    @property
    def _is_current(self) -> bool:
        """False between a move of the watermark and the ledger's record of it."""
        return f"({self.ledger.predicate})" == self._cold

    @property
    def _hot_range(self) -> str:
        return "_partition_id" if self.ledger.by_partition else self.ledger.partition_key

    def _is_recorded(self, range_id: str) -> str:
        return among(range_id, self.ledger.ranges) if self._is_current else "1"

    @property
    def _mirror(self) -> str:
        recorded = mirrored(self.ledger.ranges, self.ledger.partition_key)
        gained = negated(self.ledger.predicate or "0")
        return recorded if self._is_current else f"({recorded} OR {gained})"

    def _is_changed(self, range_id: str) -> str:
        return f"notEmpty(_hp_changed) AND has(mapKeys(_hp_changed), {range_id})"

    @property
    def _time(self) -> str:
        """A column by which the lake's files can be skipped."""
        for column in self.definition.columns:
            kind = parse_type(column.type)
            ordered = kind.core.is_date or kind.core.is_time or kind.core.is_integer
            if ordered and not kind.nullable and column.name in columns_in(self._cold):
                return identifier(column.name)
        return ""

    @property
    def _scalars(self) -> str:
        changed = (
            "(SELECT mapFromArrays(groupArray(toString(_hp_range)), groupArray(_hp_rows)) "
            f"FROM ({self.changed_ranges})) AS _hp_changed"
        )
        if not (time := self._time):
            return changed
        hot = f"FROM {self._hot} WHERE {self._cold} AND {self._is_changed(self._hot_range)}"
        return f"{changed}, (SELECT min({time}), max({time}) {hot}) AS _hp_span"

    @property
    def _near(self) -> str:
        """True of the lake rows that a changed range's hot rows could equal."""
        span = f" AND {self._time} BETWEEN _hp_span.1 AND _hp_span.2" if self._time else ""
        return self._is_changed(self.ledger.partition_key) + span

    def _conflict(self, condition: str, what: str) -> str:
        name = self.definition.name
        message = f"{name} has a conflict: {what}. See: hybridproxy resolve {name}"
        return f"throwIf({condition}, {literal(message)}) = 0"

    def _no_restore(self, hot: str) -> str:
        hashed = row_hash(self.definition.columns)
        recorded = sum(record.rows for record in self.ledger.ranges.values())
        many = f"arraySum(mapValues(_hp_changed)) > {MAX_REPEATED_ROWS}"
        # Only the hot rows at times where the lake has trimmed ones are looked for.
        trimmed = f"FROM {self.lake} WHERE {many} AND {self._near} AND NOT {self._mirror}"
        ours = f"SELECT {hashed} {hot} AND {many}"
        if recorded:
            since = [f"({r.since})" for r in self.ledger.ranges.values() if r.since]
            cold = [f"NOT {among(self._hot_range, self.ledger.ranges)}", *dict.fromkeys(since)]
            ours += f" AND ({' OR '.join(cold)})"
        repeated = f"(SELECT uniqExact({hashed}) {trimmed} AND {hashed} IN ({ours}))"
        what = "the hot table repeats rows that were trimmed, as after a restore"
        return self._conflict(f"{repeated} > {MAX_REPEATED_ROWS}", what)

    def _as_recorded(self, surplus: str) -> str:
        """Late rows add to the recorded ones. Rows that took others' place are not late."""
        steady = {
            name: record.rows
            for name, record in self.ledger.ranges.items()
            if name not in self.ledger.unsettled
        }
        if not steady or not self._is_current:
            return ""
        recorded = f"map({', '.join(f'{literal(name)}, {rows}' for name, rows in steady.items())})"
        # Inserts since the count only raise `_hp_late`, so the count is taken again after it.
        late = f"SELECT _hp_range, count() AS _hp_late FROM ({surplus}) GROUP BY _hp_range"
        over = (
            f"(SELECT groupArray((toString(_hp_range), _hp_late)) FROM ({late}) "
            f"WHERE {among('_hp_range', steady)})"
        )
        counts = (
            f"(SELECT mapFromArrays(groupArray(toString(_hp_range)), groupArray(_hp_rows)) FROM "
            f"(SELECT {self._hot_range} AS _hp_range, count() AS _hp_rows FROM {self._hot} "
            f"WHERE {self._cold} AND notEmpty({over}) GROUP BY _hp_range))"
        )
        excess = f"arrayExists(each -> each.2 + {recorded}[each.1] > {counts}[each.1], {over})"
        return self._conflict(excess, "exported rows were changed on one side")
