"""The one decision on what follows a failed attempt. It is pure, and fits any protocol."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from hybridproxy.clickhouse.errors import Code
from hybridproxy.router.route import Attempt
from hybridproxy.sql.statements import only_reads

MAX_PLANS = 8  # that may go unconfirmed, before the view is used


class Failure(Enum):
    """The ways to fail, other than with one of ClickHouse's error codes."""

    UNREACHABLE = "the replica does not answer"
    CONNECTION_LOST = "the statement was sent, and may have run"
    UNCONFIRMED = "the route's premises no longer hold"
    TOO_FEW_ROWS = "the result has fewer rows than the attempt needs"


Step = Enum("Step", "NEXT_ATTEMPT WITHOUT_READONLY PLAN_ANEW USE_VIEW OTHER_REPLICA GIVE_UP")


class Situation(NamedTuple):
    statement: str  # the caller's
    attempts: Sequence[Attempt]  # the one that failed, and those after it that are still valid
    earlier: Sequence[Failure | int] = ()  # this request's failures until now
    other_replica: bool = False  # one is left that has not failed this request
    repeatable: bool = True  # the whole request is at hand
    responded: bool = False  # a byte has reached the client
    in_session: bool = False
    read_only: bool = False  # ClickHouse would refuse a write, whatever the statement says
    added_readonly: bool = False  # the proxy added that setting to the caller's
    confirms_first: bool = False  # a write or an error, for which the view is no stand-in


def decide(failure: Failure | int, now: Situation) -> Step:
    if failure is Failure.UNREACHABLE:
        return Step.OTHER_REPLICA if now.other_replica else Step.GIVE_UP
    if failure is Failure.UNCONFIRMED:
        patient = now.confirms_first or now.earlier.count(failure) + 1 < MAX_PLANS
        return Step.PLAN_ANEW if patient else Step.USE_VIEW
    if now.responded or not now.repeatable:
        return Step.GIVE_UP
    if failure is Failure.CONNECTION_LOST:
        # Only a read is sent again, and once. The next server would lack a session's state.
        if failure in now.earlier or now.in_session:
            return Step.GIVE_UP
        if not (now.read_only or only_reads(now.statement)):
            return Step.GIVE_UP
        return Step.OTHER_REPLICA if now.other_replica else Step.PLAN_ANEW
    if failure == Code.READONLY and now.added_readonly:
        return Step.WITHOUT_READONLY  # the account is read-only as it is
    leads_on = len(now.attempts) > 1 and failure not in now.attempts[0].final_errors
    return Step.NEXT_ATTEMPT if leads_on else Step.GIVE_UP
