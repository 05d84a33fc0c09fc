"""A segment's objects, named after what they are. It does no I/O.

The reader and the views of one segment make a generation, whose names end in a digest of their
text. So an object is never changed: whatever would change it gives another generation.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hybridproxy.model import TableName, digest
from hybridproxy.tables.ddl import lake, views
from hybridproxy.tables.ddl.marks import Mark
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.fence.publish import Fences
from hybridproxy.tables.sources import SegmentSource


class WantedView(NamedTuple):
    mark: Mark
    body: str  # what follows its name in CREATE VIEW


class Generation(NamedTuple):
    """On one replica. Replicas have accounts and versions of their own, so texts may differ."""

    reader: Mark | None  # of the table that reads one Iceberg commit
    views: Sequence[WantedView]


def generation_on(
    replica: ReplicaObjects,
    definition: Definition,
    segment: SegmentDefinition,
    source: SegmentSource,
    fences: Fences,
) -> Generation:
    """A new kind of object joins here, and in `Definition.objects`."""
    if segment.iceberg:
        bodies = lake.lake_views(
            definition, segment, source, fences.of_lake_views(replica, segment)
        )
        bodies |= fences.late_views(definition, segment)
    else:
        bodies = views.segment_views(definition, segment, source)
    snapshot = source.commit.snapshot.metadata_location if source.commit else ""
    owner, identity = definition.name, definition.identity(segment)

    def view(name: TableName, body: str) -> WantedView:
        mark = Mark(
            name=name,
            owner=owner,
            identity=identity,
            columns=digest(definition.columns),
            snapshot="" if segment.has_reader else snapshot,
            text=digest(body),
            reads=bool(source.columns),
            fit=fit_of(definition, segment, source),
            access=segment.access,
        )
        return WantedView(mark, body)

    reader = None
    if snapshot and segment.has_reader:
        reader = Mark(name=segment.reader, owner=owner, identity=identity, snapshot=snapshot)
    return Generation(reader, [view(name, body) for name, body in bodies.items()])


def name_of(unnamed: Iterable[Generation]) -> str:
    """Given each replica's objects, as they would be with no generation in their names.

    A reader's own text is left out, since it holds credentials that may differ between files.
    """
    marks = {repr((each.reader, [view.mark for view in each.views])) for each in unnamed}
    return digest(sorted(marks))[:8]


def fit_of(definition: Definition, segment: SegmentDefinition, source: SegmentSource) -> str:
    return digest(digest(definition.columns), source.columns, segment.where)


def plain_view(definition: Definition, segment: SegmentDefinition) -> WantedView | None:
    """For people: the current typed view, under a name that stays. No object of ours reads it."""
    if not (name := segment.plain_view):
        return None
    body = views.reading(definition, segment.relation)
    identity = definition.identity(segment)
    return WantedView(
        Mark(name=name, owner=definition.name, identity=identity, text=digest(body)), body
    )
