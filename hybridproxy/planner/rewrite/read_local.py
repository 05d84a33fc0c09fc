"""Read an Iceberg segment's rows from its local columns, where those are all that a branch needs.

SELECT pod, count() FROM cold WHERE day < '2025-07-01' GROUP BY pod
->  SELECT pod, count() FROM cold__local GROUP BY pod
"""

from __future__ import annotations

from hybridproxy.planner.rewrite.split import Split


def read_local(split: Split) -> None:
    scan, columns = split.input.scan, split.input.columns_read()
    for segment in split.branches:
        # A bare count is left to the files' statistics, which go by the predicate's columns.
        if scan.read_locally(segment, columns or scan.columns_of(segment.where)):
            split.branches[segment] = split.branch(segment)
