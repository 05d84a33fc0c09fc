"""What planning gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hybridproxy.model import PlanKind, TableName
from hybridproxy.planner.caching.reuse import Reuse

Reason = Literal[
    "syntax",
    "size",
    "setting",
    "rights",
    "row_policy",
    "stale",
    "expression",
    "function",
    "aggregate",
    "join",
    "shape",
    "cost",
    "names",
    "request",
    "error",
]


@dataclass(frozen=True)
class NotApplicable:
    """Why a rule does not apply. The detail never quotes a literal."""

    reason: Reason
    detail: str


class NotApplicableError(Exception):
    """Ends a rule early."""

    def __init__(self, reason: Reason, detail: str) -> None:
        self.why_not = NotApplicable(reason, detail)


@dataclass(frozen=True)
class Verdict:
    table: TableName
    segment: str
    kept: bool
    why: str


@dataclass(frozen=True)
class QueryError:
    """The statement cannot be answered rightly, so it must not run."""

    name: str  # of a ClickHouse error code
    message: str


@dataclass(frozen=True)
class Check:
    """A side query that must give 0, or the statement is refused."""

    question: str
    error: QueryError

    def if_it_fails(self, reason: str) -> QueryError:
        message = f"{self.error.message}. A look at the cold rows failed: {reason}"
        return QueryError(self.error.name, message)


@dataclass(frozen=True)
class Shortcut:
    """A cheaper plan, which is right if `question` answers 1, or if it gives `rows` rows."""

    plan: Plan
    question: str
    rows: int = 0  # 0 if its rows cannot be told from the result


@dataclass(frozen=True)
class Plan:
    kind: PlanKind
    statement: str | None = None  # None: send the text as it came
    verdicts: tuple[Verdict, ...] = ()
    not_applicable: NotApplicable | None = None
    error: QueryError | None = None
    fallback: Plan | None = None  # for a statement that ClickHouse rejects before it runs
    shortcut: Shortcut | None = None
    reuse: Reuse | None = None
    not_reusable: str = "no partial result of an Iceberg segment is computed"
    checks: tuple[Check, ...] = ()
    guarded: bool = False  # it changes a tiered table, so it rests on which rows are cold just now
    unparsed: bool = False  # `error` is for a text that ClickHouse may not understand either
    summarized: tuple[tuple[TableName, str], ...] = ()  # segments whose rows it does not read
    as_it_came: bool = False  # it reads only the hot rows of a table in place, so needs no rewrite
    reads: bool = True  # False if the statement changes anything
    # Tables taken for hybrid ones by a bare name, which a temporary table would shadow.
    bare_names: frozenset[str] = frozenset()
