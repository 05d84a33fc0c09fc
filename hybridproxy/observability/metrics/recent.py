"""The latest and the slowest queries, in bounded memory."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property

from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.sql.mask import mask_literals

LATEST, SLOWEST = 25, 5
PERIOD, PERIODS = 300, 12  # the slowest of each five minutes, for an hour


@dataclass
class Seen:
    query: QueryRecord

    @cached_property
    def masked(self) -> str:
        """Worked out when someone looks, not while the query is served."""
        return mask_literals(self.query.text)


class RecentQueries:
    def __init__(self) -> None:
        self.latest: deque[Seen] = deque(maxlen=LATEST)  # newest first
        self._periods: deque[tuple[float, list[Seen]]] = deque(maxlen=PERIODS)

    def add(self, query: QueryRecord) -> None:
        seen = Seen(query)
        self.latest.appendleft(seen)
        period = (query.started + query.seconds) // PERIOD
        if not self._periods or self._periods[-1][0] < period:
            self._periods.append((period, []))
        slowest = self._periods[-1][1]
        slowest[:] = _slowest([*slowest, seen])

    def slowest(self, now: float) -> list[Seen]:
        oldest = now // PERIOD - PERIODS
        return _slowest([s for period, kept in self._periods if period > oldest for s in kept])


def _slowest(queries: list[Seen]) -> list[Seen]:
    return sorted(queries, key=lambda seen: -seen.query.seconds)[:SLOWEST]
