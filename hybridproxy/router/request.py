"""What passes between the HTTP side and the router: a caller's statement in, a route out."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hybridproxy.model import PlanKind, TableName
from hybridproxy.planner.plan import QueryError

TOO_FEW_ROWS = -1

CacheOutcome = Literal["hit", "partial", "miss", "off"]

# Runs a side query on the call's replica with the caller's credentials, roles, database, session,
# settings and parameters, under a query id that starts with the caller's. The statement names its
# own FORMAT; the body comes back whole and uncompressed. Raises ClickHouseError, UnreachableError,
# or OverflowError as soon as the body is longer than the second argument.
Ask = Callable[[str, int], Awaitable[bytes]]


@dataclass(frozen=True)
class QueryRequest:
    """A request that may concern a hybrid table."""

    # Decoded with surrogateescape, so that encoding it gives the caller's bytes again.
    text: str
    ask: Ask
    complete: bool = True  # False when more follows `text`, as an INSERT's data does
    # The URL's and the form's, less the query and credentials: settings, param_*, database, role.
    # X-ClickHouse-Database and X-ClickHouse-Format appear as `database` and `default_format`.
    params: Mapping[str, str] = field(default_factory=dict)
    identity: str = ""  # a digest of the credentials and the roles that were asked for
    replica: str = ""  # the URL of the replica that will run it
    external_tables: frozenset[str] = frozenset()
    no_cache: bool = False
    repeatable: bool = False  # the whole request is at hand, so it can be sent again


@dataclass(frozen=True)
class ExternalTable:
    name: str
    structure: str
    native: bytes


@dataclass(frozen=True)
class Route:
    kind: PlanKind
    statement: str | None = None  # stands in for `Call.text`; None sends the request as it came
    read: tuple[tuple[TableName, str], ...] = ()  # (table, segment), in file order
    pruned: tuple[tuple[TableName, str], ...] = ()
    reason: str = ""  # why no better kind: one of a fixed set of words, fit for a metric label
    detail: str = ""  # the same for people; it quotes no literal
    cache: CacheOutcome = "off"
    external_tables: tuple[ExternalTable, ...] = ()
    planning_seconds: float = 0.0  # side queries that read rows are not planning
    refusal: QueryError | None = None
    min_rows: int = 0  # a result with fewer counts as a failure, with the code TOO_FEW_ROWS
    # Given ClickHouse's exception code, while no byte has reached the client: what to try next.
    retry: Callable[[int], Route | None] | None = None
    # Await once the statement is sent, before any byte goes to the client. False: route it anew.
    confirm: Callable[[], Awaitable[bool]] | None = None
    finished: Callable[[], Awaitable[None]] | None = None  # await before the response ends
