"""What the kind of a join allows."""

from __future__ import annotations

from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.sql.tree import Join, Node


def _strictness(join: Join, scope: Scope) -> str:
    for word in ("NATURAL", "ASOF", "SEMI", "ANTI", "ANY", "ALL"):
        if word in join.words:
            return word
    if join.kind in (",", "CROSS"):
        return "ALL"
    return scope.settings.get("join_default_strictness", "ALL").upper()


def _pairs_all(join: Join, scope: Scope, *kinds: str) -> bool:
    return join.kind in kinds and _strictness(join, scope) == "ALL"


def keeps_left_rows_apart(join: Join, scope: Scope) -> bool:
    """Whether what a left row becomes depends on no other left row."""
    if join.kind == "LEFT":
        return _strictness(join, scope) != "NATURAL"
    return _pairs_all(join, scope, "INNER", "CROSS", ",")


def can_go_into_branches(join: Join, scope: Scope) -> bool:
    # Each branch could pick another of several matching rows for ANY, SEMI and ASOF.
    # A CROSS JOIN is never GLOBAL, so a shard would look for the table by itself.
    return "LOCAL" not in join.words and _pairs_all(join, scope, "LEFT", "INNER")


def _later_joins(side: TableExpression) -> list[Join]:
    inputs = side.scope.inputs
    return [each.source.join for each in inputs[inputs.index(side) + 1 :] if each.source.join]


def filters_before_join(side: TableExpression) -> bool:
    """Whether a WHERE on this side's columns may as well be applied before the joins."""
    own, scope = side.source.join, side.scope
    if own and not _pairs_all(own, scope, "INNER", "CROSS", ",", "RIGHT"):
        return False
    return all(keeps_left_rows_apart(join, scope) for join in _later_joins(side))


def on_filters(side: TableExpression) -> list[Node]:
    """The ON conditions that a row of this side must meet to appear at all."""
    own, scope = side.source.join, side.scope
    found = [own.on] if own and own.on and _pairs_all(own, scope, "INNER", "LEFT") else []
    if filters_before_join(side):
        found += [j.on for j in _later_joins(side) if j.on and _pairs_all(j, scope, "INNER")]
    return found
