"""Work out, once for each definition, the range of each column that a segment's predicate allows.

    day >= '2025-07-01', with day derived as toDate(time)
    ->  day in [20270, ...) and time in [1751328000, ...)

ClickHouse finds each end by bisection, so any spelling of the predicate gives its true meaning.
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
    domain_of,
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
from hybridproxy.planner.prune.wrapping import Wraps, wraps
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.tree import Literal
from hybridproxy.sql.types import parse_type

_PROBES = 2048  # values tried in one round of bisection

Subject = Callable[[str], str]  # SQL for a value -> SQL for a function of it


def find_hyperrectangles(
    table: HybridTable, segment: Segment, functions: Functions, probes: Probes
) -> Hyperrectangles:
    """The ranges of values that the segment's predicate allows.

    Each side of an outermost OR has a hyperrectangle of its own, so that a hole between them
    counts.
    """
    predicate = read_predicate(segment.where, table, functions)
    if not predicate:
        return ({},)
    condition = restate(predicate.expr, predicate.owner)
    sides = condition.parts if isinstance(condition, Junction) and condition.any else [condition]
    finder = _Finder(table, predicate, functions, probes)
    return tuple(rect for side in sides for rect in finder.rects(side))


def _subject(predicate: Predicate, expr: ResolvedExpr) -> Subject:
    return lambda value: predicate.render(expr, lambda t: value if t.kind == "column" else None)


class _Finder:
    def __init__(
        self, table: HybridTable, predicate: Predicate, functions: Functions, probes: Probes
    ) -> None:
        self._predicate, self._probes = predicate, probes
        self._domains = {c.name: domain for c in table.columns if (domain := domain_of(c.type))}
        self._nullable = {c.name for c in table.columns if parse_type(c.type).nullable}
        self._derived: list[tuple[str, str, Subject]] = []  # column = function(origin)
        for column, text in table.derived.items():
            if expression := read_predicate(text, table, functions):
                origin = monotonic_column(expression.expr, expression.owner)
                if (
                    column in self._domains
                    and origin in self._domains
                    and self._domains[origin].temporal
                ):
                    self._derived.append((column, origin, _subject(expression, expression.expr)))

    def rects(self, condition: KeyCondition) -> list[Hyperrectangle]:
        """The hyperrectangle where its functions rise, and one for each end where one wraps."""
        rising, ends = dict(self._rect(condition)), []
        plain = self._stated(condition, through_functions=False)
        for column, sides in self._wrapping(condition, rising).items():
            first, last = self._domains[column].calendar_span()
            for wraps_here, beyond, within in (
                (sides.below, Range(high=first - 1, nulls=False), Range(low=first)),
                (sides.above, Range(low=last + 1, nulls=False), Range(high=last)),
            ):
                values = plain.get(column, Range()).intersect(beyond)
                if wraps_here and not values.empty:
                    rising[column] = rising.get(column, Range()).intersect(within)
                    ends.append({**plain, column: values})
        return [rising, *ends]

    def _wrapping(self, condition: KeyCondition, rect: Hyperrectangle) -> dict[str, Wraps]:
        """For each column, the ends at which a function that its range rests on wraps round."""
        functions = [
            (origin, function)
            for column, origin, function in self._derived
            if column in rect or origin in rect
        ]
        for leaf in leaves(condition):
            if isinstance(leaf, Compare) and leaf.subject.kind != "column" and leaf.column in rect:
                functions.append((leaf.column, _subject(self._predicate, leaf.subject)))
        found: dict[str, Wraps] = {}
        for column, function in functions:
            if self._domains[column].temporal:
                new = wraps(function("_hp_value"), self._domains[column], self._probes)
                known = found.get(column, Wraps())
                found[column] = Wraps(known.below or new.below, known.above or new.above)
        return found

    def _stated(self, condition: KeyCondition, through_functions: bool) -> dict[str, Range]:
        """The range of each column that the condition itself names."""
        named = {leaf.column for leaf in leaves(condition) if isinstance(leaf, Compare | IsNull)}
        columns = sorted(named & self._domains.keys())
        return {column: self._range(condition, column, through_functions) for column in columns}

    def _rect(self, condition: KeyCondition) -> Hyperrectangle:
        """The stated ranges, and what they imply for derived columns and their origins."""
        stated = self._stated(condition, through_functions=True)
        rect = dict(stated)
        for column, origin, function in self._derived:
            if column in stated:
                found = self._preimage(stated[column], column, origin, function)
                rect[origin] = rect.get(origin, Range()).intersect(found)
        for column, origin, function in self._derived:
            if origin in rect and column not in stated:
                rect[column] = self._image(rect[origin], column, origin, function)
        return {
            column: found.intersect(Range(nulls=column in self._nullable))
            for column, found in rect.items()
            if found != Range()
        }

    def _range(self, condition: KeyCondition, column: str, through_functions: bool) -> Range:
        if isinstance(condition, Junction):
            ranges = [self._range(part, column, through_functions) for part in condition.parts]
            return functools.reduce(Range.hull if condition.any else Range.intersect, ranges)
        if isinstance(condition, IsNull) and condition.column == column:
            return Range(nulls=False) if condition.negated else Range(empty=True)
        if not isinstance(condition, Compare) or condition.column != column:
            return Range()
        domain, plain = self._domains[column], condition.subject.kind == "column"
        if not condition.exact or not (plain or (domain.temporal and through_functions)):
            return Range()
        if not domain.discrete:
            return _string_range(condition)
        constant = self._predicate.render(condition.constant, lambda _: None)
        subject = None if plain else _subject(self._predicate, condition.subject)
        return self._solve(domain, subject, condition.operator, constant).intersect(
            Range(nulls=False)
        )

    def _preimage(self, known: Range, column: str, origin: str, function: Subject) -> Range:
        """The range of `origin` in which the column that is derived from it lies in `known`."""
        found = Range()
        for operator, end in ((">=", known.low), ("<=", known.high)):
            if end is not None and self._domains[column].discrete:
                value = self._domains[column].value(str(end))
                found = found.intersect(
                    self._solve(self._domains[origin], function, operator, value)
                )
        return found

    def _image(self, known: Range, column: str, origin: str, function: Subject) -> Range:
        """The range of the derived column while its origin lies in `known`."""
        found, (first, last) = Range(), self._domains[origin].calendar_span()
        for operator, end in ((">=", known.low), ("<=", known.high)):
            if end is not None and first <= end <= last and self._domains[column].discrete:
                value = function(self._domains[origin].value(str(end)))
                found = found.intersect(self._solve(self._domains[column], None, operator, value))
        return found

    def _solve(
        self, domain: OrderedDomain, subject: Subject | None, operator: str, constant: str
    ) -> Range:
        """The ordinals for which `subject(value) operator constant` can hold."""
        first, last = domain.calendar_span() if subject else (domain.least, domain.greatest)
        found = Range()
        if operator in (">", ">=", "="):
            too_low = "<=" if operator == ">" else "<"
            low = self._first_failing(domain, subject, f"{too_low} ({constant})", first, last)
            if low is not None and first < low <= last:
                found = Range(low=low)
        if operator in ("<", "<=", "="):
            low_enough = "<" if operator == "<" else "<="
            past = self._first_failing(domain, subject, f"{low_enough} ({constant})", first, last)
            if past is not None and first < past <= last:
                found = found.intersect(Range(high=past - 1))
            elif past == first and not subject:
                found = Range(empty=True)
        return found

    def _first_failing(
        self, domain: OrderedDomain, subject: Subject | None, test: str, first: int, last: int
    ) -> int | None:
        """The first ordinal that fails a test which holds up to some point; `last` + 1 if none."""
        while first <= last:
            step = (last - first) // _PROBES + 1
            count = (last - first) // step + 1
            value = domain.value(f"toInt128('{first}') + _hp_step * toInt128({step})")
            tested = f"({subject(value) if subject else value}) {test}"
            rows = self._probes.ask(f"SELECT arrayCount(_hp_step -> {tested}, range({count}))")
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
