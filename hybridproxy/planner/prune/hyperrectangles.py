"""Work out, once for each definition, the range of each column that a segment's guard allows.

    day >= '2025-07-01', with day derived as toDate(time)
    ->  day in [20270, ...) and time in [1751328000, ...)

ClickHouse finds each end by bisection, so any spelling of the guard gives its true meaning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from hybridproxy.model import HybridTable, Segment
from hybridproxy.planner.analyze.predicates import Predicate, read_predicate
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import (
    Hyperrectangle,
    Hyperrectangles,
    OrderedDomain,
    Range,
    axis_of,
)
from hybridproxy.planner.prune.key_condition import (
    Compare,
    IsNull,
    Junction,
    KeyCondition,
    leaves,
    monotonic_column,
    restate,
)
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.tree import Literal

_PROBES = 2048  # values tried in one round of bisection

Subject = Callable[[str], str]  # SQL for a value -> SQL for a function of it


def find_boxes(
    table: HybridTable, segment: Segment, functions: Functions, facts: Probes
) -> Hyperrectangles:
    """One box for each side of an outermost OR, so that a hole between them counts."""
    guard = read_predicate(segment.where, table, functions)
    if not guard:
        return ({},)
    formula = restate(guard.term, guard.owner)
    sides = formula.parts if isinstance(formula, Junction) and formula.any else [formula]
    return tuple(map(_Finder(table, guard, functions, facts).box, sides))


def _subject(predicate: Predicate, term: ResolvedExpr) -> Subject:
    return lambda value: predicate.render(term, lambda t: value if t.kind == "column" else None)


class _Finder:
    def __init__(
        self, table: HybridTable, guard: Predicate, functions: Functions, facts: Probes
    ) -> None:
        self._guard, self._facts = guard, facts
        self._axes = {c.name: axis for c in table.columns if (axis := axis_of(c.type))}
        self._nullable = {c.name for c in table.columns if "Nullable" in c.type}
        self._derived: list[tuple[str, str, Subject]] = []  # column = function(origin)
        for column, text in table.derived.items():
            if expression := read_predicate(text, table, functions):
                origin = monotonic_column(expression.term, expression.owner)
                if column in self._axes and origin in self._axes and self._axes[origin].temporal:
                    self._derived.append((column, origin, _subject(expression, expression.term)))

    def box(self, formula: KeyCondition) -> Hyperrectangle:
        named = {leaf.column for leaf in leaves(formula) if isinstance(leaf, Compare | IsNull)}
        stated = {c: self._range(formula, c) for c in sorted(named) if c in self._axes}
        box = dict(stated)
        for column, origin, function in self._derived:
            if column in stated:
                found = self._preimage(stated[column], column, origin, function)
                box[origin] = box.get(origin, Range()).intersect(found)
        for column, origin, function in self._derived:
            if origin in box and column not in stated:
                box[column] = self._image(box[origin], column, origin, function)
        return {
            column: found.intersect(Range(nulls=column in self._nullable))
            for column, found in box.items()
            if found != Range()
        }

    def _range(self, formula: KeyCondition, column: str) -> Range:
        if isinstance(formula, Junction):
            ranges = [self._range(part, column) for part in formula.parts]
            return functools.reduce(Range.hull if formula.any else Range.intersect, ranges)
        if isinstance(formula, IsNull) and formula.column == column:
            return Range(nulls=False) if formula.negated else Range(empty=True)
        if not isinstance(formula, Compare) or formula.column != column:
            return Range()
        axis, plain = self._axes[column], formula.subject.kind == "column"
        if not formula.exact or not (plain or axis.temporal):
            return Range()
        if not axis.discrete:
            return _string_range(formula)
        constant = self._guard.render(formula.constant, lambda _: None)
        subject = None if plain else _subject(self._guard, formula.subject)
        return self._solve(axis, subject, formula.operator, constant).intersect(Range(nulls=False))

    def _preimage(self, known: Range, column: str, origin: str, function: Subject) -> Range:
        found = Range()
        for operator, end in ((">=", known.low), ("<=", known.high)):
            if end is not None and self._axes[column].discrete:
                value = self._axes[column].value(str(end))
                found = found.intersect(self._solve(self._axes[origin], function, operator, value))
        return found

    def _image(self, known: Range, column: str, origin: str, function: Subject) -> Range:
        found, (first, last) = Range(), self._axes[origin].calendar_span()
        for operator, end in ((">=", known.low), ("<=", known.high)):
            if end is not None and first <= end <= last and self._axes[column].discrete:
                value = function(self._axes[origin].value(str(end)))
                found = found.intersect(self._solve(self._axes[column], None, operator, value))
        return found

    def _solve(
        self, axis: OrderedDomain, subject: Subject | None, operator: str, constant: str
    ) -> Range:
        """The ticks for which `subject(value) operator constant` can hold."""
        first, last = axis.calendar_span() if subject else (axis.least, axis.greatest)
        found = Range()
        for allowed, before in (((">=", "="), "<"), ((">",), "<=")):
            if operator in allowed:
                low = self._first_not(axis, subject, f"{before} ({constant})", first, last)
                if low is not None and first < low <= last:
                    found = Range(low=low)
        for allowed, before in ((("<=", "="), "<="), (("<",), "<")):
            if operator in allowed:
                past = self._first_not(axis, subject, f"{before} ({constant})", first, last)
                if past is not None and first < past <= last:
                    found = found.intersect(Range(high=past - 1))
                elif past == first and not subject:
                    found = Range(empty=True)
        return found

    def _first_not(
        self, axis: OrderedDomain, subject: Subject | None, test: str, first: int, last: int
    ) -> int | None:
        """The first tick that fails a test which holds up to some point; `last` + 1 if none."""
        while first <= last:
            step = (last - first) // _PROBES + 1
            count = (last - first) // step + 1
            value = axis.value(f"toInt128('{first}') + _hp_step * toInt128({step})")
            tested = f"({subject(value) if subject else value}) {test}"
            rows = self._facts.ask(f"SELECT arrayCount(_hp_step -> {tested}, range({count}))")
            if not rows or rows[0][0] is None:
                return None
            held = int(rows[0][0])
            if held < count:
                last = first + held * step - 1
            if held:
                first += (held - 1) * step + 1
        return first


def _string_range(comparison: Compare) -> Range:
    node, operator = comparison.constant.node, comparison.operator
    if not isinstance(node, Literal) or not node.text.startswith("'") or operator == "!=":
        return Range()
    point = unquote(node.text).encode(errors="surrogateescape")
    return Range(
        low=None if "<" in operator else point,
        high=None if ">" in operator else point,
        low_open=operator == ">",
        high_open=operator == "<",
        nulls=False,
    )
