"""What a front end tells the router of a query, whatever protocol it came by."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

# Runs a side query on the request's replica with the caller's credentials, roles, database,
# session, settings and parameters. The statement names its own FORMAT, and the result comes back
# whole. Raises ClickHouseError, UnreachableError, or OverflowError past the given number of bytes.
SideQuery = Callable[[str, int], Awaitable[bytes]]


@dataclass(frozen=True)
class QueryRequest:
    text: str  # as `sql.text.decoded` gives it, so that the caller's bytes can be had again
    side_query: SideQuery
    complete: bool = True  # False when more follows `text`, as an INSERT's data does
    database: str = ""  # empty for the account's or the session's own
    parameters: Mapping[str, str] = field(default_factory=dict)  # the values of {name:Type}
    settings: Mapping[str, str] = field(default_factory=dict)
    in_session: bool = False  # so it may meet state of its own, and runs one query at a time
    identity: str = ""  # a digest of the credentials and the roles that were asked for
    replica: str = ""  # the address of the replica that will run it
    external_tables: frozenset[str] = frozenset()
    no_cache: bool = False
    repeatable: bool = False  # the whole request is at hand, so it can be sent again
    # With one of these settings on, the front end cannot keep a result from the client.
    streaming_settings: tuple[str, ...] = ()
