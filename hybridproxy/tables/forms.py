"""The forms of a table that shows late rows: the ways in which a plan can read it. It does no I/O.

The late views are always right, but they find out anew in each query which rows are late, at many
times the cost of the rest. The simpler forms leave that to a side query.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from hybridproxy.model import Form, HybridTable, Segment, TableName, digest
from hybridproxy.sql.quote import negated
from hybridproxy.tables.merging import USUAL_SETTINGS, Merging, without_final

MAX_LATE_KEYS = 2000  # a statement lists their hashes


class KeyedRows(BaseModel):
    """What it takes, where rows merge, to find the keys that have late rows."""

    model_config = ConfigDict(frozen=True)

    late: str  # true of the hot rows whose keys are looked up in the lake
    period: str  # a number that all rows of a key share, and by which the lake's files are skipped
    # Where rows fold, the hot table serves a changed range in handover by itself.
    range_hash: str = ""
    changed: str = ""  # a query of those ranges' names and hashes
    already_cold: dict[str, str] = {}  # as in their records


class AppendedRows(BaseModel):
    """How a plan can read late rows from the first segment's own table."""

    model_config = ConfigDict(frozen=True)

    where: str  # as `Segment.restriction`
    unless: str  # these two as in `Form`
    parts: str = ""
    late_parts: str = ""  # a like query, of the other parts that hold cold rows
    others: tuple[str, ...] = ()  # queries that give a row if another feeder may have late ones
    keyed: KeyedRows | None = None


class LateLake(NamedTuple):
    """An Iceberg segment that shows late rows."""

    name: str
    view: TableName
    has_late_rows: str  # a query
    appended: AppendedRows | None


class LateKeys(NamedTuple):
    """The hashes of the keys, and of the ranges, that the lake alone does not serve."""

    new: Sequence[int] = ()  # the lake has no row of them
    shared: Sequence[int] = ()  # it has, and the late rows change that
    ranges: Mapping[str, int] = {}  # by name


@dataclass(frozen=True, kw_only=True)
class KeyedForm(Form):
    """Of a table that merges rows. Its `table` is right once `with_keys` has added the late ones.

    lake WHERE key NOT IN (7, 9)  UNION ALL  what the rows of the keys 7 and 9 merge into
    """

    lake: Segment
    merging: Merging
    keyed: KeyedRows
    restriction: str  # on the hot rows that it serves
    found_in: list[str] | None = None  # the answer to `parts` for which it is right

    @property
    def late_keys(self) -> str:
        """A query of the late rows' key hashes and periods. It stops once they are too many."""
        items = f"{self.merging.key_hash}, {self.keyed.period}"
        return f"SELECT DISTINCT {items} {self._late_rows} LIMIT {MAX_LATE_KEYS + 1}"

    def look_up(self, hashes: Sequence[int], periods: Sequence[int]) -> str:
        """A query of a row for each hash: how many keys have it, whether the lake has a row of it,
        and whether a late row is its newest."""
        merging, wanted = self.merging, self._has_key(hashes)
        items = (
            f"{merging.key_hash} AS _hp_hash, {merging.key} AS _hp_key, "
            f"{merging.version} AS _hp_version"
        )
        return (
            "SELECT _hp_hash, uniqExact(_hp_key), min(_hp_is_late) = 0, "
            "argMax(_hp_is_late, (_hp_version, _hp_is_late)) FROM ("
            f"SELECT {items}, 0 AS _hp_is_late {self._lake_rows(hashes, periods)} UNION ALL "
            f"SELECT {items}, 1 {self._late_rows} AND {wanted}) GROUP BY _hp_hash"
        )

    def with_keys(self, keys: LateKeys, periods: Sequence[int], parts: list[str]) -> KeyedForm:
        """`keys` were found while the hot table's cold rows lay in `parts`, or later."""
        hot, lake, adds = self.table.segments[0], self.lake, self.merging.adds
        whole = self._whole_ranges(keys.ranges)
        # A late version is the whole answer for its key, but a late addend is not.
        from_hot = keys.new if adds else [*keys.new, *keys.shared]
        # The same parts give the same rows. The replicas of a shard may differ in theirs.
        stamp = digest(self.table.revision, parts) if adds and not hot.distributed else ""
        further = []
        if served := _either(whole, self._has_key(from_hot) if from_hot else ""):
            restriction = _both(self.restriction, served)
            further.append(replace(_late_segment(hot, lake, restriction), stamp=stamp))
        if adds and keys.shared:
            rows = self._merged_rows(keys.shared, periods)
            merged = replace(lake, name=f"{lake.name}-merged", rows=rows, stamp=stamp)
            further.append(_apart_from_its_snapshot(merged))
        hidden = _either(whole, self._has_key(keys.shared) if keys.shared else "")
        rest = replace(lake, restriction=f"NOT ({hidden})" if hidden else "")
        segments = (*(rest if each is lake else each for each in self.table.segments), *further)
        revision = f"{self.table.revision}-{digest(keys, periods, stamp)}"
        table = replace(self.table, segments=segments, revision=revision)
        return replace(self, table=table, found_in=parts)

    @property
    def _late_rows(self) -> str:
        """FROM and WHERE."""
        hot = self.table.segments[0].relation.sql
        return f"FROM {hot} WHERE {_both(self.lake.where, self.restriction, self.keyed.late)}"

    def _lake_rows(self, hashes: Sequence[int], periods: Sequence[int]) -> str:
        near = f"{self.keyed.period} BETWEEN {min(periods)} AND {max(periods)}"
        where = _both(near, self._has_key(hashes), self.lake.where)
        return f"FROM {self.lake.relation.sql} WHERE {where}"

    def _has_key(self, hashes: Iterable[int]) -> str:
        return _is_among(self.merging.key_hash, hashes)

    def _whole_ranges(self, ranges: Mapping[str, int]) -> str:
        """True of those ranges' rows that have not been trimmed yet."""
        by_since = defaultdict(list)
        for name, hashed in ranges.items():
            by_since[self.keyed.already_cold.get(name)].append(hashed)
        terms = (
            _both(_is_among(self.keyed.range_hash, hashes), negated(since) if since else "")
            for since, hashes in by_since.items()
        )
        return _either(*terms)

    def _merged_rows(self, hashes: Sequence[int], periods: Sequence[int]) -> str:
        """A subquery of what the lake's rows of those keys merge into with the late ones."""
        merging, hot = self.merging, self.table.segments[0].relation.sql
        late = _both(self.lake.where, self.restriction, self._has_key(hashes))
        levels = (
            f"SELECT {merging.names}, toUInt8(0) AS _hp_level {self._lake_rows(hashes, periods)} "
            f"UNION ALL SELECT {merging.names}, toUInt8(1) {merging.stored_rows(hot, late)}"
        )
        select = f"SELECT * FROM ({merging.merged(levels)}) SETTINGS {USUAL_SETTINGS}"
        return f"({merging.as_final_has_it(without_final(select, self.table.name))})"


def with_forms(table: HybridTable, lakes: Sequence[LateLake], merging: Merging) -> HybridTable:
    """The table as the late views have it, with its simpler forms. `table` shows no late row."""
    questions = [lake.has_late_rows for lake in lakes]
    first = next((lake for lake in lakes if lake.appended), None)
    if not first or not (appended := first.appended):
        return _with_late_views(table, lakes, merging, [Form(table, _any_of(questions))])

    others = [*appended.others, *(lake.has_late_rows for lake in lakes if lake is not first)]
    unless, parts = _any_of([appended.unless, *others]), appended.parts
    if parts and others:  # a part that no table has, so that `unless` is asked anew
        parts = f"SELECT _hp_part FROM ({parts}) UNION ALL SELECT '' FROM ({_any_of(others)})"
    cold_parts = ""
    if appended.late_parts:
        cold_parts = f"SELECT _hp_part FROM ({parts}) UNION ALL {appended.late_parts}"
    simplest = Form(table, _any_of(questions), cold_parts)
    is_trimmed = not appended.where and not appended.keyed
    if is_trimmed and len(table.segments) == 2 and not table.allow_gaps:
        hot, cold = table.segments
        alone = replace(table, segments=(replace(hot, is_alone=True), cold))
        simplest = replace(simplest, table=alone)

    lake = next(each for each in table.segments if each.name == first.name)
    shown = replace(table, revision=f"{table.revision}-appended", simpler=(simplest,))
    if keyed := appended.keyed:
        form: Form = KeyedForm(
            shown,
            unless,
            parts,
            lake=lake,
            merging=merging,
            keyed=keyed,
            restriction=appended.where,
        )
    else:
        late = _late_segment(table.segments[0], lake, appended.where)
        form = Form(replace(shown, segments=(*table.segments, late)), unless, parts)
    return _with_late_views(table, lakes, merging, [simplest, form])


def _with_late_views(
    table: HybridTable, lakes: Sequence[LateLake], merging: Merging, forms: Sequence[Form]
) -> HybridTable:
    """A late view is a further segment or, where rows merge, stands for the whole lake."""
    views = {lake.name: lake.view for lake in lakes}
    own, further = [], []
    for segment in table.segments:
        if segment.name not in views:
            own.append(segment)
            continue
        late = _apart_from_its_snapshot(replace(segment, relation=views[segment.name]))
        if merging.mode:
            own.append(late)
        else:
            own.append(segment)
            further.append(replace(late, name=f"{segment.name}-late"))
    revision = f"{table.revision}-late"
    return replace(table, segments=(*own, *further), revision=revision, simpler=tuple(forms))


def _late_segment(hot: Segment, lake: Segment, restriction: str) -> Segment:
    name = f"{lake.name}-late"
    return replace(hot, name=name, where=lake.where, late=True, restriction=restriction)


def _apart_from_its_snapshot(segment: Segment) -> Segment:
    return replace(segment, late=True, stored={}, derived_tables=())


def _is_among(expression: str, numbers: Iterable[int]) -> str:
    return f"{expression} IN ({', '.join(map(str, sorted(numbers)))})"


def _both(*conditions: str) -> str:
    return " AND ".join(f"({each})" for each in conditions if each)


def _either(*conditions: str) -> str:
    return " OR ".join(f"({each})" for each in conditions if each)


def _any_of(questions: Sequence[str]) -> str:
    """A query that gives a row if one of these does. Empty ones never do."""
    asked = [each for each in questions if each]
    if len(asked) == 1:
        return asked[0]
    return " UNION ALL ".join(f"SELECT 1 FROM ({each})" for each in asked)
