"""Which derived tables are current: computed from exactly the rows that a segment serves.

A definition names no other. So one that holds a deleted row falls to the collector.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import DerivedTable, TableName, digest
from hybridproxy.tables.ddl.marks import DERIVED_KINDS
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition


def may_derive(segment: SegmentDefinition) -> bool:
    """A derived table can neither apply row policies nor fail for a column in conflict."""
    return not segment.access and not segment.column_conflict


def is_named_as_derived(name: str) -> bool:
    """For a table that is about to be made, and so has no mark yet."""
    return any(f"__{kind}__" in name for kind in DERIVED_KINDS)


def current_tables(
    definition: Definition,
    segment: SegmentDefinition,
    commit: Commit | None,
    replicas: Sequence[ReplicaObjects],
) -> tuple[DerivedTable, ...]:
    """The current ones that every replica has."""
    recipes = {mark: mark.recipe for mark in replicas[0].marks() if mark.recipe}
    if not recipes or not commit or not may_derive(segment):
        return ()
    _, covers = digests_of(definition, segment, commit)

    def is_current(name: TableName) -> bool:
        marks = (replica.mark(name) for replica in replicas)
        return all(mark and mark.covers == covers and not mark.is_filling for mark in marks)

    found = [
        DerivedTable(
            each.name, mark.name, each.keys, each.aggregates, each.kind, each.expression, each.terms
        )
        for mark, each in recipes.items()
        if is_current(mark.name)
    ]
    return tuple(sorted(found, key=lambda each: each.table))


def digests_of(
    definition: Definition, segment: SegmentDefinition, commit: Commit
) -> tuple[str, str]:
    """A mark's `basis` and `covers`."""
    basis = digest(commit.snapshot.reading, definition.columns, definition.timezone)
    paths = sorted(file.path for file in commit.snapshot.files)
    return basis, digest(basis, paths, definition.as_served.predicates()[segment.name])
