"""Tell ClickHouse how to read the lake's files for a branch. No answer rests on these settings.

SELECT * FROM cold WHERE trace_id = 'a1'
->  (SELECT * FROM cold WHERE trace_id = 'a1' SETTINGS remote_read_min_bytes_for_seek = 262144)
"""

from __future__ import annotations

from dataclasses import replace

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.operators import Branch
from hybridproxy.planner.rewrite.pushdown_limit import is_lookup
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.types import Type, parse_type


def tune_reader(split: Split) -> None:
    scan = split.input.scan
    for segment, branch in split.branches.items():
        if not isinstance(branch, Branch) or split.source_of(segment) not in ("lake", "located"):
            continue
        reads_few_pages = segment in split.reads.located or is_lookup(split.input.scope)
        settings = scan.reader_settings(segment, reads_few_pages)
        if not reads_few_pages and _should_filter_last(split, segment):
            settings.append("optimize_move_to_prewhere = 0")
        split.branches[segment] = replace(branch, settings=[*branch.settings, *settings])


def _should_filter_last(split: Split, segment: Segment) -> bool:
    """To filter first costs the reader about as much again, and spares only the other columns."""
    if segment not in split.reads.stored or not split.aggregation:
        return False
    read = resolved.columns_in(*split.exports.exprs.values())
    filtered = resolved.columns_in(*split.input.filters)
    if len(filtered) == 1 and read <= filtered:
        return True
    kinds = (parse_type(split.input.scan.column_type(name)) for name in read)
    return split.passes_many_rows and all(map(_is_narrow, kinds))


def _is_narrow(kind: Type) -> bool:
    core = kind.core
    few = kind.name == "LowCardinality" or core.is_enum
    return few or core.is_number or core.is_date or core.is_time
