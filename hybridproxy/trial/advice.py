"""What would help a query that the proxy answers more slowly than the real table."""

from __future__ import annotations

from hybridproxy.planner.functions import Functions
from hybridproxy.router.route import Attempt
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.tree import Call, Name, Node, Select, bare, conjuncts, walk
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.predicates import columns_in
from hybridproxy.trial.findings import QueryFinding


def advice_for(
    finding: QueryFinding, text: str, attempt: Attempt, definition: Definition, functions: Functions
) -> list[str]:
    lakes = {segment.name for segment in definition.segments if segment.iceberg}
    if lakes.isdisjoint(finding.segments):
        return ["It reads no row of the lake, so the time goes to planning, which is remembered."]
    advice = []
    if finding.repeated_seconds is not None and not finding.is_slow(finding.repeated_seconds):
        advice.append("Only its first run is slower, since the cache then answers for the lake.")
    if any(f"{lake}-late" in finding.segments for lake in lakes):
        advice.append("It also looks for late rows, which costs less after a move and a trim.")
    if attempt.detail:
        advice.append(f"It gets the {attempt.kind} plan, because {attempt.detail}.")
    try:
        nodes = list(walk(parse_query(text)))
    except SqlError:
        return advice
    selects = [node for node in nodes if isinstance(node, Select)]
    filters = [each for select in selects for each in (select.prewhere, select.where) if each]
    filtered = {name for each in filters for name in columns_in(text[each.start : each.end])}
    columns = {column.name for column in definition.columns}
    keys = sorted(columns & set(columns_in(definition.segments[0].where)))
    if filtered.isdisjoint([*keys, *definition.derived]):
        advice.append(f"A filter on {' or '.join(keys)} would let it skip the lake, or most of it.")
    else:
        advice.append("An earlier watermark would keep more of its rows in the hot table.")
    if any(isinstance(node, Call) and functions.aggregate(node.name) for node in nodes):
        if attempt.kind in ("single", "pushdown") and not definition.merging.mode:
            advice.append("An aggregating projection that covers it would give the lake a rollup.")
    else:
        indexed = {name for each in definition.skip_indexes for name in columns_in(each.expression)}
        indexed |= {*keys, *columns_in(definition.segments[0].sorting_key)}
        for column in sorted((_looked_up(filters) & columns) - indexed):
            advice.append(
                f"With a bloom_filter index on {column}, files that are written from then on "
                "would have a Bloom filter."
            )
    return advice


def _looked_up(filters: list[Node]) -> set[str]:
    """The names that a filter requires to equal something."""
    found = set()
    for term in (term for each in filters for term in conjuncts(each)):
        if isinstance(term, Call) and term.name in ("equals", "in"):
            found |= {name.parts[-1] for name in map(bare, term.args) if isinstance(name, Name)}
    return found
