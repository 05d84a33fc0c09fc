"""Find out whether a predicate is true of any cold row."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from hybridproxy.model import HybridTable, Segment
from hybridproxy.planner.analyze.bind import bind
from hybridproxy.planner.changes.refusals import RefusedError
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import Check, QueryError
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.segments import surviving
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.quote import identifier, literal

# With these values, a query sees every row. A mutation does so whatever the caller has set.
_SEEING_ALL = {
    "final": "0",
    "limit": "0",
    "offset": "0",
    "filter": "''",
    "additional_table_filters": "{}",
    "additional_result_filter": "''",
    "skip_unavailable_shards": "0",
    "use_query_cache": "0",
    "read_overflow_mode": "'throw'",
    "read_overflow_mode_leaf": "'throw'",
    "set_overflow_mode": "'throw'",
    "timeout_overflow_mode": "'throw'",
    "timeout_overflow_mode_leaf": "'throw'",
}


class ColdRows:
    """Of one table, for one caller. `settings` are those of the statement."""

    def __init__(
        self, table: HybridTable, context: Context, probes: Probes, settings: Mapping[str, str]
    ) -> None:
        # Late rows lie in the hot table, where the statement reaches them by itself.
        self.table = table.without_late_rows
        if table.exported:  # rows that the hot table serves are in the lake too
            pairs = zip(self.table.segments, table.exported, strict=False)
            own = [dataclasses.replace(segment, where=where) for segment, where in pairs]
            segments = (*own, *self.table.segments[len(own) :])
            self.table = dataclasses.replace(self.table, segments=segments)
        self._context = dataclasses.replace(context, tables={table.name: self.table})
        self._probes = probes
        doubt = context.doubts.get(table.name)
        self._doubt = doubt.reason if doubt else ""
        self._detail = doubt.detail if doubt else ""
        # Servers differ on the zone in which a mutation's times are read, so both are tried.
        zone = context.settings.get("session_timezone", "")
        self._zones = [settings.get("session_timezone", literal(zone))]
        if self._zones != ["''"]:
            self._zones.append("''")

    @property
    def hidden_by(self) -> str:
        """Why a query of the caller's may miss some of them. Empty if it cannot."""
        if self.table.name in self._context.policies:
            return "a row policy hides some of them from you"
        return "" if self._doubt in ("", "rights") else self._detail

    def may_meet(self, predicate: str) -> bool:
        """False if the segments' own predicates rule it out, so that no row need be read."""
        if self._doubt not in ("", "rights", "row_policy") or len(self._zones) > 1:
            return True
        if self.table.exported:  # what is known of the segments holds for the rows that they serve
            return True
        text = f"SELECT 1 FROM {self.table.name.sql} WHERE {predicate}"
        try:
            bound = bind(text, parse_query(text, 0, self._context.params), self._context)
        except SqlError:
            return True
        mentions = (mention for each in bound.mentions.values() for mention in each)
        outermost = min(mentions, key=lambda mention: mention.source.start)
        kept = surviving(outermost, text, self._context, self._probes)
        return any(segment in kept for segment in self._segments)

    def checks(self, predicate: str, error: QueryError) -> list[Check]:
        return [Check(question, error) for question in self.questions(predicate)]

    def questions(self, predicate: str) -> list[str]:
        """Each gives 0 unless the predicate is true of a cold row."""
        alias = identifier(self.table.name.name)
        branches = " UNION ALL ".join(
            f"(SELECT 1 FROM {self._relation(segment)} AS {alias} "
            f"WHERE ({segment.where}) AND ({predicate}) LIMIT 1)"
            for segment in self._segments
        )
        question = f"SELECT count() > 0 FROM ({branches})"
        return [question + self._settings(zone) for zone in self._zones]

    def seeing_all(self, query: str) -> str:
        """With the settings under which it reads what a mutation would."""
        return query + self._settings(self._zones[0])

    def unless_there_are_none(self, error: QueryError) -> list[Check]:
        """There are none once they have been moved back. Raises RefusedError."""
        if self.hidden_by:
            raise RefusedError(error)
        return self.checks("1", error)

    @property
    def _segments(self) -> Sequence[Segment]:
        return self.table.segments[1:]

    def _relation(self, segment: Segment) -> str:
        return (self.table.view if self._doubt == "rights" else segment.relation).sql

    def _settings(self, zone: str) -> str:
        changed = self._context.settings
        settings = [f"{name} = {value}" for name, value in _SEEING_ALL.items() if name in changed]
        if len(self._zones) > 1:
            settings.append(f"session_timezone = {zone}")
        return f" SETTINGS {', '.join(settings)}" if settings else ""
