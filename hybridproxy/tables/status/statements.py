"""Statements that reach cold rows, for people. Their text is never shown."""

from __future__ import annotations

from datetime import UTC, datetime

from hybridproxy.ledger.statements import Statement
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.status.model import StatementStatus

_STAGES = {
    "sending": "is with ClickHouse",
    "altering": "is being carried out on the lake",
    "settling": "shows in queries, and waits for the hot table's mutation",
    "done": "is done",
}


def described(statement: Statement | StatementStatus) -> str:
    return f"The {statement.kind} of {_when(statement.at)}"


def under_way(definition: Definition) -> tuple[StatementStatus, ...]:
    found = [_status(statement) for statement in definition.pending]
    if parting := definition.parting:
        found.append(
            StatementStatus(parting.kind, parting.at, "sending", "takes the history along")
        )
    elif definition.is_catching_up and not definition.is_half_done:
        first = definition.bypasses[0]
        doing = "went round the proxy, and has yet to be followed"
        found.append(StatementStatus("mutation", first.at, "altering", doing, first.rows))
    return tuple(found)


def history_of(definition: Definition) -> list[str]:
    """A line for each recent one, the oldest first."""
    lines = []
    for statement in definition.statements:
        if not statement.is_pending:
            how = "was given up" if statement.is_given_up else "is done"
            undo = ", and can be undone" if statement.snapshots else ""
            lines.append(f"{described(statement)} {how}{undo}. Cold rows: {statement.rows:,}.")
    lines += map(summary, under_way(definition))
    for former in definition.former:
        until, lake = _when(former.at), former.lake.table
        lines.append(f"The table that had this name until {until} has its history in {lake}.")
    return lines


def summary(status: StatementStatus) -> str:
    if status.error:
        return f"{described(status)} does not get on: {status.error}"
    return f"{described(status)} {status.doing}. Cold rows: {status.rows:,}."


def _status(statement: Statement) -> StatementStatus:
    stage = statement.stage
    return StatementStatus(
        statement.kind, statement.at, stage, _STAGES[stage], statement.rows, statement.error
    )


def _when(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
