"""Read the hot rows and the late ones in one branch, where their table holds no others.

hot WHERE day >= '2025-07-01'  UNION ALL  hot WHERE day < '2025-07-01'    ->    hot

That spares a branch, and with no predicate left the table's projections can answer.
"""

from __future__ import annotations

from dataclasses import replace

from hybridproxy.model import HybridTable
from hybridproxy.planner.prune.segments import Survivors


def whole_hot_table(table: HybridTable, survivors: Survivors) -> Survivors:
    """With one segment, under the first one's name, in place of those two."""
    hot = table.segments[0]
    late = next((each for each in survivors if each.late and each.relation == hot.relation), None)
    if not late or late.restriction or hot not in survivors:
        return survivors
    is_everything = not table.allow_gaps and sum(not each.late for each in table.segments) == 2
    where = "1" if is_everything else f"({hot.where}) OR ({late.where})"
    implied = [expr for expr in survivors[hot] if expr in survivors[late]]
    others = {segment: each for segment, each in survivors.items() if segment not in (hot, late)}
    return {replace(hot, where=where, late=True): implied, **others}
