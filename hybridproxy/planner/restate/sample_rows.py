"""A number of rows cannot be shared out among segments, but a ratio can.

FROM events SAMPLE 20000000   ->   FROM events SAMPLE 20000000/81234567
"""

from __future__ import annotations

import re

from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.sql.splice import Edits


def sample_rows(bound: Bound, context: Context, probes: Probes) -> Edits:
    edits = Edits(bound.text)
    for source, (mention, *_) in bound.mentions.items():
        size = source.sample[0] if source.sample else ""
        if not re.fullmatch(r"\d{1,18}(\.0*)?([eE]\d)?", size) or float(size) <= 1:
            continue
        assert mention.table
        if counted := probes.ask(f"SELECT count() FROM {mention.table.view.sql}"):
            wanted, total = int(float(size)), int(counted[0][0])
            start = bound.text.upper().rindex("SAMPLE", source.start, source.end)
            start = bound.text.index(size, start)
            edits.replace(start, start + len(size), f"{wanted}/{total}" if wanted < total else "1")
    return edits
