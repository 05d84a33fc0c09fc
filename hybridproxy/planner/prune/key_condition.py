"""Restate a filter as logic over statements about one column each, with NOT pushed inward.

    NOT (day < '2025-07-01' OR status = 200)   ->   All(day >= '2025-07-01', status != 200)

A key condition is true at least where its filter is. `Unknown` stands for what it cannot say.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.sql.tree import Call, Literal, Parameter

MAX_MEMBERS = 200

_OPERATORS = {
    "less": "<",
    "lessOrEquals": "<=",
    "greater": ">",
    "greaterOrEquals": ">=",
    "equals": "=",
    "notEquals": "!=",
}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "=": "!=", "!=": "="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "!=": "!="}
# Never decreasing in their one argument that is a date or a time.
CALENDAR = re.compile(
    r"to(Date|Date32|Monday|LastDayOf(Month|Week)|StartOf(Year|ISOYear|Quarter|Month|Week))"
    r"|to(Year|ISOYear|YYYYMM|YYYYMMDD)"
)
_TO_A_TIME = re.compile(
    r"to(DateTime|DateTime64|TimeZone|Timezone)|dateTrunc"
    r"|toStartOf(Day|Hour|Minute|Second|(Five|Ten|Fifteen)Minutes|Interval)"
)
_TO_A_NUMBER = re.compile(r"to(Year|ISOYear|YYYYMM|YYYYMMDD|UnixTimestamp(64\w+)?|Relative\w+Num)")
_TEMPORAL_TYPE = re.compile(r"'?(Nullable\()?(Date|DATE|date|TIMESTAMP|timestamp)")


@dataclass(frozen=True, eq=False)
class Unknown:
    pass


@dataclass(frozen=True, eq=False)
class Junction:
    any: bool
    parts: list[KeyCondition]


@dataclass(frozen=True, eq=False)
class Constant:
    expr: ResolvedExpr
    negated: bool


@dataclass(frozen=True, eq=False)
class IsNull:
    column: str
    negated: bool


@dataclass(frozen=True, eq=False)
class Compare:
    """`subject` is the column, or a function of it that never decreases."""

    column: str
    subject: ResolvedExpr
    operator: str
    constant: ResolvedExpr
    exact: bool = True  # False if the filter only implies it


@dataclass(frozen=True, eq=False)
class Member:
    column: str
    subject: ResolvedExpr
    constants: list[ResolvedExpr]  # none if `whole` is an array parameter or a long list
    whole: ResolvedExpr


KeyCondition = Unknown | Junction | Constant | IsNull | Compare | Member


def leaves(condition: KeyCondition) -> Iterator[KeyCondition]:
    if isinstance(condition, Junction):
        for part in condition.parts:
            yield from leaves(part)
    else:
        yield condition


def restate(expr: ResolvedExpr, owner: object, negated: bool = False) -> KeyCondition:
    """The key condition of a filter, or of its negation, over the columns of `owner`."""
    if not expr.traits & resolved.NOT_CONSTANT:
        return Constant(expr, negated)
    name, args = expr.name, expr.args
    if expr.kind != "call" or expr.traits & resolved.WINDOW:
        return Unknown()
    if name in ("and", "or"):
        either = name == ("and" if negated else "or")
        return Junction(either, [restate(a, owner, negated) for a in args])
    if name == "not" and len(args) == 1:
        return restate(args[0], owner, not negated)
    if name in ("isNull", "isNotNull") and len(args) == 1 and _is_column(args[0], owner):
        return IsNull(args[0].name, negated if name == "isNull" else not negated)
    if name in ("between", "notBetween"):
        outside = negated if name == "between" else not negated
        below, above = ("<", ">") if outside else (">=", "<=")
        ends = [_compare(args[0], below, args[1], owner), _compare(args[0], above, args[2], owner)]
        return Junction(outside, ends)
    if name in _OPERATORS and len(args) == 2:
        operator = _OPPOSITE[_OPERATORS[name]] if negated else _OPERATORS[name]
        return _compare(args[0], operator, args[1], owner)
    if len(args) == 2 and name in (("notIn", "globalNotIn") if negated else ("in", "globalIn")):
        return _member(args[0], args[1], owner)
    return Unknown()


def _compare(
    left: ResolvedExpr, operator: str, right: ResolvedExpr, owner: object, exact: bool = True
) -> KeyCondition:
    if left.name == right.name == "tuple" and left.args and right.args and operator != "!=":
        weaker = operator if operator.endswith("=") else f"{operator}="
        return _compare(left.args[0], weaker, right.args[0], owner, exact=False)
    if right.traits & resolved.NOT_CONSTANT:
        left, operator, right = right, _MIRRORED[operator], left
    column = monotonic_column(left, owner)
    if column is None or right.traits & resolved.NOT_CONSTANT:
        return Unknown()
    return Compare(column, left, operator, right, exact)


def _member(subject: ResolvedExpr, whole: ResolvedExpr, owner: object) -> KeyCondition:
    column = monotonic_column(subject, owner)
    if column is None or whole.traits & resolved.NOT_CONSTANT:
        return Unknown()
    node = whole.node
    if isinstance(node, Parameter) and node.type.startswith("Array"):
        return Member(column, subject, [], whole)
    if isinstance(node, Literal) and node.kind == "list":
        return Member(column, subject, [], whole)
    constants = list(whole.args) if whole.name in ("tuple", "array") else [whole]
    return Member(column, subject, constants if len(constants) <= MAX_MEMBERS else [], whole)


def _is_column(expr: ResolvedExpr, owner: object) -> bool:
    return expr.kind == "column" and expr.owner is owner and not expr.path


def monotonic_column(expr: ResolvedExpr, owner: object, outermost: bool = True) -> str | None:
    """The column of which the expression is a function that never decreases, if it holds dates."""
    if _is_column(expr, owner):
        return expr.name
    varying = [arg for arg in expr.args if arg.traits & resolved.NOT_CONSTANT]
    if expr.kind != "call" or len(varying) != 1 or not isinstance(expr.node, Call):
        return None
    if varying[0] is not expr.args[1 if expr.name == "dateTrunc" else 0]:
        return None
    if expr.name == "CAST":
        target = expr.args[-1].node
        kind = expr.node.detail or (target.text if isinstance(target, Literal) else "")
        rises = bool(_TEMPORAL_TYPE.match(kind))
    elif _TO_A_NUMBER.fullmatch(expr.name):
        rises = outermost  # what a date function makes of a number is not monotonic
    else:
        rises = bool(CALENDAR.fullmatch(expr.name) or _TO_A_TIME.fullmatch(expr.name))
    return monotonic_column(varying[0], owner, outermost=False) if rises else None
