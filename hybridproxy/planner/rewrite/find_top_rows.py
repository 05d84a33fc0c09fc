"""Find the top rows among the local columns, and read from the lake only the pages of their times.

SELECT * FROM cold ORDER BY duration DESC LIMIT 5
->  SELECT * FROM cold WHERE time IN (SELECT time FROM cold__local ORDER BY duration DESC LIMIT 5)
    ORDER BY duration DESC LIMIT 5
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.operators import Branch
from hybridproxy.planner.rewrite.pushdown_cost import has_few_values
from hybridproxy.planner.rewrite.read_stored import column_in_filter
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import concat, join
from hybridproxy.sql.types import parse_type

_MAX_ROWS = 1000  # more would lie in most pages


def find_top_rows(split: Split) -> None:
    source, top = split.input, split.top_rows
    if not top or top.rows > _MAX_ROWS or split.cache.forbidden or source.joined:
        return
    # A remembered result must not rest on the time of day, nor may a subquery be run twice.
    if (
        source.traits & (resolved.CLOCK | resolved.LOOKUP)
        or source.scope.settings.against_caching()
    ):
        return
    for segment, branch in split.branches.items():
        if split.source_of(segment) != "lake" or not isinstance(branch, Branch):
            continue
        if times := _times_of_top_rows(split, segment):
            time, finder = times
            among = concat(time, " IN (", finder, ")")
            split.branches[segment] = branch.where(among, *branch.scan.where)
            split.reads.located.add(segment)


def _times_of_top_rows(split: Split, segment: Segment) -> tuple[str, Branch] | None:
    """A column, and a query of its values in all rows that can be among the top ones."""
    assert split.top_rows
    source, (order, rows, with_ties) = split.input, split.top_rows
    scan = source.scan.copy()
    name = _finest_time(split, segment)
    needed = {name, *resolved.columns_in(*source.filters)}
    known = list(
        itertools.takewhile(
            lambda key: scan.local_columns(segment, needed | resolved.columns_in(key[0])), order
        )
    )
    in_lake = name and column_in_filter(split, segment, name)
    if not in_lake or not known or not scan.read_locally(segment, needed):
        return None
    time = f"{identifier(source.qualifier)}.{identifier(name)}"
    keys = [concat(source.sql(expr), direction) for expr, direction in known]
    limit = f" LIMIT {rows}"
    # Rows that tie with the last one may belong to the answer. If the time is a key, they share it.
    if not any(expr.kind == "column" and expr.name == name for expr, _ in known):
        if len(known) == len(order) and not with_ties:
            keys.append(time)  # any will do, but each piece of a cached branch must take the same
        elif all(has_few_values(expr, scan) for expr, _ in known):
            return None
        else:
            limit += " WITH TIES"
    local_rows = replace(source, scan=scan).rows(segment)
    return in_lake, Branch(time, local_rows, concat(" ORDER BY ", join(", ", keys), limit))


def _finest_time(split: Split, segment: Segment) -> str:
    """A local column by which the lake's pages can be skipped. Empty if there is none."""
    scan = split.input.scan
    keyed = scan.columns_of(segment.where, scan.table.segments[0].sorting_key or "0")
    kinds = {name: parse_type(scan.column_type(name)) for name in sorted(keyed)}
    usable = [
        name for name in kinds if not kinds[name].nullable and scan.local_columns(segment, {name})
    ]
    times = [name for name in usable if kinds[name].core.is_time]
    return next(iter(times or [name for name in usable if kinds[name].core.is_date]), "")
