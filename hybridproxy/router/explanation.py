"""A plan, for people."""

from __future__ import annotations

from hybridproxy.planner.plan import Plan

_KINDS = {
    "passthrough": "no hybrid table is read",
    "single": "at most one segment is read",
    "pushdown": "each segment computes a partial result",
    "union": "the segments' rows are gathered first",
    "view": "the published view answers",
}


def explanation(plan: Plan, sql: str, caching: bool) -> str:
    if plan.error and not plan.verdicts:
        return f"Refused: {plan.error.message}."
    if plan.guarded and plan.kind == "passthrough":
        headline = "Plan: passthrough (no cold row has to be rewritten)"
        return "\n".join([headline, "Statement:", plan.statement or sql])
    lines = [f"Plan: {plan.kind} ({_KINDS[plan.kind]})"]
    if plan.not_applicable:
        lines.append(f"Why not faster: {plan.not_applicable.detail} [{plan.not_applicable.reason}]")
    if plan.verdicts:
        lines.append("Segments:")
    for verdict in plan.verdicts:
        state = "kept" if verdict.kept else "pruned"
        lines.append(f"  {verdict.table} {verdict.segment}: {state}, {verdict.why}")
    if plan.error:
        return "\n".join([*lines, f"Refused: {plan.error.message}."])
    if shortcut := plan.shortcut:
        cheaper = shortcut.statement
        lines.append(f"Tried first, on the first segment alone: {cheaper}")
    if plan.kind != "passthrough":
        lines.append(f"Cache: {_cache(plan) if caching else 'off, since cache.max_size is 0'}")
    return "\n".join([*lines, "Statement:", plan.statement or sql])


def _cache(plan: Plan) -> str:
    if not plan.reuse:
        return f"off, since {plan.not_reusable}"
    notes = []
    for branch in plan.reuse.branches:
        whole = sum(map(len, branch.middle.runs)) if branch.middle else 0
        parts = [f"{whole} whole slice{'s' * (whole != 1)}"] * bool(whole)
        if branch.edge:
            kept = "computed each time" if branch.edge.follows_clock else "for this exact filter"
            parts.append(f"the {'edge' if whole else 'result'} {kept}")
        notes.append(f"segment {branch.segment.name} is remembered as {' and '.join(parts)}")
    return f"on, {'; '.join(notes)}"
