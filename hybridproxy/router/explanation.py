"""A plan, for people."""

from __future__ import annotations

from hybridproxy.planner.plan import Change, Plan

_KINDS = {
    "passthrough": "no hybrid table is read",
    "single": "at most one segment is read",
    "pushdown": "each segment computes a partial result",
    "union": "the segments' rows are gathered first",
    "view": "the published view answers",
}
_SOURCES = {
    "located": "only the pages that a local table points to are read from the lake",
    "local": "the local columns are read, and not the lake",
}


def explanation(plan: Plan, sql: str, caching: bool) -> str:
    if plan.error and not plan.verdicts:
        return f"Refused: {plan.error.message}."
    if plan.guarded and plan.kind == "passthrough":
        return _of_a_change(plan, sql)
    lines = [f"Plan: {plan.kind} ({_KINDS[plan.kind]})"]
    if plan.not_applicable:
        lines.append(f"Why not faster: {plan.not_applicable.detail} [{plan.not_applicable.reason}]")
    if plan.verdicts:
        lines.append("Segments:")
    for verdict in plan.verdicts:
        state = "kept" if verdict.kept else "pruned"
        lines.append(f"  {verdict.table} {verdict.segment}: {state}, {verdict.why}")
    for table, segment, source in plan.sources:
        if source in _SOURCES:
            lines.append(f"Of {table} {segment}, {_SOURCES[source]}.")
    if plan.error:
        return "\n".join([*lines, f"Refused: {plan.error.message}."])
    if shortcut := plan.shortcut:
        cheaper = shortcut.plan.statement
        lines.append(f"Tried first, on the first segment alone: {cheaper}")
    if plan.kind != "passthrough":
        lines.append(f"Cache: {_cache(plan) if caching else 'off, since cache.max_size is 0'}")
    return "\n".join([*lines, "Statement:", plan.statement or sql])


def _of_a_change(plan: Plan, sql: str) -> str:
    """The checks are not run, since their answers tell of rows."""
    if plan.changes:
        lines = [line for change in plan.changes for line in _of_cold_rows(change)]
    elif not plan.checks:
        lines = ["Plan: passthrough (no cold row has to be rewritten)"]
    else:
        lines = ["Plan: refused if it concerns a cold row, and otherwise sent as below"]
        lines.append(f"The refusal: {plan.checks[0].error.message}.")
    return "\n".join([*lines, "Statement:", plan.statement or sql])


def _of_cold_rows(change: Change) -> list[str]:
    cold = change.cold
    lines = [f"Plan: {cold.kind} is recorded, and carried out on the cold rows of {cold.table} too"]
    if change.looks:
        lines.append("Unless a look at the cold rows finds none that it concerns")
    if cold.brings_back:
        lines.append(f"First the hot table gets back the partitions with: {cold.brings_back}")
    lines += [f"The lake gets: {alteration.command}" for alteration in cold.alterations]
    if cold.successors is not None:
        lines.append("The lake goes wherever the table goes")
    return lines


def _cache(plan: Plan) -> str:
    if not plan.reuse:
        return f"off, since {plan.not_reusable}"
    notes = []
    for branch in plan.reuse.branches:
        whole = sum(map(len, branch.middle.runs)) if branch.middle else 0
        parts = []
        if whole:
            parts.append("1 whole slice" if whole == 1 else f"{whole} whole slices")
        if branch.edge:
            kept = "computed each time" if branch.edge.follows_clock else "for this exact filter"
            parts.append(f"the {'edge' if whole else 'result'} {kept}")
        notes.append(f"segment {branch.segment.name} is remembered as {' and '.join(parts)}")
    return f"on, {'; '.join(notes)}"
