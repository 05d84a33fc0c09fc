"""Put a view's query in its place, where the view reads a table that is tiered in place.

SELECT * FROM report   ->   SELECT * FROM (SELECT count() FROM db.events) AS report
"""

from __future__ import annotations

from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.rewrite.substitute import rename
from hybridproxy.sql.splice import Edits


def inline_views(bound: Bound, context: Context, _: Probes) -> Edits:
    edits = Edits(bound.text)
    for mention, dependent in bound.dependents:
        if dependent.select:
            rename(mention, f"({dependent.select}\n)", edits)
    return edits
