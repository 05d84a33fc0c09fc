"""What planning gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hybridproxy.model import ColdSource, PlanKind, TableName
from hybridproxy.planner.caching.reuse import Reuse
from hybridproxy.statements.work import ColdChange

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
    code: int = 0  # for a name that `Code` lacks


@dataclass(frozen=True)
class Check:
    """A side query that must give 0, or the statement is refused."""

    question: str
    error: QueryError

    def if_it_fails(self, reason: str) -> QueryError:
        message = f"{self.error.message}. A look at the cold rows failed: {reason}"
        return QueryError(self.error.name, message)


@dataclass(frozen=True)
class Change:
    """What a mover must do for one table's cold rows, and what is asked of the caller first."""

    cold: ColdChange
    grants: tuple[str, ...]  # that the caller must hold
    looks: tuple[str, ...] = ()  # if there are some, and each gives 0, there is nothing to do
    trial: str = ""  # a query that fails unless the caller may read all that the statement does


@dataclass(frozen=True)
class Evaluated:
    """A piece of a statement that is the answer to a side query."""

    question: str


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
    changes: tuple[Change, ...] = ()
    is_async: bool = False  # ClickHouse answers before it has changed the rows
    # If there are any pieces, the statement that they make is planned in place of this one.
    restatement: tuple[str | Evaluated, ...] = ()
    # The tables whose columns it changes. Their views follow at once, and their lakes afterwards.
    new_columns: tuple[TableName, ...] = ()
    converts: bool = False  # it does more to those than to add one
    only_rows: bool = False  # it leaves every definition as it is
    # The tiered tables that it changes, so that it rests on which of their rows are cold just now.
    guarded: tuple[TableName, ...] = ()
    unparsed: bool = False  # `error` is for a text that ClickHouse may not understand either
    summarized: tuple[tuple[TableName, str], ...] = ()  # segments whose rows it does not read
    sources: tuple[tuple[TableName, str, ColdSource], ...] = ()  # of the Iceberg segments it reads
    as_it_came: bool = False  # it reads only the hot rows of a table in place, so needs no rewrite
    reads: bool = True  # False if the statement changes anything
    # Tables taken for hybrid ones by a bare name, which a temporary table would shadow.
    bare_names: frozenset[str] = frozenset()
