"""Decide a key condition over hyperrectangles of values, without looking at any row.

`never` means that no row in the hyperrectangle can pass, `always` that every row does. When in
doubt it is neither. But for the plainest constants, ClickHouse itself compares each with the ends
of each range, so types, time zones and spellings mean what they mean in the query.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hybridproxy.model import HybridTable
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.probes import CLOCK_MARGIN, Probes
from hybridproxy.planner.prune.constants import plain_ordinal
from hybridproxy.planner.prune.domain import Hyperrectangle, OrderedDomain, Point, Range, domain_of
from hybridproxy.planner.prune.key_condition import (
    CALENDAR,
    Compare,
    Constant,
    IsNull,
    Junction,
    KeyCondition,
    Member,
    leaves,
)
from hybridproxy.planner.prune.wrapping import Wraps, wraps
from hybridproxy.planner.settings import Settings
from hybridproxy.sql.splice import Edits

_LATER = f"(now() + {CLOCK_MARGIN})"
# A sign is -1, 0 or 1, as a subject is less than, equal to or greater than a constant.
_PASSING_SIGNS = {"<": {-1}, "<=": {-1, 0}, "=": {0}, ">=": {0, 1}, ">": {1}, "!=": {-1, 1}}


class Outcome(NamedTuple):
    never: bool = False
    always: bool = False


def combine(outcomes: Sequence[Outcome], either: bool) -> Outcome:
    nevers, alwayses = [o.never for o in outcomes], [o.always for o in outcomes]
    if either:
        return Outcome(all(nevers), any(alwayses))
    return Outcome(any(nevers), all(alwayses))


class RangeEvaluator:
    """Give it every key condition with `consider`, call `ask` once, then read the outcomes."""

    def __init__(
        self,
        table: HybridTable,
        rects: Sequence[Hyperrectangle],
        settings: Settings,
        server_zone: str,
    ) -> None:
        self._rects, self._settings = rects, settings
        self._domains = {c.name: domain_of(c.type) for c in table.columns}
        zone = settings.get("session_timezone")
        # A time column without a zone follows the server's in some functions, else the session's.
        self._zones = ("", server_zone) if zone and zone != server_zone else ("",)
        self._points: dict[str, list[Point]] = {}
        for column in {column for rect in rects for column in rect}:
            ranges = [rect[column] for rect in rects if column in rect]
            ends = {end for r in ranges for end in (r.low, r.high) if end is not None}
            self._points[column] = sorted(ends)
        self._selected: list[str] = []
        self._places: dict[KeyCondition, list[int]] = {}  # leaf -> places in the answer
        self._ordinals: dict[KeyCondition, int] = {}  # leaf -> its constant, where that is plain
        self._functions: dict[KeyCondition, tuple[str, OrderedDomain]] = {}  # of a leaf's subject
        self._wraps: dict[KeyCondition, Wraps] = {}
        self._depends_on_clock = False
        self._is_worth_asking = False
        self._answer: list[Any] | None = None

    def consider(self, condition: KeyCondition, edits: Edits) -> None:
        for leaf in leaves(condition):
            if isinstance(leaf, Constant) and not leaf.expr.traits & resolved.CLOCK:
                self._places[leaf] = [self.select(_sql(leaf.expr, edits), worth_asking=False)]
            elif isinstance(leaf, Compare | Member) and self._points.get(leaf.column):
                if (ordinal := self._plain_ordinal(leaf)) is not None:
                    self._ordinals[leaf] = ordinal
                    self._is_worth_asking = True
                else:
                    self._places[leaf] = [
                        self.select(sql) for sql in self._sign_queries(leaf, edits)
                    ]

    def _plain_ordinal(self, leaf: Compare | Member) -> int | None:
        domain = self._domains[leaf.column]
        if domain and isinstance(leaf, Compare) and leaf.subject.kind == "column":
            return plain_ordinal(leaf.constant, domain)
        return None

    def select(self, sql: str, worth_asking: bool = True) -> int:
        """Add an expression to the question, and give its place in the answer."""
        if worth_asking:
            self._is_worth_asking = True
        self._selected.append(sql)
        return len(self._selected) - 1

    def ask(self, probes: Probes) -> None:
        if self._is_worth_asking and self._selected:
            question = f"SELECT {', '.join(self._selected)}{self._settings.clause}"
            rows = probes.ask(question, self._depends_on_clock)
            self._answer = rows[0] if rows else None
        for leaf, (function, domain) in self._functions.items():
            self._wraps[leaf] = wraps(function, domain, probes, self._settings.clause)

    @property
    def columns_that_wrap(self) -> set[str]:
        found = (leaf for leaf, sides in self._wraps.items() if any(sides))
        return {leaf.column for leaf in found if isinstance(leaf, Compare | Member)}

    def answer(self, place: int) -> Any:
        return self._answer[place] if self._answer else None

    def _sign_queries(self, leaf: Compare | Member, edits: Edits) -> list[str]:
        """SQL that compares the leaf's subject, at each end of a range, with the leaf's values.

        There is one expression for each moment and time zone in which the leaf may be read.
        """
        domain = self._domains[leaf.column]
        assert domain
        zones = self._zones if domain.zoneless else ("",)
        if not self._rises(leaf, domain, len(zones) > 1):
            return []
        if leaf.subject.kind != "column":
            self._functions[leaf] = (f"({_sql(leaf.subject, edits)})", domain)
        whole = leaf.constant if isinstance(leaf, Compare) else leaf.whole
        moments = [False]  # now, and for what follows the clock also a little later
        if (whole.traits | leaf.subject.traits) & resolved.CLOCK:
            moments.append(True)
            self._depends_on_clock = True
        found = []
        for later in moments:
            subject = f"({_sql(leaf.subject, edits, later)})"
            if isinstance(leaf, Compare):
                signs = f"[{_sign(subject, _sql(whole, edits, later))}]"
            else:
                signs = _member_signs(leaf, subject, edits, later)
            for zone in zones:
                points = domain.values(self._points[leaf.column], zone)
                found.append(f"arrayMap(_hp_value -> {signs}, {points})")
        return found

    def _rises(self, leaf: Compare | Member, domain: OrderedDomain, two_zones: bool) -> bool:
        """Whether the leaf's subject is known never to decrease as its column grows."""
        subject = leaf.subject
        if subject.kind == "column":
            return True
        if not domain.temporal:
            return False
        return not two_zones or (
            subject.args[0].kind == "column" and bool(CALENDAR.fullmatch(subject.name))
        )

    def outcome(self, condition: KeyCondition, index: int) -> Outcome:
        rect = self._rects[index]
        if isinstance(condition, Junction):
            return combine([self.outcome(part, index) for part in condition.parts], condition.any)
        if isinstance(condition, IsNull):
            found = rect.get(condition.column, Range())
            outcome = Outcome(never=not found.nulls, always=found.empty)
            return Outcome(outcome.always, outcome.never) if condition.negated else outcome
        if (
            isinstance(condition, Compare)
            and condition in self._ordinals
            and condition.column in rect
        ):
            ordinal, points = self._ordinals[condition], self._points[condition.column]
            signs = [[_compared(point, ordinal)] for point in points]
            return self._outcome_by_signs(condition, rect[condition.column], signs)
        places = self._places.get(condition)
        if not places or not self._answer:
            return Outcome()
        if isinstance(condition, Constant):
            value = self._answer[places[0]]
            if value is not None and not isinstance(value, int):
                return Outcome()
            holds = value is not None and bool(value) != condition.negated
            return Outcome(not holds, holds)
        assert isinstance(condition, Compare | Member)
        if (span := rect.get(condition.column)) is None:
            return Outcome()
        outcomes = [
            self._outcome_by_signs(condition, span, self._answer[place]) for place in places
        ]
        return Outcome(all(o.never for o in outcomes), all(o.always for o in outcomes))

    def _outcome_by_signs(
        self, leaf: Compare | Member, span: Range, signs: list[list[Any]]
    ) -> Outcome:
        """Decide a leaf over a range, from how its subject compares with its values at the ends."""
        domain, points = self._domains[leaf.column], self._points[leaf.column]
        assert domain
        # Under transform_null_in, and in a tuple, a NULL can pass.
        null_may_pass = span.nulls and (isinstance(leaf, Member) or not leaf.exact)
        if span.empty:
            return Outcome(never=not null_may_pass)
        if leaf in self._wraps and self._wraps[leaf].within(span, domain):
            return Outcome()
        first, last = (None, None) if leaf.subject.kind == "column" else domain.calendar_span()

        def at(end: Point | None, unbounded: int, is_open: bool) -> list[Any]:
            if end is None or (first is not None and not first <= end <= last):
                return [unbounded] * len(signs[0])
            found = signs[points.index(end)]
            return [-unbounded if is_open and sign == 0 else sign for sign in found]

        lows, highs = at(span.low, -1, span.low_open), at(span.high, 1, span.high_open)
        if isinstance(leaf, Member):
            return Outcome(never=_no_member(leaf, lows, highs, null_may_pass))
        low, high = lows[0], highs[0]
        if low is None or high is None:
            return Outcome()
        passing = _PASSING_SIGNS[leaf.operator]
        possible = set(range(low, high + 1))
        if not possible:  # the function overflowed
            return Outcome()
        always = possible <= passing and leaf.exact and not span.nulls
        never = possible.isdisjoint(passing) and not null_may_pass
        return Outcome(never, always)


def _compared(left: int, right: int) -> int:
    """-1, 0 or 1, as `left` is less than, equal to or greater than `right`."""
    if left == right:
        return 0
    return -1 if left < right else 1


def _sql(expr: ResolvedExpr, edits: Edits, later: bool = False) -> str:
    """The expression over `_hp_value`. If `later`, with the clock put forward by its margin."""

    def swap(part: ResolvedExpr) -> str | None:
        if part.kind == "column":
            return "_hp_value"
        if not later or part.kind != "call":
            return None
        if part.name in ("today", "yesterday"):
            days_ago = 1 if part.name == "yesterday" else 0
            return f"(toDate({_LATER}) - {days_ago})"
        if part.name in ("now", "now64"):
            return f"addSeconds({_sql(part, edits)}, {CLOCK_MARGIN})"
        return None

    return str(resolved.render(expr, edits, swap))


def _sign(subject: str, constant: str) -> str:
    return f"({subject} > ({constant})) - ({subject} < ({constant}))"


def _member_signs(leaf: Member, subject: str, edits: Edits, later: bool) -> str:
    """SQL for the subject's sign against each value of an IN, and then 2 if it is a member.

    IN converts its values to the subject's type, so it has the last word.
    """
    whole = _sql(leaf.whole, edits, later)
    if leaf.constants:
        values = [_sql(constant, edits, later) for constant in leaf.constants]
    else:
        array = f"[{whole[1:-1]}]" if whole.startswith("(") else whole
        typed = f"arrayMap(_hp_item -> CAST(_hp_item, toTypeName({subject})), {array})"
        values = [f"arrayMin({typed})", f"arrayMax({typed})"]
    signs = [_sign(subject, value) for value in values]
    return f"[{', '.join(signs)}, 2 * ({subject} IN ({whole}))]"


def _no_member(leaf: Member, lows: list[Any], highs: list[Any], null_may_pass: bool) -> bool:
    """Whether no value of an IN lies between the ends, which have these signs."""
    if 2 in (lows[-1], highs[-1]):
        return False
    pairs = list(zip(lows[:-1], highs[:-1], strict=True))
    if any(None in pair for pair in pairs):
        return False
    if not leaf.constants:  # only the least and the greatest value were compared
        return not null_may_pass and (pairs[0][1] < 0 or pairs[1][0] > 0)
    return not any(low <= 0 <= high for low, high in pairs)
