"""Why a query may have several right answers, and a query like it that has only one.

SELECT s, any(id) FROM t GROUP BY s LIMIT 3
SELECT s, defaultValueOfArgumentType(any(id)) FROM t GROUP BY s ORDER BY tuple(s, ...) LIMIT 3
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from hybridproxy.model import TableName
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.settings import Settings
from hybridproxy.sql.lexer import tokens_of
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.quote import identifier
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Alias, Call, Name, Node, Query, Select, Source, walk
from hybridproxy.trial.wording import tables_in

# The order of rows changes no more of these than the last digits of a float.
_ORDERLESS = re.compile(
    r"count|sum(WithOverflow|Kahan|Count|Map\w*)?|min|max|(sum|min|max)MappedArrays|avg(Weighted)?"
    r"|uniq\w*|groupBit(And|Or|Xor|map)|quantiles?(Exact|Timing|BFloat16)\w*|groupArraySorted"
    r"|retention"
)
# ClickHouse does not call them deterministic, but here they give the same on both sides.
_STEADY = re.compile(
    r"current(Database|User|Schemas|Roles|Profiles)|(server)?[tT]imezone|version|untuple|indexHint"
    r"|getSetting\w*|getMacro|hasColumnInTable"
)
_PICKS_A_ROW = frozenset({"ANY", "ASOF", "SEMI"})
_OVERFLOW_MODES = tuple(
    f"{stage}_overflow_mode"
    for stage in ("read", "result", "group_by", "sort", "distinct", "set", "join", "transfer")
)


@dataclass(frozen=True)
class Ambiguity:
    causes: list[str]  # each completes "It has no one answer, since"
    is_curable: bool  # `determinate` removes them all
    lacks_final: bool  # so that `determinate` needs the setting `final` too


def ambiguity_of(
    text: str,
    database: str,
    callers: Mapping[str, str],
    functions: Functions,
    merging: Collection[TableName],
) -> Ambiguity:
    """`merging` are the tables whose engines merge rows."""
    query = parse_query(text)
    settings = Settings(callers, query)
    lacks_final = not settings.on("final") and any(
        name in merging and not source.final for _, source, name in tables_in(query, database)
    )
    curable = [
        f"{call.name} depends on the order of rows" for call in _loose_calls(text, query, functions)
    ]
    if lacks_final:
        curable.append("without FINAL it depends on which merges have run")
    for select in _with_ties(query):
        if not select.order_by:
            curable.append("a LIMIT has no ORDER BY")
        else:
            curable.append("rows may tie in an ORDER BY")
    incurable = list(_incurable(query, settings, functions))
    return Ambiguity(list(dict.fromkeys(incurable or curable)), not incurable, lacks_final)


def determinate(text: str, functions: Functions) -> str:
    """Ties are broken by the values themselves, and what depends on order becomes a constant."""
    query, edits = parse_query(text), Edits(text)
    for call in _loose_calls(text, query, functions):
        constant = f"defaultValueOfArgumentType({text[call.start : call.end]})"
        edits.replace(call.start, call.end, constant)

    def value_of(item: Node) -> str:
        if isinstance(item, Alias):
            return identifier(item.name)
        return str(edits.splice(item.start, item.end))

    for select in reversed(list(_with_ties(query))):  # the inner ones first
        key = f"tuple({', '.join(map(value_of, select.items))})"
        if select.order_by:
            at = select.order_by[-1].end
            edits.replace(at, at, f", {key}")
        else:
            at = _limit_keyword_at(text, select)
            edits.replace(at, at, f" ORDER BY {key} ")
    return str(edits.splice())


def is_ordered(text: str) -> bool:
    select = parse_query(text).only_select()
    return bool(select and select.order_by)


def _loose_calls(text: str, query: Query, functions: Functions) -> Iterator[Call]:
    """Aggregates and window functions whose value may depend on the order of rows."""
    counts_rows = any(token.key == "ROWS" for token in tokens_of(text))  # in a window's frame
    for call in (node for node in walk(query) if isinstance(node, Call) and not node.operator):
        aggregate = functions.aggregate(call.name)
        if call.window is None and not aggregate:
            continue
        is_orderless = aggregate and _ORDERLESS.fullmatch(aggregate.base)
        # Equal states can differ in their bytes.
        gives_a_state = aggregate and aggregate.combinators[-1:] == ("State",)
        if not is_orderless or gives_a_state or (call.window is not None and counts_rows):
            yield call


def _with_ties(query: Query) -> Iterator[Select]:
    """Those whose order decides which rows they give, or shows in the answer."""
    outermost = query.only_select()
    for select in (node for node in walk(query) if isinstance(node, Select)):
        first = select.order_by[0].value if select.order_by else None
        if isinstance(first, Name) and first.parts[0].upper() == "ALL":
            continue
        if select.limit or select.limit_by or (first and select is outermost):
            yield select


def _limit_keyword_at(text: str, select: Select) -> int:
    limits = (limit for limit in (select.limit_by, select.limit) if limit)
    first = min(node.start for limit in limits for node in limit.nodes())
    before = (token for token in tokens_of(text) if token.end <= first)
    return max((t.start for t in before if t.key in ("LIMIT", "OFFSET", "FETCH")), default=first)


def _incurable(query: Query, settings: Settings, functions: Functions) -> Iterator[str]:
    for name in _OVERFLOW_MODES:
        if settings.get(name, "throw") != "throw":
            yield f"{name} may cut it short"
    for name in ("limit", "offset", "page"):
        if settings.on(name):
            yield f"the setting {name} picks some of its rows"
    for node in walk(query):
        if isinstance(node, Call) and not node.operator:
            is_steady = _STEADY.fullmatch(functions.canonical(node.name))
            if functions.nature(node.name) == "volatile" and not is_steady:
                yield f"{node.name} may give another value each time"
        elif isinstance(node, Select) and node.distinct_on:
            yield "DISTINCT ON keeps any row of a key"
        elif isinstance(node, Select) and node.unusual and node.limit and not node.order_by:
            yield "a LIMIT has no ORDER BY"
        elif isinstance(node, Source):
            yield from _of_source(node, settings)


def _of_source(source: Source, settings: Settings) -> Iterator[str]:
    if source.sample and re.fullmatch(r"\d{2,}|[2-9]", source.sample[0]):
        yield "SAMPLE by a number of rows is approximate"
    if join := source.join:
        is_any = "ALL" not in join.words and settings.get("join_default_strictness") == "ANY"
        if is_any or join.kind == "PASTE" or join.words & _PICKS_A_ROW:
            yield "a join takes any of the rows that match"
