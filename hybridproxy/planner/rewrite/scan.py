"""Read one segment in place of the hybrid table.

events FINAL PREWHERE p WHERE w   ->   events_hot AS events FINAL PREWHERE p WHERE predicate AND w
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction

from hybridproxy.model import DerivedKind, DerivedTable, HybridTable, Segment, Snapshot, digest
from hybridproxy.planner.analyze.predicates import Predicate, read_predicate
from hybridproxy.planner.analyze.resolved import columns_in
from hybridproxy.planner.analyze.scope import TableExpression
from hybridproxy.planner.context import Context
from hybridproxy.planner.operators import Expression, SegmentScan
from hybridproxy.planner.plan import NotApplicableError, QueryError
from hybridproxy.sql.engines import is_merge_tree, merging_mode
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Sql, concat

_LONG_CONDITION = 4096  # characters
# ClickHouse reads through any gap of under 4 MB to save a request, and so through most of a file.
_GAP_BETWEEN_PAGES, _GAP_BETWEEN_COLUMNS = 2**18, 2**20
_REQUESTS_AT_ONCE = 32


def is_direct_merge_tree(segment: Segment) -> bool:
    return segment.direct and is_merge_tree(segment.engine)


def _fraction(text: str) -> Fraction | None:
    numerator, _, denominator = text.partition("/")
    try:
        return Fraction(numerator.strip()) / Fraction(denominator.strip() or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _with_qualified_names(condition: str, columns: Collection[str], qualifier: str) -> str:
    """An alias or a joined table could otherwise lend a name such as `_part` its own meaning."""
    for token in reversed(tokens_of(condition)):
        before, after = condition[: token.start], condition[token.end :]
        if token.kind not in ("word", "quoted") or before.endswith(".") or after.startswith("("):
            continue
        if token.text.startswith("_") or unquote(token.text) in columns:
            condition = f"{before}{identifier(qualifier)}.{token.text}{after}"
    return condition


class Scan:
    """One mention of a hybrid table, and the segments that are read for it."""

    def __init__(
        self, mention: TableExpression, segments: Sequence[Segment], context: Context
    ) -> None:
        assert mention.table
        self.table: HybridTable = mention.table
        self.mention, self.source, self.context = mention, mention.source, context
        # A query that can match nothing still needs a table, for its types and its errors.
        self.segments = list(segments) or [self.table.segments[0]]
        self.is_empty = not segments
        self.local: dict[Segment, DerivedTable] = {}  # those that are read from local columns

    def copy(self) -> Scan:
        other = copy.copy(self)
        other.local = dict(self.local)
        return other

    def derived_tables(self, segment: Segment, kind: DerivedKind) -> list[DerivedTable]:
        """Those of that kind which may speak for the segment to this caller."""
        if segment.late or self.is_empty or self.table.name not in self.context.summarized:
            return []
        return [each for each in segment.derived_tables if each.kind == kind]

    def local_columns(self, segment: Segment, columns: Collection[str]) -> DerivedTable | None:
        """The segment's table that has these columns, and those which its restrictions read."""
        if not (tables := self.derived_tables(segment, "local")):
            return None
        sampled = self.table.segments[0].sampling_key if self.source.sample else ""
        tokens = tokens_of(f"{segment.restriction} {segment.final} {sampled}")
        words = {unquote(token.text) for token in tokens if token.kind in ("word", "quoted")}
        needed = {*columns, *(each.name for each in self.table.columns if each.name in words)}
        return next((each for each in tables if needed <= set(each.keys)), None)

    def read_locally(self, segment: Segment, columns: Collection[str]) -> bool:
        """From now on, read the segment from its local columns, if they are all that is needed."""
        if found := self.local_columns(segment, columns):
            self.local[segment] = found
        return found is not None

    def named_columns(self, words: Collection[str]) -> set[str]:
        """The columns that a query with these names in it may read by name."""
        return {
            name
            for name in (column.name for column in self.table.columns)
            if name in words
            or name.split(".")[0] in words
            or any(word.startswith(f"{name}.") for word in words)
        }

    def parse(self, text: str) -> Predicate | None:
        """Resolve an expression of the definition. None unless it depends on the row alone."""
        return read_predicate(text, self.table, self.context.functions)

    def columns_of(self, *keys: str) -> set[str]:
        """The columns that keys, such as a partition key, are made of."""
        parsed = (self.parse(f"tuple({key})") for key in keys)
        return columns_in(*(each.expr for each in parsed if each))

    def indexed_columns(self, segment: Segment) -> set[str]:
        indexes = (index.expression for index in self.table.skip_indexes)
        return self.columns_of(segment.partition_key, segment.sorting_key, *indexes)

    @property
    def movable(self) -> bool:
        """Whether the predicates can be told apart from the names of the query around them."""
        return all(self.parse(segment.where) for segment in self.segments)

    @property
    def distributed(self) -> bool:
        return any(segment.distributed for segment in self.segments)

    @property
    def is_in_server_zone(self) -> bool:
        zone = self.mention.scope.settings.get("session_timezone")
        return zone in ("", self.context.server_timezone)

    def column_type(self, name: str) -> str:
        return next(column.type for column in self.table.columns if column.name == name)

    def snapshot(self, segment: Segment) -> Snapshot | None:
        """The Iceberg snapshot that the segment reads, if it has one and that is known."""
        return self.context.snapshot(self.table, segment)

    def is_cacheable(self, segment: Segment) -> bool:
        if not self.context.caching or self.is_empty:
            return False
        return bool(segment.stamp) if segment.late else self.snapshot(segment) is not None

    def reader_settings(self, segment: Segment, reads_few_pages: bool = False) -> list[str]:
        """For a branch that reads a lake's files. The caller's own choices stand."""
        if segment in self.local or not segment.metadata_location or self.is_empty:
            return []
        chosen: dict[str, int | str] = {}
        if reads_few_pages or segment.is_on_s3:
            gap = _GAP_BETWEEN_PAGES if reads_few_pages else _GAP_BETWEEN_COLUMNS
            chosen["remote_read_min_bytes_for_seek"] = gap
        if segment.is_on_s3:
            chosen["max_download_threads"] = _REQUESTS_AT_ONCE
            if self.context.filesystem_cache:
                chosen["filesystem_cache_name"] = literal(self.context.filesystem_cache)
        callers = self.mention.scope.settings
        return [f"{name} = {value}" for name, value in chosen.items() if name not in callers]

    def error(self) -> QueryError | None:
        """Why the mention cannot be answered at all, if that is so."""
        if not self.is_empty:
            for segment in self.segments:
                if error := self._segment_error(segment):
                    return error
        first = self.table.segments[0]
        if self.source.final and not merging_mode(first.engine):
            return QueryError("ILLEGAL_FINAL", f"Storage {first.engine} doesn't support FINAL")
        if self.source.sample and not first.sampling_key:
            message = f"Storage {self.table.name} doesn't support sampling"
            return QueryError("SAMPLING_NOT_SUPPORTED", message)
        return None

    def _segment_error(self, segment: Segment) -> QueryError | None:
        named = f"Segment {segment.name} of {self.table.name}"
        if segment.missing:
            return QueryError("UNKNOWN_TABLE", f"{named} cannot be read: {segment.missing}")
        if self.source.final and merging_mode(segment.engine) and not segment.direct:
            advice = "is read through a view, which ignores FINAL. Use SETTINGS final = 1"
            return QueryError("ILLEGAL_FINAL", f"{named} {advice}")
        is_sampled = self.source.sample and self.table.segments[0].sampling_key
        if is_sampled and self._sample(segment, "t") is None:
            advice = "can only be sampled by a ratio, such as SAMPLE 0.1"
            return QueryError("SAMPLING_NOT_SUPPORTED", f"{named} {advice}")
        return None

    def relation(self, segment: Segment, qualifier: str) -> str:
        """The segment's table as it stands after FROM, with any FINAL and SAMPLE."""
        if segment.rows and not self.is_in_server_zone:
            # Unlike a table's, the times that it computes would take the session's zone.
            raise NotApplicableError("setting", "session_timezone is set")
        table = self.local[segment].table if segment in self.local else segment.relation
        text = f"{segment.rows or table.sql} AS {identifier(qualifier)}"
        # Rows in Iceberg were final when they were exported.
        if self.source.final and segment.direct and merging_mode(segment.engine):
            text += " FINAL"
        if self.source.sample and self._samples_natively(segment):
            text += " SAMPLE {} OFFSET {}".format(*self.source.sample)
        return text

    def predicate(self, segment: Segment, qualifier: str) -> Sql:
        """The condition that keeps a branch to the rows which its segment serves."""
        if self.is_empty:
            return "0"
        condition = self._condition(segment.where, qualifier)
        if segment not in self.local:
            return condition or f"{segment.where}\n"
        # Local columns hold no other rows. The cache still goes by its meaning, and by its text.
        true = f"1 /* {digest(segment.where)} */"
        return replace(condition, sql=true) if condition else true

    def _condition(self, text: str, qualifier: str) -> Expression | None:
        if not (found := self.parse(text)):
            return None
        return Expression(found.expr, found.qualified(qualifier), found.edits.source)

    def restrictions(self, segment: Segment, qualifier: str) -> list[Sql]:
        """Conditions beside the predicate: the row policy, SAMPLE, FINAL and the segment's own."""
        return [*self._of_the_caller(segment, qualifier), *self._own(segment, qualifier)]

    def _of_the_caller(self, segment: Segment, qualifier: str) -> list[str]:
        found = self._sample(segment, qualifier) or []
        if text := self.context.policies.get(self.table.name):
            policy = self.parse(text)
            assert policy  # else the table is in doubt, and is not planned
            found.insert(0, policy.qualified(qualifier))
        if segment.final and (shown := self.parse(segment.final)):
            if self.source.final:
                found.append(shown.qualified(qualifier))
            elif segment in self.local:  # a typed view does this by itself
                found.append(f"NOT getSetting('final') OR {shown.qualified(qualifier)}")
        return found

    def _own(self, segment: Segment, qualifier: str) -> list[Sql]:
        if not (text := segment.restriction):
            return []
        is_worth_parsing = not segment.direct and len(text) < _LONG_CONDITION
        if is_worth_parsing and (condition := self._condition(text, qualifier)):
            return [condition]
        return [_with_qualified_names(text, {c.name for c in self.table.columns}, qualifier)]

    def read(
        self, segment: Segment, name: str, prewhere: list[Sql], where: list[Sql], joins: Sql = ""
    ) -> SegmentScan:
        """The FROM and the filters of a branch that reads the segment under the alias `name`."""
        tables = concat(self.relation(segment, name), joins)
        predicate = self.predicate(segment, name)
        first, own = self._of_the_caller(segment, name), self._own(segment, name)
        is_filtered = self.context.policies.get(self.table.name, "1") != "1"
        if prewhere and is_filtered and not self.table.in_place:
            raise NotApplicableError("row_policy", "PREWHERE would act before the row policy")
        if is_direct_merge_tree(segment):
            return SegmentScan(tables, prewhere, [predicate, *first, *own, *where])
        # Parquet's reader filters in this order, and nearly every row passes the last two.
        return SegmentScan(tables, [], [*first, *prewhere, *where, *own, predicate])

    def sample_factor(self) -> float:
        size = _fraction(self.source.sample[0]) if self.source.sample else None
        return float(1 / size) if size and size < 1 else 1.0

    def _samples_natively(self, segment: Segment) -> bool:
        return segment.direct and segment.sampling_key == self.table.segments[0].sampling_key

    def _sample(self, segment: Segment, qualifier: str) -> list[str] | None:
        """The range of the sampling key that MergeTree would pick. None if there is no such."""
        if not self.source.sample:
            return []
        size, offset = map(_fraction, self.source.sample)
        if size is None or offset is None or size > 1:  # a number of rows cannot be shared out
            return [] if self.segments == [segment] and self._samples_natively(segment) else None
        if self._samples_natively(segment) or not size or (size == 1 and not offset):
            return []
        first = self.table.segments[0]
        if not (sampled := self.parse(first.sampling_key)):
            return None
        key = f"({sampled.qualified(qualifier)})"
        universe = f"bitShiftLeft(toUInt256(1), 8 * byteSize({key}))"
        return [
            f"{key} {operator} intDiv({universe} * {edge.numerator}, {edge.denominator})"
            for operator, edge in ((">=", offset), ("<", offset + size))
        ]
