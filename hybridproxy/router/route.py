"""What the router tells a front end to do. It is all plain data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, Code
from hybridproxy.model import ColdSource, Form, PlanKind, TableName
from hybridproxy.planner.plan import QueryError
from hybridproxy.statements.work import ColdChange
from hybridproxy.tables.access import Policy

CacheOutcome = Literal["hit", "partial", "miss", "off"]


class ExternalTable(NamedTuple):
    name: str
    structure: str
    native: bytes


class Attempt(NamedTuple):
    kind: PlanKind
    statement: str | None = None  # stands in for the request's text; None sends that as it came
    read: tuple[tuple[TableName, str], ...] = ()  # (table, segment), in file order
    pruned: tuple[tuple[TableName, str], ...] = ()
    reason: str = ""  # why no better kind: one of a fixed set of words, fit for a metric label
    detail: str = ""  # the same for people; it quotes no literal
    error: QueryError | None = None  # send nothing, and tell the client this
    external_tables: tuple[ExternalTable, ...] = ()
    min_rows: int = 0  # a result with fewer is a failure, which the client must not see
    final_errors: frozenset[Code] = NOT_ABOUT_THE_STATEMENT  # any other leads to the next attempt
    cache: CacheOutcome = "off"
    cache_keys: tuple[Hashable, ...] = ()  # for `Router.abandon`
    sources: tuple[tuple[TableName, str, ColdSource], ...] = ()  # as in `Plan`


class Premises(NamedTuple):
    """What planning took for granted. No byte goes to the client until it is confirmed."""

    policies: list[Policy] | None
    revisions: Mapping[TableName, str]
    readable: tuple[TableName, ...] = ()  # by the caller, though the statement does not name them
    caller: Hashable = None  # equal for callers with the same rights
    forms: tuple[Form, ...] = ()  # the late rows that are waiting allow these
    serials: tuple[tuple[TableName, int], ...] = ()  # hybrid views, which have not been replaced
    derived: tuple[TableName, ...] = ()  # derived tables, which have lost no row
    witnessed: tuple[TableName, ...] = ()  # nothing has changed these without the proxy
    under_rights: tuple[TableName, ...] = ()  # no grant or role has changed since these opened
    before_sending: bool = False  # otherwise the first attempt may run meanwhile


class Work(NamedTuple):
    """What a statement leaves to movers. The fields are those of its `Plan`."""

    changes: tuple[ColdChange, ...]
    is_async: bool
    new_columns: tuple[TableName, ...]
    converts: bool


class Route(NamedTuple):
    attempts: tuple[Attempt, ...]  # the cheapest first; the first to succeed is the result
    premises: Premises | None = None
    alters: bool = False  # await `Router.catch_up` before the response ends
    planning_seconds: float = 0.0  # side queries that read rows are not planning
    work: Work | None = None


PASSTHROUGH = Route((Attempt("passthrough"),))
