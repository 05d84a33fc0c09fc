"""The feeders of an Iceberg segment: the MergeTree segments whose rows movers take to it."""

from __future__ import annotations

from hybridproxy.config.fragments import watermarks_in
from hybridproxy.sql.engines import is_merge_tree, merging_mode
from hybridproxy.tables.definition import Definition, SegmentDefinition


def feeders_of(definition: Definition, lake: SegmentDefinition) -> list[SegmentDefinition]:
    """The segment that takes inserts, and those that share a watermark with the lake."""
    first = definition.segments[0]
    return [
        segment
        for segment in definition.segments
        if is_merge_tree(segment.engine) and (segment is first or is_adjacent(segment, lake))
    ]


def is_adjacent(segment: SegmentDefinition, lake: SegmentDefinition) -> bool:
    """Whether a move of a watermark passes rows between the two."""
    return not set(watermarks_in(segment.where)).isdisjoint(watermarks_in(lake.where))


def can_show_late_rows(definition: Definition, feeder: SegmentDefinition) -> bool:
    """Whether its rows have the types of the first segment's, and merge as those do."""
    first = definition.segments[0]
    if feeder is first:
        return True
    if not feeder.direct or merging_mode(feeder.engine) != merging_mode(first.engine):
        return False
    keys = [(each.sorting_key, each.engine_arguments) for each in (first, feeder)]
    return not merging_mode(first.engine) or keys[0] == keys[1]


def shows_late_rows_of(definition: Definition, lake: SegmentDefinition, origin: str) -> bool:
    """Whether the views serve those rows of a source that the lake should have, and lacks."""
    shown = (each for each in feeders_of(definition, lake) if can_show_late_rows(definition, each))
    return bool(lake.has_late_rows) and any(each.origin == origin for each in shown)
