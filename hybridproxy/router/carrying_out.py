"""Send a statement that reaches cold rows, between the steps of the mover that sees to those.

mover:  takes its turn, records it              changes the lake, publishes
proxy:                            sends it, as the caller                  answers
"""

from __future__ import annotations

import secrets
from collections.abc import Callable

from hybridproxy.mover.statements.launcher import Job, Launcher
from hybridproxy.mover.statements.messages import Outcome, WriteColumns
from hybridproxy.planner.plan import QueryError
from hybridproxy.router.retry import Failure
from hybridproxy.router.route import Work
from hybridproxy.router.session import R, RefusedError, Sending, Session
from hybridproxy.statements.marks import ACCOUNTED, recorded
from hybridproxy.statements.work import Order

_PROGRESS_SECONDS = 1.0


async def carry_out(
    launcher: Launcher, work: Work, query_id: str, session: Session[R], replica: R, sending: Sending
) -> Failure | None:
    """In place of `session.send`. Raises RefusedError."""
    sending = sending._replace(holds_end=True, holds_all=True)
    if not work.changes:
        return await session.send(replica, sending)
    order = Order(secrets.token_hex(8), query_id, work.changes, work.is_async)
    if statement := sending.attempt.statement:
        marked = statement.replace(ACCOUNTED, recorded(order.id))
        sending = sending._replace(attempt=sending.attempt._replace(statement=marked))
    job = launcher.start(order)
    try:
        await _until(job, "ready", session.show_progress)
    except BaseException:
        job.cancel()
        raise
    if job.ending is not None:
        raise RefusedError(_refusal(job))
    outcome: Outcome = "lost"
    try:
        if not (failure := await session.send(replica, sending)):
            outcome = "failed" if session.has_failed() else "acknowledged"
    finally:
        job.tell(outcome)
    if outcome == "acknowledged" and not work.is_async:
        await _until(job, "visible", session.show_progress)
        if job.ending is not None and "visible" not in job.reached:
            why = job.ending.get("error", "")
            raise RefusedError(
                QueryError("UNFINISHED", f"The hot table has had the statement. {why}")
            )
    return failure


async def write_columns(launcher: Launcher, work: Work, session: Session[R]) -> None:
    """After a change of columns. The views are right without it, so it fails no statement."""
    for name in work.new_columns:
        launcher.fill_later(name)
        if work.converts:
            job = launcher.start(WriteColumns(name, fills=False))
            if not work.is_async:
                await _until(job, "ended", session.show_progress)


async def _until(job: Job, stage: str, show_progress: Callable[[int, int], None]) -> None:
    while not await job.until(stage, _PROGRESS_SECONDS):
        show_progress(job.rows_done, job.rows_total)


def _refusal(job: Job) -> QueryError:
    ending = job.ending or {}
    why = ending.get("error", "Another mover has been at work for too long").rstrip(".")
    if code := ending.get("code"):  # the hot table would have said the same
        return QueryError(ending["name"], why, code)
    message = f"The statement cannot be carried out on cold rows. {why}\nNothing was done"
    return QueryError("NOT_IMPLEMENTED", message)
