"""Which derived tables are current: computed from exactly the rows that a segment serves.

A definition names no other. So one that holds a deleted row falls to the collector.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.iceberg.storage import Commit
from hybridproxy.model import DerivedTable, digest
from hybridproxy.tables.ddl.marks import DERIVED_KINDS, Mark, Recipe
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.definition import Definition, SegmentDefinition


def may_derive(segment: SegmentDefinition) -> bool:
    """A derived table can neither apply row policies nor fail for a column in conflict."""
    return not segment.access and not segment.column_conflict


def mark_for(
    definition: Definition, segment: SegmentDefinition, commit: Commit, recipe: Recipe
) -> Mark:
    """The name and the mark of the table that this recipe gives at this commit."""
    basis, covers = _digests(definition, segment, commit)
    suffix = digest(covers, list(recipe.keys), recipe.aggregates)[:8]
    name = segment.view._replace(name=f"{segment.view.name}__{recipe.kind}__{suffix}")
    return Mark(name=name, owner=definition.name, recipe=recipe, basis=basis, covers=covers)


def is_named_as_derived(name: str) -> bool:
    """For a table that is still being filled, and so has no mark yet."""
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
    _, covers = _digests(definition, segment, commit)
    found = [
        DerivedTable(recipe.name, mark.name, recipe.keys, recipe.aggregates, recipe.kind)
        for mark, recipe in recipes.items()
        if mark.covers == covers and all(replica.mark(mark.name) for replica in replicas)
    ]
    return tuple(sorted(found, key=lambda each: each.table))


def _digests(definition: Definition, segment: SegmentDefinition, commit: Commit) -> tuple[str, str]:
    """A mark's `basis` and `covers`."""
    basis = digest(commit.snapshot.reading, definition.columns, definition.timezone)
    paths = sorted(file.path for file in commit.snapshot.files)
    return basis, digest(basis, paths, definition.predicates()[segment.name])
