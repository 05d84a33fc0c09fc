"""Ask a locator which runs of the lake's rows can pass a filter, and read only their pages.

SELECT * FROM cold WHERE hasToken(body, 'deadlock')
->  SELECT * FROM cold WHERE (service = 'api' AND time BETWEEN ... OR ...) AND hasToken(...)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from hybridproxy.model import DerivedTable, Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.operators import Branch, Expression
from hybridproxy.planner.prune.domain import domain_of
from hybridproxy.planner.rewrite.read_stored import column_in_filter
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.planner.rewrite.searches import Search, searches
from hybridproxy.planner.rewrite.split import Split
from hybridproxy.planner.terms import BOUNDS, term_of
from hybridproxy.sql.quote import literal
from hybridproxy.sql.splice import Sql, concat
from hybridproxy.sql.types import Type, parse_type

_MAX_RUNS = 32  # each row that is read is tested against every one
_MAX_TERMS = 32


def read_located(split: Split) -> None:
    source, scan = split.input, split.input.scan
    # Under a setting that cuts results short, the locator's answer could lack runs.
    if source.joined or source.scope.settings.against_caching():
        return
    for segment, branch in split.branches.items():
        if split.source_of(segment) != "lake":
            continue
        for locator in scan.derived_tables(segment, "locator"):
            if isinstance(branch, Branch) and (within := _within_runs(split, segment, locator)):
                where = [_after_the_bounds(each, locator, scan) for each in branch.scan.where]
                split.branches[segment] = branch.where(f"{within} /* located */", *where)
                split.reads.located.add(segment)
                break


def _after_the_bounds(condition: Sql, locator: DerivedTable, scan: Scan) -> Sql:
    """Keep a search of a wide column out of the reader's own filter, which would read it in all
    pages. ClickHouse moves no arrayJoin there."""
    if locator.terms == "value" or not isinstance(condition, Expression):
        return condition
    if resolved.columns_in(condition.expr).isdisjoint(scan.columns_of(locator.expression)):
        return condition
    return replace(condition, sql=concat("arrayJoin([", condition.sql, "])"))


def _within_runs(split: Split, segment: Segment, locator: DerivedTable) -> str:
    """True of all rows that can pass. Empty if the locator does not narrow them down."""
    source, scan = split.input, split.input.scan
    found = list(searches(source.filters, locator, scan.table, scan.context.functions))
    strict = [each for each in found if each.needs_all]
    terms = [term for each in strict or found[:1] for term in _terms(each, locator, split)]
    columns = {name: column_in_filter(split, segment, name) for name in locator.keys}
    if not terms or len(terms) > _MAX_TERMS or not all(columns.values()):
        return ""
    listed, table = ", ".join(terms), locator.table.sql
    fewest = f"length(arrayDistinct([{listed}]))" if strict else "1"
    runs = (
        f"SELECT _hp_path, _hp_run FROM {table} WHERE _hp_term IN ({listed}) "
        f"GROUP BY _hp_path, _hp_run HAVING uniqExact(_hp_term) >= {fewest}"
    )
    answer = source.probes.ask(
        f"SELECT arrayAll(_hp_each -> isNotNull(_hp_each), [{listed}]), groupArray(_hp_bounds) "
        f"FROM (SELECT _hp_bounds FROM {table} WHERE _hp_term = {BOUNDS} "
        f"AND (_hp_path, _hp_run) IN ({runs}) LIMIT {_MAX_RUNS + 1})"
    )
    if not answer:
        return ""
    [[are_understood, bounds]] = answer
    if not are_understood or len(bounds) > _MAX_RUNS:
        return ""
    return _in_any([_between(each.split(","), columns, scan) for each in sorted(set(bounds))])


def _in_any(runs: list[list[str]]) -> str:
    """True where all conditions of some run are. Those that share the first test it only once."""
    by_first = defaultdict(list)
    for first, *others in runs:
        by_first[first].append(" AND ".join(others) or "1")
    groups = (f"({first} AND ({' OR '.join(others)}))" for first, others in by_first.items())
    return " OR ".join(groups) or "0"


def _terms(search: Search, locator: DerivedTable, split: Split) -> list[str]:
    """As SQL. One is NULL if its constant may equal a value whose text is another."""
    terms = [term_of(literal(token)) for token in search.tokens]
    for value in search.values:
        kind = _type_of_terms(locator, split.input.scan)
        constant = resolved.render(value, split.input.edits, lambda _: None)
        text = f"toString(accurateCastOrNull(({constant}), {literal(str(kind))}))"
        is_plain = f"match(toTypeName(({constant})), {literal(_plain_constants(kind))})"
        terms.append(term_of(f"if({is_plain}, {text}, NULL)"))
    return terms


def _plain_constants(kind: Type) -> str:
    """A pattern for the types of the constants that equal only what they are cast to.

    A String equals a FixedString as if it were padded, and an array after IN is a list.
    """
    others = {"String": "", "FixedString": "|FixedString"}.get(kind.name, "|U?Int|UUID|IPv")
    return rf"^(LowCardinality\(|Nullable\()*(String{others})"


def _type_of_terms(locator: DerivedTable, scan: Scan) -> Type:
    [name] = scan.columns_of(locator.expression)
    kind = parse_type(scan.column_type(name)).core
    if kind.name == "Map":
        return kind.args[0 if locator.expression.startswith("mapKeys") else 1].core
    return kind.args[0].core if kind.name == "Array" else kind


def _between(ends: list[str], columns: Mapping[str, str], scan: Scan) -> list[str]:
    """The conditions that the rows of one run meet. `columns` has the SQL for each of its keys."""
    conditions = []
    for name, low, high in zip(columns, ends[::2], ends[1::2], strict=True):
        column, kind = columns[name], scan.column_type(name)
        if low == high:
            conditions.append(f"{column} = {_value(low, kind)}")
        else:
            conditions.append(f"{column} BETWEEN {_value(low, kind)} AND {_value(high, kind)}")
    return conditions


def _value(end: str, kind: str) -> str:
    domain = domain_of(kind)
    assert domain
    if not domain.discrete:
        return literal(bytes.fromhex(end).decode(errors="surrogateescape"))
    return domain.value(str(int(end))) if domain.temporal else str(int(end))
