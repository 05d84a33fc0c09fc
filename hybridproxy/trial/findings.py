"""What a trial finds. No field holds a row's value or a query's literal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["equal", "different", "fails", "no one answer", "not compared"]

# Anything less is lost in the noise of a single run.
_SLOWER_TIMES, _SLOWER_SECONDS = 1.5, 0.1


@dataclass
class QueryFinding:
    query: str  # with ? for each literal
    query_id: str  # of the example, in system.query_log
    runs: int
    accounts: list[str]
    outcome: Outcome = "not compared"
    note: str = ""
    real_seconds: float | None = None
    proxy_seconds: float | None = None
    repeated_seconds: float | None = None  # where the proxy's cache is used
    timed_out: bool = False  # through the proxy alone
    lake_bytes: int | None = None  # in the proxy's first run
    plan: str = ""
    segments: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # if it is slower

    @property
    def differs(self) -> bool:
        return self.outcome in ("different", "fails")

    def is_slow(self, seconds: float | None) -> bool:
        if seconds is None or self.real_seconds is None:
            return False
        return seconds >= max(
            self.real_seconds * _SLOWER_TIMES, self.real_seconds + _SLOWER_SECONDS
        )

    @property
    def is_slower(self) -> bool:
        return self.timed_out or self.is_slow(self.proxy_seconds)


@dataclass
class MovedRows:
    """Those that wait for a trim."""

    rows: int
    partitions: int
    bytes: int  # an estimate, for one replica of each shard
    outcome: Outcome = "not compared"  # of their copy in the lake
    note: str = ""


@dataclass
class Findings:
    table: str
    since: float  # the query log was read from then on
    queries: list[QueryFinding]
    shapes_left_out: int  # the least frequent
    moved_rows: MovedRows
    round_the_proxy: list[str]
    losing_access: list[str]
    notes: list[str]

    @property
    def differs(self) -> bool:
        return self.moved_rows.outcome == "different" or any(each.differs for each in self.queries)
