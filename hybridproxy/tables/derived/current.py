"""Which derived tables are current: computed from exactly the rows that a segment serves.

A definition names no other. So one that holds a deleted row falls to the collector.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import DataFile, DerivedTable, TableName, digest
from hybridproxy.sql.lexer import unquote
from hybridproxy.tables.ddl.marks import DERIVED_KINDS
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.predicates import upper_bound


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


def served_files(
    definition: Definition, segment: SegmentDefinition, commit: Commit
) -> Sequence[DataFile]:
    """All but those whose statistics show that they were exported ahead, with every row."""
    files = commit.snapshot.files
    if not (bound := upper_bound(segment.where)):
        return files
    column, name = bound
    watermark = definition.as_served.watermarks[name]
    if watermark.number is None or unquote(watermark.subject) != column:
        return files
    end = watermark.number * 1_000_000
    return [file for file in files if column not in file.spans or file.spans[column][0] < end]


def digests_of(
    definition: Definition, segment: SegmentDefinition, commit: Commit
) -> tuple[str, str]:
    """A mark's `basis` and `covers`."""
    basis = digest(commit.snapshot.reading, definition.columns, definition.timezone)
    paths = sorted(file.path for file in served_files(definition, segment, commit))
    return basis, digest(basis, paths, definition.as_served.predicates()[segment.name])
