"""What a front end tells the router of a query, whatever protocol it came by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridproxy.router.side_queries import SideQueries


@dataclass(frozen=True)
class QueryRequest:
    text: str  # as `sql.text.decoded` gives it, so that the caller's bytes can be had again
    side_queries: SideQueries
    complete: bool = True  # False when more follows `text`, as an INSERT's data does
    database: str = ""  # empty for the account's or the session's own
    parameters: Mapping[str, str] = field(default_factory=dict)  # the values of {name:Type}
    settings: Mapping[str, str] = field(default_factory=dict)
    in_session: bool = False  # so it may meet state of its own, and runs one query at a time
    # Where the front end sees every change to the session: another value after each of them.
    session_version: str = ""
    identity: str = ""  # a digest of the credentials and the roles that were asked for
    replica: str = ""  # the address of the replica that will run it
    external_tables: frozenset[str] = frozenset()
    no_cache: bool = False
    # Why the statement may be changed in nothing but the tables that it names, if that is so.
    keeps_its_shape: str = ""
    repeatable: bool = False  # the whole request is at hand, so it can be sent again
    # With one of these settings on, the front end cannot keep a result from the client.
    streaming_settings: tuple[str, ...] = ()
