"""The row policies on a hybrid name, as a filter that a rewrite can carry."""

from __future__ import annotations

from hybridproxy.model import HybridTable
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable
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
    restricted = [f"({p.condition})" for p in own if p.restrictive]
    condition = " AND ".join([f"({permitted})", *restricted])
    plain = permitted and all(p.table == table.name.name for p in own)
    if plain and read_predicate(condition, table, functions):
        return condition
    return NotApplicable(
        "row_policy", f"a row policy on {table.name} is more than a test of columns"
    )


def touch_segments(policies: list[Policy], table: HybridTable) -> bool:
    behind = [name for s in table.segments for name in (s.relation, *s.underlying)]
    behind += table.hot_tables
    return any(policy.covers(name) for policy in policies for name in behind)


def is_carried(table: HybridTable) -> bool:
    """Whether each segment applies the policies on the hybrid name by itself."""
    has_lake = bool(table.hot_tables)
    return table.in_place and has_lake and len((table.settled or table).segments) == 2


def may_hide_rows(policies: list[Policy], table: HybridTable, caller: Caller) -> bool:
    """Whether a policy of the hot table that names the caller may keep a row from it."""
    for name in table.hot_tables:
        own = [p for p in policies_on(policies, [name]) if p.applies_to(caller.names)]
        opens_all = any(p.condition == "1" and not p.restrictive for p in own)
        if own and (not opens_all or any(p.restrictive for p in own)):
            return True
    return False


def is_ahead_of_views(policies: list[Policy], table: HybridTable) -> bool:
    """Whether the hot table's policies are others than the lake's views were made for."""
    is_published = policies_digest(policies, table.hot_tables) in table.access.split(" ")
    return not is_published
