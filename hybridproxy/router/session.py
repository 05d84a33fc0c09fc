"""A caller's session, as the router sees it while one of its queries runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, Protocol, TypeVar

from hybridproxy.planner.plan import QueryError
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.retry import Failure, Step
from hybridproxy.router.route import Attempt


class RefusedError(Exception):
    """The statement cannot be answered rightly. The client gets this error in its place."""

    def __init__(self, error: QueryError) -> None:
        self.error = error


class Replica(Protocol):
    url: str
    running: int  # queries, at this moment


R = TypeVar("R", bound=Replica)


class Circumstances(NamedTuple):
    """What only the front end knows of the attempt that has failed. See `retry.Situation`."""

    statement: str
    repeatable: bool
    responded: bool
    in_session: bool
    read_only: bool = False
    added_readonly: bool = False


class Sending(NamedTuple):
    """An attempt, and what the session must heed as it relays the answer."""

    attempt: Attempt
    step: Step  # that led to it
    has_next: bool  # a failure may be followed by another attempt, or by another replica
    holds_end: bool  # the end of the answer must wait for `Session.finish`
    # If given: await it once the statement is sent, and show the client nothing unless it agrees.
    confirm: Callable[[], Awaitable[bool]] | None
    # Given ClickHouse's error code or too few rows, whether to keep that from the client.
    withhold: Callable[[Failure | int], bool]
    holds_all: bool = False  # until then, the client must still be able to get an error


class Session(Protocol[R]):
    @property
    def replicas(self) -> Collection[R]:
        """Those that could run the query."""

    @property
    def unplannable(self) -> str:
        """Why the request can only be sent as it came, if that is so."""

    def choose(self, failed: Collection[R]) -> R:
        """Of `replicas`, one that has not failed."""

    async def enter(self, replica: R) -> None:
        """Get ready to run statements there. Raises UnreachableError, or the caller's refusal."""

    def request(self, replica: R) -> QueryRequest: ...

    async def send(self, replica: R, sending: Sending) -> Failure | None:
        """Run the attempt and relay its answer. Gives a failure that `withhold` was not told."""

    def circumstances(self) -> Circumstances: ...

    def has_failed(self) -> bool:
        """Whether ClickHouse gave an error for the last attempt, which had `holds_all`."""

    def show_progress(self, rows_done: int, rows_total: int) -> None:
        """Called now and then while a mover works, for a client that wants signs of life."""

    def finish(self) -> None:
        """Write the end of the answer, if it was held."""
