"""Have MergeTree test the caller's filter before the segment predicate.

WHERE day >= '2025-07-01' AND user = 7  ->  WHERE user = 7 AND day >= '2025-07-01', in that order

ClickHouse reads the narrowest column first. That is mostly the predicate's, which nearly every row
passes once partitions are pruned. Among several filters of the caller's, it knows best.
"""

from __future__ import annotations

from dataclasses import replace

from hybridproxy.planner.analyze.resolved import columns_in
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.rewrite.scan import is_direct_merge_tree
from hybridproxy.planner.rewrite.split import Split

_AS_WRITTEN = "allow_reorder_prewhere_conditions = 0"


def predicate_last(split: Split) -> None:
    scan, first = split.input.scan, split.input.scan.table.segments[0]
    branch = split.branches.get(first)
    if not isinstance(branch, Branch) or not is_direct_merge_tree(first):
        return
    if split.reads.rolled_up or split.input.joined or branch.scan.prewhere:
        return
    match branch.scan.where:
        case [Expression() as predicate, Expression() as only]:
            partitioned = columns_in(predicate.expr) <= scan.columns_of(first.partition_key)
            # An index leaves so few rows that the setting would cost more than it saves.
            if partitioned and not columns_in(only.expr) & scan.indexed_columns(first):
                settings = [*branch.settings, _AS_WRITTEN]
                split.branches[first] = replace(branch.where(only, predicate), settings=settings)
