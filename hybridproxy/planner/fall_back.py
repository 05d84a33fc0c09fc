"""Leave a statement to the published view, unless the view would silently change its meaning."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hybridproxy.model import HybridTable
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError, Verdict


def view_plan(
    tables: Iterable[HybridTable], why_not: NotApplicable, statement: str | None, modified: bool
) -> Plan:
    """`modified` says that FINAL or SAMPLE follows a hybrid name."""
    verdicts = tuple(
        Verdict(table.name, segment.name, True, "the view reads every segment")
        for table in tables
        for segment in table.segments
    )
    error = None
    if modified:
        message = (
            f"This query must go through the hybrid table's view ({why_not.detail}), which would "
            "ignore FINAL and SAMPLE. For FINAL, use SETTINGS final = 1"
        )
        error = QueryError("NOT_IMPLEMENTED", message)
    return Plan("view", statement, verdicts, why_not, error)


def unread_plan(text: str, tables: Iterable[HybridTable], why_not: NotApplicable) -> Plan:
    """For a text that was not parsed, by its words alone."""
    named, modified = [], False
    for table in tables:
        name = rf"(?<![\w$]){re.escape(table.name.name)}(?![\w$])"
        if re.search(name, text):
            named.append(table)
            modifier = rf"{name}[`\"]?\s+(?i:(AS\s+)?(\S+\s+)?(FINAL|SAMPLE)\b)"
            modified |= bool(re.search(modifier, text))
    return view_plan(named, why_not, None, modified) if named else Plan("passthrough")
