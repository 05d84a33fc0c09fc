"""The one loop that runs a query's attempts, for a caller of any protocol."""

from __future__ import annotations

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic

from hybridproxy.clickhouse.errors import ClickHouseError, UnreachableError
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.router.carrying_out import carry_out, write_columns
from hybridproxy.router.request import QueryRequest
from hybridproxy.router.retry import Failure, Situation, Step, decide
from hybridproxy.router.route import PASSTHROUGH, Attempt, Route
from hybridproxy.router.router import Router
from hybridproxy.router.session import R, RefusedError, Sending, Session

log = logging.getLogger(__name__)

_KEEPS_CHANGING = NotApplicable("stale", "row policies or the definition keep changing")
_PLANNING_FAILED = NotApplicable("error", "planning failed; see the proxy's log")


class ReplicaLostError(Exception):
    """The replica closed the connection, and the statement cannot be sent again."""

    def __init__(self, url: str) -> None:
        self.url = url


class AttemptLoop(Generic[R]):
    def __init__(self, router: Router, query_id: str) -> None:
        self.route = PASSTHROUGH
        self.attempt = PASSTHROUGH.attempts[0]  # the last that was made
        self._router, self._query_id = router, query_id
        self._attempts: Sequence[Attempt] = PASSTHROUGH.attempts  # this one, and those after it
        self._failures: list[Failure | int] = []
        self._failed_replicas: list[R] = []
        self._step = Step.PLAN_ANEW
        self._goes_on = False  # a further step is set

    async def run(
        self,
        session: Session[R],
        is_routed: bool,
        preferred: R | None = None,
        admit: Callable[[Session[R], R], Awaitable[None]] | None = None,
    ) -> None:
        """Until the client has its answer. Without `is_routed`, the statement goes as it came.
        `admit` raises UnreachableError for a replica that must not run it.

        Raises RefusedError, ReplicaLostError, UnreachableError if no replica took the statement,
        or ClickHouseError if the caller's credentials were refused.
        """
        self._session, self._is_routed = session, is_routed
        self._replica = preferred or session.choose(())
        try:
            await self._until_answered(session, admit)
        finally:
            del self._session  # it refers back here

    async def _until_answered(
        self, session: Session[R], admit: Callable[[Session[R], R], Awaitable[None]] | None
    ) -> None:
        while True:
            replica, self._goes_on = self._replica, False
            replica.running += 1
            try:
                if admit:
                    await admit(session, replica)
                await session.enter(replica)
                failure = await self._make_attempt(replica)
                if failure and not self._prepare_retry(failure):
                    raise ReplicaLostError(replica.url)
            except UnreachableError:
                if not self._prepare_retry(Failure.UNREACHABLE):
                    raise
            finally:
                replica.running -= 1
            if not self._goes_on:
                session.finish()
                return

    async def _make_attempt(self, replica: R) -> Failure | None:
        confirm = None
        if self._is_routed and self._step not in (Step.NEXT_ATTEMPT, Step.WITHOUT_READONLY):
            request = self._session.request(replica)
            self.route = await self._plan(request)
            self._attempts, premises = self.route.attempts, self.route.premises
            if premises and request.repeatable and not premises.before_sending:
                confirm = functools.partial(self._router.confirm, request, self.route)
            elif premises and not await self._router.confirm(request, self.route):
                return Failure.UNCONFIRMED
        self.attempt = attempt = self._attempts[0]
        if attempt.error:
            raise RefusedError(attempt.error)
        has_next = len(self._attempts) > 1 or self._has_other_replica()
        alters = self.route.alters
        sending = Sending(attempt, self._step, has_next, alters, confirm, self._prepare_retry)
        session, work = self._session, self.route.work
        try:
            if not work:
                return await session.send(replica, sending)
            launcher = self._router.launcher
            failure = await carry_out(launcher, work, self._query_id, session, replica, sending)
        finally:
            if alters:
                await self._router.catch_up()
        if not failure and not session.has_failed():
            await write_columns(launcher, work, session)
        return failure

    async def _plan(self, request: QueryRequest) -> Route:
        router = self._router
        if why := self._session.unplannable:
            return await router.unplanned(
                request, NotApplicable("request", f"not planned, because {why}")
            )
        if self._step is Step.USE_VIEW:
            return await router.unplanned(request, _KEEPS_CHANGING)
        try:
            return await router.route(request)
        except (UnreachableError, ClickHouseError):
            raise
        except Exception:
            log.exception("Cannot plan the query %s.", self._query_id)
            return await router.unplanned(request, _PLANNING_FAILED)

    def _prepare_retry(self, failure: Failure | int) -> bool:
        """Ask `decide`, get ready for the step that it names, and tell whether there is one."""
        later = self._router.still_valid(self.route, self._attempts[1:])
        attempts, premises = [self._attempts[0], *later], self.route.premises
        situation = Situation(
            attempts=attempts,
            earlier=self._failures,
            other_replica=self._has_other_replica(),
            confirms_first=bool(premises and premises.before_sending),
            **self._session.circumstances()._asdict(),
        )
        self._step = decide(failure, situation)
        self._failures.append(failure)
        if self._step is Step.NEXT_ATTEMPT:
            self._router.abandon(attempts[0])
            self._attempts = later
        elif self._step is Step.OTHER_REPLICA:
            self._failed_replicas.append(self._replica)
            self._replica = self._session.choose(self._failed_replicas)
        self._goes_on = self._step is not Step.GIVE_UP
        return self._goes_on

    def _has_other_replica(self) -> bool:
        failed = [*self._failed_replicas, self._replica]
        return any(replica not in failed for replica in self._session.replicas)
