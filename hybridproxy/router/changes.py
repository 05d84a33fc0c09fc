"""Ask ClickHouse, as the caller, whether a statement leaves work for a mover, and may."""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.planner.changes.subqueries import as_subquery
from hybridproxy.planner.fall_back import MAX_LENGTH
from hybridproxy.planner.plan import Change, Evaluated, QueryError
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.statements.work import ColdChange

_MAX_RESTATED = MAX_LENGTH - 1024  # and room for its mark
# They bind a caller's queries, and not its mutations.
_LIMITS = (Code.TOO_MANY_ROWS, Code.TOO_MANY_BYTES, Code.TIMEOUT_EXCEEDED, Code.TOO_SLOW)


async def work_for_movers(
    changes: Sequence[Change], runner: ProbeRunner
) -> tuple[ColdChange, ...] | QueryError:
    """Raises ClickHouseError for a statement that ClickHouse cannot make sense of."""
    found = []
    for change in changes:
        if not await _may_reach_a_row(change, runner):
            continue
        grants = ", ".join(change.grants)
        if not await runner.is_granted(grants):
            return QueryError(
                "ACCESS_DENIED", f"Not enough privileges. It takes the grant {grants}"
            )
        if change.trial:  # the mover will evaluate it with its own rights
            await runner.rows(change.trial)
        found.append(change.cold)
    return tuple(found)


async def _may_reach_a_row(change: Change, runner: ProbeRunner) -> bool:
    try:
        return not change.looks or any([await runner.rows(q) != [[0]] for q in change.looks])
    except ClickHouseError as error:
        if error.code not in (Code.ACCESS_DENIED, *_LIMITS):
            raise
        return True  # an account may change rows that it may not read


async def restated(pieces: Sequence[str | Evaluated], runner: ProbeRunner) -> str | QueryError:
    """The statement, with the rows of its subqueries on its own table written in."""
    too_long = QueryError(
        "NOT_IMPLEMENTED",
        "A subquery that reads the table itself is evaluated first, and its rows would make the "
        f"statement longer than {MAX_LENGTH // 1024} KB. Put them into a table, and read that"
        "\nNothing was done",
    )
    texts = []
    for piece in pieces:
        if isinstance(piece, str):
            texts.append(piece)
            continue
        try:
            [[type_name, state]] = await runner.rows(piece.question)
        except OverflowError:
            return too_long
        texts.append(as_subquery(type_name, state))
    text = "".join(texts)
    return too_long if len(text) > _MAX_RESTATED else text
