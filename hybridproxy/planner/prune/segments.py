"""Leave out the segments that cannot hold a row which the query's filters let through.

SELECT ... FROM (SELECT * FROM events) WHERE day >= '2025-08-01'    reads hot, not cold

It also tells which conditions a segment predicate implies. Without them, projections can be used.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from hybridproxy.model import HybridTable, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.joins import filters_before_join, on_filters
from hybridproxy.planner.analyze.predicates import Predicate, read_predicate
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangle, Range, domain_of
from hybridproxy.planner.prune.evaluator import RangeEvaluator
from hybridproxy.planner.prune.key_condition import (
    Compare,
    Junction,
    KeyCondition,
    Member,
    leaves,
    restate,
)
from hybridproxy.planner.prune.wrapping import is_within_calendar
from hybridproxy.sql.quote import literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.types import parse_type

# The segments that are left, each with the conditions that all its rows are known to meet.
Survivors = Mapping[Segment, Collection[ResolvedExpr]]
Place = tuple[Segment, Hyperrectangle]


def surviving(mention: TableExpression, text: str, context: Context, probes: Probes) -> Survivors:
    """The segments that the mention must read. It also sets its `pruned_by_statistics`."""
    table = mention.table
    assert table
    if mention.scope.settings.unclear():
        return dict.fromkeys(table.segments, ())
    places = [
        (segment, rect)
        for segment in table.segments
        for rect in context.hyperrectangles.get((table.name, segment.name), ({},))
    ]
    kept, wrapping = _survivors(mention, text, context, probes, places)
    narrowed = [
        (s, _narrowed_by_statistics(table, s, rect, wrapping, context)) for s, rect in places
    ]
    mention.pruned_by_statistics = []
    if narrowed != places:
        fewer, _ = _survivors(mention, text, context, probes, narrowed)
        mention.pruned_by_statistics = [segment for segment in kept if segment not in fewer]
    return {s: implied for s, implied in kept.items() if s not in mention.pruned_by_statistics}


def _narrowed_by_statistics(
    table: HybridTable, segment: Segment, rect: Hyperrectangle, wrapping: set[str], context: Context
) -> Hyperrectangle:
    """The ranges without the far dates, at which functions wrap round, if no file holds any."""
    snapshot = None if segment.late else context.snapshot(table, segment)
    narrowed = dict(rect)
    if not snapshot:
        return narrowed
    for column in table.columns:
        domain = domain_of(column.type) if column.name in rect else None
        if not domain or not domain.temporal:
            continue
        within = rect[column.name].intersect(Range(*domain.calendar_span()))
        matters = within.empty or column.name in wrapping
        if matters and is_within_calendar(snapshot, column.name, domain):
            narrowed[column.name] = within
    return narrowed


def _survivors(
    mention: TableExpression, text: str, context: Context, probes: Probes, places: list[Place]
) -> tuple[Survivors, set[str]]:
    """The segments with a place where a row may pass the filters.

    Also gives the columns that the filters read through a function that wraps round.
    """
    table, settings = mention.table, mention.scope.settings
    assert table
    edits = Edits(text)
    conditions = {c: restate(c, mention) for expr in _filters(mention) for c in expr.conjuncts()}
    condition = Junction(False, list(conditions.values()))
    places = [
        (segment, rect)
        for segment, rect in places
        if not any(span.empty and not span.nulls for span in rect.values())
    ]
    evaluator = RangeEvaluator(
        table, [rect for _, rect in places], settings, context.server_timezone
    )
    evaluator.consider(condition, edits)
    tests = {
        s: _equality_tests(condition, table, s, context, evaluator, edits) for s in table.segments
    }
    evaluator.ask(probes)

    def never(part: KeyCondition, index: int) -> bool:
        """Whether no row in the place with this index can pass."""
        if isinstance(part, Junction):
            nevers = (never(each, index) for each in part.parts)
            return all(nevers) if part.any else any(nevers)
        segment, _ = places[index]
        test = tests[segment].get(part)
        if test is not None and evaluator.answer(test) == 0:
            return True
        return evaluator.outcome(part, index).never

    kept = [segment for index, (segment, _) in enumerate(places) if not never(condition, index)]

    def implied(part: KeyCondition, segment: Segment) -> bool:
        bare = all(isinstance(f, Compare) and f.subject.kind == "column" for f in leaves(part))
        own = [index for index, place in enumerate(places) if place[0] is segment]
        return bare and all(evaluator.outcome(part, index).always for index in own)

    survivors = {s: [expr for expr, part in conditions.items() if implied(part, s)] for s in kept}
    return survivors, evaluator.columns_that_wrap


def _filters(mention: TableExpression) -> Iterator[ResolvedExpr]:
    """Conditions that a row of the table must meet to have any effect on the result."""
    step: TableExpression | None = mention
    while step:
        scope, select = step.scope, step.scope.select
        yield from map(scope.resolve, on_filters(step))
        if select.prewhere and step is scope.inputs[0]:
            yield scope.resolve(select.prewhere)
        if not filters_before_join(step):
            return
        if select.where:
            yield scope.resolve(select.where)
        if select.grouping or select.totals:
            return
        if select.having and select.group_by:
            yield scope.resolve(select.having)
        step = scope.consumer if _lets_filters_through(scope) else None


def _lets_filters_through(scope: Scope) -> bool:
    select = scope.select
    if select.limit or select.limit_by or select.distinct_on or select.qualify:
        return False
    if any(sort.fill is not None for sort in select.order_by):
        return False
    nodes = [*select.items, *select.after_filters()]
    barrier = resolved.WINDOW | resolved.VOLATILE | resolved.OPAQUE
    return scope.outputs is not None and not any(
        scope.resolve(node).traits & barrier for node in nodes if not scope.is_shorthand(node)
    )


def _equality_tests(
    condition: KeyCondition,
    table: HybridTable,
    segment: Segment,
    context: Context,
    evaluator: RangeEvaluator,
    edits: Edits,
) -> dict[KeyCondition, int]:
    """Ask whether the value in a filter like `tenant = 7` meets the segment's predicate.

    That serves predicates that are not ranges. Gives each such leaf's place in the answer.
    """
    predicate = read_predicate(segment.where, table, context.functions)
    types = {column.name: column.type for column in table.columns}
    tests: dict[KeyCondition, int] = {}
    for leaf in leaves(condition):
        if isinstance(leaf, Compare) and leaf.operator == "=" and leaf.exact:
            constants = [leaf.constant]
        elif isinstance(leaf, Member) and leaf.constants:
            constants = leaf.constants
        else:
            continue
        kind = parse_type(types[leaf.column]).core
        if not predicate or leaf.subject.kind != "column" or any(c.traits for c in constants):
            continue
        # In these types, `x = c` means that x is c converted to the type.
        exact = kind.is_integer or kind.is_enum or kind.name in ("String", "UUID", "IPv4", "IPv6")
        if exact and (
            about := _implied_of_column(predicate, predicate.expr, leaf.column, negated=False)
        ):
            target = literal(f"Nullable({kind})")
            values = ", ".join(
                f"CAST({resolved.render(c, edits, lambda _: None)}, {target})" for c in constants
            )
            passes = f"isNull(_hp_value) OR ifNull({about}, 0)"
            tests[leaf] = evaluator.select(f"arrayExists(_hp_value -> {passes}, [{values}])")
    return tests


def _implied_of_column(
    predicate: Predicate, expr: ResolvedExpr, column: str, negated: bool
) -> str | None:
    """What the segment predicate implies of one column alone, as SQL. None if nothing."""
    if resolved.columns_in(expr) == {column}:
        text = predicate.render(expr, lambda part: "_hp_value" if part.kind == "column" else None)
        has_subcolumn = any(part.path for part in expr.walk())
        return None if has_subcolumn else f"({text}) {'=' if negated else '!='} 0"
    if expr.kind == "call" and expr.name == "not":
        return _implied_of_column(predicate, expr.args[0], column, not negated)
    if expr.kind != "call" or expr.name not in ("and", "or"):
        return None
    parts = [_implied_of_column(predicate, arg, column, negated) for arg in expr.args]
    either = expr.name == ("and" if negated else "or")
    if either and None in parts:
        return None
    return (" OR " if either else " AND ").join(f"({part})" for part in parts if part) or None
