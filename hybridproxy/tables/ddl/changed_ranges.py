"""SQL by which a view finds the ranges whose hot rows may not be those that the ledger records.

It goes by counts and the names of parts, and reads only the watermark's column. ClickHouse runs
the scalar subquery once, but analyses it for each SELECT that names it, so it must stay small.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hybridproxy.ledger.ranges import offsets_of
from hybridproxy.ledger.state import RangeRecord, SourceLedger
from hybridproxy.sql.quote import among, identifier, literal, negated
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.handover import FIRST_BLOCK, LAST_MUTATION, mirrored
from hybridproxy.tables.offsets import past, shard_sql, up_to
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.validate.checksum import PARTS_STAMP
from hybridproxy.tables.witness.attachments import may_be_restored


class Survey:
    """The expressions for what `ChangedRanges.scalar` finds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.changed = f"{name}.1"  # an array of the ranges' names
        self.maybe_restored = f"{name}.2"  # those of them in which a row that repeats is a conflict
        self.times = f"{name}.3 AND {name}.4"
        self.time_keys = f"{name}.5 AND {name}.6"
        self.appended = f"{name}.7"  # those whose late rows are the ones past their offsets
        self.compared = f"{name}.8"  # the others, whose rows must be set against the lake's


def listed(names: Iterable[str]) -> str:
    """A SELECT of these ranges."""
    return f"SELECT arrayJoin([{', '.join(map(literal, names))}]) AS _hp_range"


def looked_up(values: Mapping[str, int]) -> str:
    """The value for `_hp_range`, or 0. None may be negative."""
    if not values:
        return "0"
    names, numbers = ", ".join(map(literal, values)), ", ".join(map(str, values.values()))
    return f"transform(_hp_range, [{names}], [{numbers}], toUInt64(0))"


def first_blocks(record: RangeRecord) -> int:
    """Summed over shards and partitions. It outlasts merges, and grows when a part is lost."""
    return sum(block for block, _ in record.blocks.values())


def last_mutations(record: RangeRecord) -> int:
    """Summed over shards and partitions. It outlasts merges, and grows with each mutation."""
    return sum(mutation for _, mutation in record.blocks.values())


def _fingerprints(records: Mapping[str, RangeRecord]) -> list[str]:
    return [
        f"{name} {record.rows} {first_blocks(record)} {last_mutations(record)}"
        for name, record in records.items()
    ]


@dataclass(frozen=True)
class ChangedRanges:
    definition: Definition
    segment: SegmentDefinition  # the lake's
    feeder: SegmentDefinition
    ledger: SourceLedger
    deleting: bool = False  # a delete may have reached the hot rows, and not yet their copies
    predicate: str = ""  # in place of the segment's own

    @property
    def hot_table(self) -> str:
        return self.feeder.table.sql

    @cached_property
    def survey(self) -> Survey:
        return Survey(f"_hp_survey{self.definition.index(self.feeder) or ''}")

    @property
    def may_be_restored(self) -> bool:
        """Only the first segment's table has witnesses."""
        is_witnessed = self.feeder.name == self.definition.segments[0].name
        return not is_witnessed or may_be_restored(self.definition, self.ledger)

    @cached_property
    def cold(self) -> str:
        """True of the rows below the watermark, in the ranges that queries may need."""
        if not self.definition.exports_ahead:
            return self._exported
        served = self.definition.as_served.predicates()[self.segment.name]
        range_id = self.definition.merging.in_server_zone(self.lake_range)
        return f"({self._exported} AND (({served}) OR {among(range_id, self.ledger.ranges)}))"

    @property
    def _exported(self) -> str:
        return f"({self.predicate or self.definition.predicates()[self.segment.name]})"

    @property
    def is_current(self) -> bool:
        """False between a move of the watermark and the ledger's record of it."""
        return f"({self.ledger.predicate})" == self._exported

    @cached_property
    def hot_range(self) -> str:
        if self.ledger.by_partition:
            return "_partition_id"
        return self.definition.merging.in_server_zone(self.ledger.partition_key)

    @property
    def lake_range(self) -> str:
        return self.ledger.partition_key

    @cached_property
    def mirror(self) -> str:
        """True of the lake rows that the hot table should hold too."""
        in_records = mirrored(self.ledger.ranges, self.lake_range)
        gained = negated(self.ledger.predicate or "0")
        return in_records if self.is_current else f"({in_records} OR {gained})"

    @cached_property
    def records(self) -> dict[str, RangeRecord]:
        """Those that tell which hot rows the lake has."""
        if not self.is_current:
            return {}
        return {n: r for n, r in self.ledger.ranges.items() if not r.is_disputed}

    @cached_property
    def steady(self) -> list[str]:
        """The ranges whose recorded rows must all be in the hot table."""
        if self.deleting:
            return []
        moving = set(self.ledger.in_transit)
        return [n for n, record in self.records.items() if record.rows and n not in moving]

    @property
    def trimmed_by_offset(self) -> list[str]:
        """The ranges of such a trim, which may have lost any of their recorded rows by now."""
        trim = self.ledger.trim
        return trim.ranges if trim and trim.by_offset else []

    @property
    def recorded_rows(self) -> str:
        return looked_up({name: record.rows for name, record in self.records.items()})

    def is_as_recorded(self, rows: str, checksum: str) -> str:
        """Whether `_hp_range` has that count and checksum in its record."""
        held = (f"{name} {each.rows} {each.checksum}" for name, each in self.records.items())
        return among(f"concat(_hp_range, ' ', {rows}, ' ', {checksum})", held)

    def has_record(self, range_id: str) -> str:
        return among(range_id, self.ledger.ranges) if self.is_current else "1"

    def hot_rows(self, names: str, parts: str = "") -> str:
        """FROM and WHERE, for what a merge of those parts would leave of these ranges."""
        within = f"{self.cold} AND {is_in(names, self.hot_range)}"
        return self.definition.merging.stored_rows(self.hot_table, within, parts)

    def lake_rows(self, lake: str, names: str) -> str:
        """FROM and WHERE, for the lake's rows of these ranges, which must be changed ones."""
        within = f"{self.cold} AND {is_in(names, self.lake_range)}"
        if self.time_key:  # unlike a range's name, it lets ClickHouse skip files
            within += f" AND {self.time_key} BETWEEN {self.survey.time_keys}"
        return f"FROM {lake} WHERE {within}"

    @property
    def near(self) -> str:
        """True of the lake rows that a changed range's hot rows could equal."""
        return f"{self._time} BETWEEN {self.survey.times}" if self._time else "1"

    @property
    def scalar(self) -> str:
        """For a WITH clause."""
        time = self._time or "0"
        key = self.definition.merging.in_server_zone(self.time_key) or "0"
        bounds = {
            "_hp_min_time": ("min", time),
            "_hp_max_time": ("max", time),
            "_hp_min_key": ("min", key),
            "_hp_max_key": ("max", key),
        }
        is_suspect = self.may_be_restored
        findings = [
            "groupArray(_hp_range)",
            "groupArray(_hp_range)" if is_suspect else "groupArrayIf(_hp_range, _hp_freed > 0)",
            *(f"{function}({name})" for name, (function, _) in bounds.items()),
            f"groupArrayIf(_hp_range, {self.bears_offsets_out})",
            f"groupArrayIf(_hp_range, NOT {self.bears_offsets_out})",
        ]
        if not is_suspect:
            freed = up_to(self.ledger.freed, self.shard)
            bounds["_hp_freed"] = "sum", f"ifNull({freed} AND ({self.at_trimmed_times}), 0)"
        if self.offsets:
            bounds["_hp_earlier"] = "sum", up_to(self.all_offsets, self.shard)
        select = f"SELECT {', '.join(findings)} FROM ({self.changed(bounds)})"
        return f"({select}) AS {self.survey.name}"

    @cached_property
    def offsets(self) -> dict[str, RangeRecord]:
        """The records of a plain MergeTree that have some."""
        if self.definition.merging.mode:
            return {}
        return {name: each for name, each in self.records.items() if each.offsets and each.stamp}

    @property
    def past_offsets(self) -> str:
        return past(self.all_offsets, self.shard)

    @property
    def all_offsets(self) -> dict[str, int]:
        return offsets_of(self.offsets.values())

    @property
    def shard(self) -> str:
        return shard_sql(bool(self.feeder.local))

    @property
    def at_trimmed_times(self) -> str:
        """True of the hot rows at times where the lake has trimmed ones."""
        records = self.ledger.ranges
        since = dict.fromkeys(
            f"({each.already_cold})" for each in records.values() if each.already_cold
        )
        times = " OR ".join([f"NOT {among(self.hot_range, records)}", *since])
        return times if self.is_current else f"({times}) AND ({self.ledger.predicate or 0})"

    @property
    def bears_offsets_out(self) -> str:
        """Whether the rows up to a range's offsets are as recorded, or are being trimmed."""
        if not self.offsets:
            return "0"
        trimming = self.offsets.keys() & self.trimmed_by_offset
        found = "concat(_hp_range, ' ', _hp_earlier, ' ', _hp_first, ' ', _hp_last)"
        # Parts that a trim detaches may come back during the query, with new numbers.
        detaching = set(self.ledger.in_transit) - trimming
        numbered = {name: each for name, each in self.offsets.items() if name not in detaching}
        is_intact = among(found, _fingerprints(numbered))
        return f"({is_intact} OR {among('_hp_range', sorted(trimming))})"

    @property
    def any_changed(self) -> str:
        """A query that gives a row if some range may have late rows or a conflict."""
        if (recorded := self.ledger.predicate) and not self.is_current:
            # After an edit takes the watermark back, the records still hold as far as they reach.
            within = replace(self, predicate=recorded).any_changed
            beyond = f"FROM {self.hot_table} WHERE {self.cold} AND {negated(recorded)} LIMIT 1"
            return f"SELECT _hp_range FROM ({within}) UNION ALL SELECT '' {beyond}"
        if not self.ledger.ranges:
            return f"SELECT '' AS _hp_range FROM {self.hot_table} WHERE {self.cold} LIMIT 1"
        changed = f"{self.changed({})} LIMIT 1"
        if not self.emptied:
            return changed
        return f"SELECT _hp_range FROM ({changed}) UNION ALL {self.emptied}"

    @property
    def emptied(self) -> str:
        """A SELECT of the ranges that were dropped, or whose rows have all cancelled out."""
        disputed = [n for n, each in self.ledger.ranges.items() if each.is_disputed and each.rows]
        if not self.definition.merging.cancels or not (recorded := [*self.steady, *disputed]):
            return ""
        present = f"SELECT DISTINCT {self.hot_range} FROM {self.hot_table} WHERE {self.cold}"
        return f"{listed(recorded)} WHERE _hp_range NOT IN ({present})"

    def with_blocks(self, where: str, further: Mapping[str, tuple[str, str]]) -> str:
        """A SELECT of each range's count, `first_blocks` and `last_mutations`.

        `further` names more results, each with min, max or sum and its argument.
        """
        aggregates = [
            "count() AS _hp_rows",
            f"min({FIRST_BLOCK}) AS _hp_first",
            f"max({LAST_MUTATION}) AS _hp_last",
            *(f"{function}({value}) AS {name}" for name, (function, value) in further.items()),
        ]
        select = self._by_range(aggregates, where)
        places = [] if self.ledger.by_partition else ["_partition_id"]
        if self.feeder.local:
            places.append("_shard_num")
        if not places:
            return select
        functions = dict.fromkeys(["_hp_rows", "_hp_first", "_hp_last"], "sum")
        functions |= {name: function for name, (function, _) in further.items()}
        totals = ", ".join(f"{f}(_hp_places.{name}) AS {name}" for name, f in functions.items())
        return (
            f"SELECT _hp_range, {totals} FROM ({select}, {', '.join(places)}) AS _hp_places "
            "GROUP BY _hp_range"
        )

    def changed(self, further: Mapping[str, tuple[str, str]]) -> str:
        """A SELECT of the ranges that are not as recorded. `further` is as in `with_blocks`."""
        stamped = {name: record for name, record in self.records.items() if record.stamp}
        if stamped and not self.definition.merging.mode:
            found = "concat(_hp_range, ' ', _hp_rows, ' ', _hp_first, ' ', _hp_last)"
            blocks = self.with_blocks(self.cold, further)
            return f"SELECT * FROM ({blocks}) WHERE NOT {among(found, _fingerprints(stamped))}"
        aggregates = ["count() AS _hp_rows"]
        aggregates += [f"{f}({value}) AS {name}" for name, (f, value) in further.items()]
        # Where rows merge, a late one can leave the count as it was.
        known = (f"{name} {record.stamp}" for name, record in stamped.items())
        found = f"concat(_hp_range, ' ', {PARTS_STAMP})"
        return f"{self._by_range(aggregates, self.cold)} HAVING NOT {among(found, known)}"

    def _by_range(self, aggregates: list[str], where: str) -> str:
        return (
            f"SELECT CAST({self.hot_range}, 'String') AS _hp_range, {', '.join(aggregates)} "
            f"FROM {self.hot_table} WHERE {where} GROUP BY {self.hot_range}"
        )

    @cached_property
    def _time(self) -> str:
        """A column by which the lake's files can be skipped."""
        for column in self.definition.columns:
            kind = parse_type(column.type)
            ordered = kind.core.is_date or kind.core.is_time or kind.core.is_integer
            if ordered and not kind.nullable and column.name in columns_in(self.cold):
                return identifier(column.name)
        return ""

    @cached_property
    def time_key(self) -> str:
        """The element of the ranges' key that follows from that column alone."""
        names = {column.name for column in self.definition.columns}
        for element in self.definition.merging.partition_key:
            read = [identifier(name) for name in names.intersection(columns_in(element))]
            if read == [self._time] and element in self.lake_range:
                return f"({element})"
        return ""


def is_in(names: str, range_id: str) -> str:
    """With no names this is a constant, so ClickHouse reads nothing."""
    return f"notEmpty({names}) AND has({names}, {range_id})"
