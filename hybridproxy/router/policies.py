"""The row policies on a hybrid name, as a filter that a rewrite can carry."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from hybridproxy.model import HybridTable
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable, Plan, QueryError
from hybridproxy.router.callers import Caller
from hybridproxy.tables.access import Policy, policies_digest, policies_on


def row_filter(
    policies: list[Policy], table: HybridTable, caller: Caller, functions: Functions
) -> str | NotApplicable | None:
    """The caller's filter on the hybrid name. None if no policy there is the caller's."""
    own = [
        p for p in policies if p.covers(table.name) and p.condition and p.applies_to(caller.names)
    ]
    if not own:
        return None
    permitted = " OR ".join(f"({p.condition})" for p in own if not p.restrictive)
    terms = [f"({p.condition})" for p in own if p.restrictive]
    if permitted:
        terms.insert(0, f"({permitted})")
    condition = " AND ".join(terms)
    plain = all(p.table == table.name.name for p in own)
    if plain and read_predicate(condition, table, functions):
        return condition
    return NotApplicable(
        "row_policy", f"a row policy on {table.name} is more than a test of columns"
    )


def without_open_views(
    plan: Plan, policies: list[Policy], tables: Collection[HybridTable], caller: Caller
) -> Plan:
    """Without a lake, the view of a table in place does not apply the table's policies to its
    other segments. So it may not stand in for a plan that does."""
    if not plan.reads or plan.error:
        return plan
    if plan.kind != "view":
        if not plan.fallback:
            return plan
        fallback = without_open_views(plan.fallback, policies, tables, caller)
        if fallback is plan.fallback:
            return plan
        return replace(plan, fallback=None if fallback.error else fallback)
    read = {verdict.table for verdict in plan.verdicts}
    for table in tables:
        own = [policy for policy in policies if policy.table == table.name.name]
        is_open = table.in_place and not table.hot_tables and table.name in read
        if is_open and _hides_rows(policies_on(own, [table.name]), caller):
            why = plan.not_applicable.detail if plan.not_applicable else "it was not planned"
            message = (
                f"This query must go through {table.view} ({why}), which does not apply your row "
                f"policy on {table.name} to its other segments. Query {table.view} by that name "
                "if they have policies of their own"
            )
            return Plan("view", error=QueryError("ACCESS_DENIED", message))
    return plan


def touch_segments(policies: list[Policy], table: HybridTable) -> bool:
    behind = [name for s in table.segments for name in (s.relation, *s.underlying)]
    behind += table.hot_tables
    return any(policy.covers(name) for policy in policies for name in behind)


def is_carried(table: HybridTable) -> bool:
    """Whether each segment applies the policies on the hybrid name by itself."""
    has_lake = bool(table.hot_tables)
    return table.in_place and has_lake and len(table.without_late_rows.segments) == 2


def may_hide_rows(policies: list[Policy], table: HybridTable, caller: Caller) -> bool:
    """Whether a policy of the hot table that names the caller may keep a row from it."""
    return any(_hides_rows(policies_on(policies, [name]), caller) for name in table.hot_tables)


def _hides_rows(policies: list[Policy], caller: Caller) -> bool:
    own = [policy for policy in policies if policy.applies_to(caller.names)]
    if any(policy.restrictive for policy in own):
        return True
    return bool(own) and all(policy.condition != "1" for policy in own)


def is_ahead_of_views(policies: list[Policy], table: HybridTable) -> bool:
    """Whether the hot table's policies are others than the lake's views were made for."""
    is_published = policies_digest(policies, table.hot_tables) in table.access.split(" ")
    return not is_published
