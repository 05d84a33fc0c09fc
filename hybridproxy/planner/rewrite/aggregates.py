"""Split an aggregate into a part for each segment and a part that merges them.

count()  ->  count() AS p       then  sum(p)
uniq(x)  ->  uniqState(x) AS p  then  uniqMerge(p)
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope
from hybridproxy.planner.functions import Aggregate
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.branch_input import UNMOVABLE, require_movable
from hybridproxy.sql.splice import Sql, concat, join
from hybridproxy.sql.tree import Call, Literal

# Plain forms come first: -State keeps ClickHouse from using projections.
PLAIN_MERGES = {
    "count": "sum",
    "countIf": "sum",
    "sum": "sum",
    "sumIf": "sum",
    "min": "min",
    "max": "max",
}
# Merging their states gives what one table gives, up to the last digits of floats.
_EXACT = re.compile(
    r"count|sum(WithOverflow|Kahan|Count|MapWithOverflow|MapFiltered(WithOverflow)?)?|min|max"
    r"|(sum|min|max)MappedArrays|avg(Weighted)?|arg(And)?(Min|Max)"
    r"|uniq(Exact|Combined|Combined64|HLL12|Theta|UpTo)?|groupBit(And|Or|Xor)|groupBitmap"
    r"|(var|stddev|covar)(Pop|Samp)|corr|(skew|kurt)(Pop|Samp)|(corr|covarPop|covarSamp)Matrix"
    r"|regr_\w+|simpleLinearRegression|entropy|cramersV(BiasCorrected)?|contingency|theilsU"
    r"|quantiles?(Exact\w*|Timing(Weighted)?|BFloat16(Weighted)?|InterpolatedWeighted|DD)"
    r"|groupArraySorted|groupUniqArray|windowFunnel|retention|sequence(Match|Count)"
    r"|maxIntersections(Position)?|intervalLengthSum|boundingRatio|rankCorr|mannWhitneyUTest"
    r"|(student|welch)TTest|meanZTest|distinctDynamicTypes|distinctJSONPaths(AndTypes)?"
)
# Approximate, or dependent on the order of rows, on one table as well. ClickHouse merges these
# across threads and shards in the same way.
_AS_ACROSS_SHARDS = re.compile(
    r"quantiles?(Deterministic|TDigest(Weighted)?|GK)?|topK(Weighted)?|approx_top_(k|sum)"
    r"|histogram|any(Last|Heavy)?|groupArray"
)
_NEVER_NULL = re.compile(r"count|uniq(Exact|HLL12|Theta|UpTo)?|quantiles\w*")
_TAKES_A_NULL = re.compile(
    r"if|multiIf|caseOf|coalesce|ifNull|nullIf|CAST|array|tuple|map|transform|(global)?(not|Not)?[iI]n"
)


@dataclass(frozen=True)
class PartialAggregate:
    """An aggregate as a branch computes it, and the way to merge the branches' results."""

    function: str  # that the partial calls, with its combinators
    partial: Sql
    merge: Callable[[str], str]  # given the partial's column
    needs_rows: bool = False  # over no rows the partial is a default that would pass for a value
    explicit: Sql = ""  # the partial as aggregate_functions_null_for_empty rewrites it, if it does
    is_finished: bool = True  # over all of a group's rows, the partial is the aggregate's value


def split_aggregate(
    expr: ResolvedExpr, scope: Scope, sql: Callable[[ResolvedExpr], Sql]
) -> PartialAggregate:
    """Raises NotApplicableError unless merging is known to give the same. `sql` prints a part."""
    call = expr.node
    assert isinstance(call, Call)
    for arg in expr.args:
        require_movable(arg, UNMOVABLE | resolved.AGGREGATE | resolved.WINDOW)
    function = _with_combinators(call, scope)
    if function is None or call.detail or any(map(is_always_null, expr.args)):
        raise NotApplicableError(
            "aggregate", f"this use of {expr.name} is not known to merge exactly"
        )
    base, combinators = function
    name = base + "".join(combinators)
    texts = [sql(arg) for arg in expr.args if not _is_star(arg)]
    parameter_count = len(call.parameters)
    parameters = f"({join(', ', texts[:parameter_count])})" if parameter_count else ""
    arguments = concat(f"{parameters}(", join(", ", texts[parameter_count:]), ")")
    null_for_empty = scope.settings.on("aggregate_functions_null_for_empty")

    def explicit(called: str) -> Sql:
        if not null_for_empty or _NEVER_NULL.fullmatch(base):
            return ""
        return concat(f"{base}OrNull{called.removeprefix(base)}", arguments)

    if name in PLAIN_MERGES and not parameter_count:
        plain = PLAIN_MERGES[name]
        # That setting turns the sum of no counts into NULL, though not a count.
        template = "ifNull({}({}), 0)" if null_for_empty and base == "count" else "{}({})"
        return PartialAggregate(
            function=name,
            partial=concat(name, arguments),
            merge=lambda column: template.format(plain, column),
            needs_rows=plain != "sum",
            explicit=explicit(name),
        )
    if not _states_merge_exactly(function) or (null_for_empty and combinators):
        raise NotApplicableError("aggregate", f"{name} is not known to merge exactly")
    gives_a_state = combinators[-1:] == ("State",)
    called = name if gives_a_state else f"{name}State"
    if "Merge" in combinators:
        merging = name
    elif gives_a_state:
        merging = f"{name.removesuffix('State')}MergeState"
    else:
        merging = f"{name}Merge"
    return PartialAggregate(
        function=called,
        partial=concat(called, arguments),
        merge=lambda column: f"{merging}{parameters}({column})",
        explicit=explicit(called),
        is_finished=gives_a_state,
    )


def _states_merge_exactly(function: Aggregate) -> bool:
    base, combinators = function
    if not (_EXACT.fullmatch(base) or _AS_ACROSS_SHARDS.fullmatch(base)):
        return False
    if "SimpleState" in combinators or "State" in combinators[:-1]:
        return False
    return "Merge" not in combinators or combinators[-1] == "Merge"


def _with_combinators(call: Call, scope: Scope) -> Aggregate | None:
    """The function, with DISTINCT and FILTER turned into combinators. None if they cannot be."""
    function = scope.functions.aggregate(call.name)
    assert function
    base, combinators = function
    if call.distinct:
        combinators = (*combinators, "Distinct")
    counts_distinct = base == "count" and combinators[:1] == ("Distinct",)
    if base == "count" and "Distinct" in combinators and combinators != ("Distinct",):
        return None
    if counts_distinct and not call.filter:
        chosen = scope.settings.get("count_distinct_implementation", "uniqExact")
        return scope.functions.aggregate(chosen)
    if call.filter and "If" in combinators:
        return None
    if counts_distinct and "count_distinct_implementation" in scope.settings:
        return None
    if call.filter:
        combinators = (*combinators, "If")
    return Aggregate(base, combinators)


def _is_star(expr: ResolvedExpr) -> bool:
    return expr.kind == "leaf" and expr.key == "*"


def is_always_null(expr: ResolvedExpr) -> bool:
    """Whether it is NULL for every row. An aggregate of such an argument has no state."""
    if isinstance(expr.node, Literal):
        return expr.node.kind == "null"
    nulls = [is_always_null(arg) for arg in expr.args]
    if not _TAKES_A_NULL.fullmatch(expr.name):
        return any(nulls)
    branches = nulls[1:] if expr.name in ("if", "multiIf", "caseOf") else nulls
    return bool(branches) and all(branches)
