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
    if not late or late.past_offsets or hot not in survivors:
        return survivors
    where = f"({hot.where}) OR ({late.where})" if table.allow_gaps else "1"
    implied = [expr for expr in survivors[hot] if expr in survivors[late]]
    others = {segment: each for segment, each in survivors.items() if segment not in (hot, late)}
    return {replace(hot, where=where, late=True): implied, **others}
