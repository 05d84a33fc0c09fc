"""Put segments in the place of a hybrid table, and leave the rest of the SELECT as it is.

FROM events WHERE w   ->   FROM events_hot AS events WHERE predicate AND w             (inline)
FROM events WHERE w   ->   FROM (SELECT ... UNION ALL SELECT ...) AS events WHERE w      (union)
"""

from __future__ import annotations

from collections.abc import Collection

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.joins import filters_before_join
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.operators import Branch, Union, conjunction
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.rewrite.branch_input import UNMOVABLE
from hybridproxy.planner.rewrite.scan import Scan, is_direct_merge_tree
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits, Sql, concat
from hybridproxy.sql.tree import Alias, Call, Name, Node, Select, Star, walk
from hybridproxy.statements.partitions import certain_partition_id

# MergeTree's own; in other segments each has its type's default.
_OF_PARTS = {
    "_part": "LowCardinality(String)",
    "_partition_id": "LowCardinality(String)",
    "_part_index": "UInt64",
    "_part_offset": "UInt64",
    "_block_number": "UInt64",
    "_block_offset": "UInt64",
}
_WRONG_ACROSS_SHARDS = ("distributed_group_by_no_merge", "aggregate_functions_null_for_empty")
VIRTUAL = frozenset({"_table", "_database", "_segment", "_sample_factor", "_shard_num", *_OF_PARTS})


def can_inline(mention: TableExpression, scan: Scan, words: Collection[str]) -> bool:
    """Whether the only segment can stand in the table's place, with no subquery round it.

    The shards then do the whole query, and must compute what one server would.
    """
    scope, select = mention.scope, mention.scope.select
    if len(scan.segments) > 1 or len(select.sources) > 1 or select.unusual or not scan.movable:
        return False
    if scan.segments[0].rows:  # a subquery hides no MATERIALIZED column from `*`
        return False
    outside = [node.name for node in scope.withs if isinstance(node, Alias)]
    taken = (*scope.aliases, *outside, *(mention.columns or ()))
    if mention.qualifier in taken or _virtual_columns(mention, words):
        return False
    if not scan.distributed:
        return True
    if any(map(scope.settings.on, _WRONG_ACROSS_SHARDS)):
        return False
    return not any(_may_differ_by_shard(node, scope) for node in scope.own_nodes)


def _may_differ_by_shard(node: Node, scope: Scope) -> bool:
    if not isinstance(node, Call) or node.operator:
        return False
    is_doubtful = scope.functions.nature(node.name) in ("volatile", "unknown")
    return is_doubtful and not scope.functions.aggregate(node.name)


def inline(mention: TableExpression, scan: Scan, edits: Edits, words: Collection[str]) -> None:
    """Read the only segment in the table's place, with its predicate among the filters."""
    select, segment = mention.scope.select, scan.segments[0]
    if not _stars(mention.scope):
        scan.read_locally(segment, scan.named_columns(words))
    prewhere = _conditions(edits, select.prewhere)
    where = _conditions(edits, select.where)
    rows = scan.read(segment, mention.qualifier, prewhere, where)
    edits.replace(mention.source.start, select.filters_end, rows)


def unite(
    mention: TableExpression, scan: Scan, edits: Edits, words: Collection[str], sealed: bool
) -> None:
    """Read a union of the segments in the table's place. `sealed` hides it in view()."""
    scope, qualifier = mention.scope, mention.qualifier
    stars, names = _stars(scope), list(mention.columns or ())
    # A pattern matches MATERIALIZED and ALIAS columns too, which `*` leaves out.
    patterns = [star for star in stars if "'" in edits.source[star.start : star.matcher_end]]
    natural = any(i.source.join and "NATURAL" in i.source.join.words for i in scope.inputs)
    shown = mention.starred() or {}
    named = scan.named_columns(words)
    columns = []  # that the union must have
    for name in names:
        is_selected_unnamed = (stars or natural) and name in shown
        if patterns or is_selected_unnamed or name in named:
            columns.append(name)
    virtual = _virtual_columns(mention, words)
    if not virtual:
        for segment in scan.segments:
            scan.read_locally(segment, columns)
    prewhere = _take_prewhere(mention, edits) if mention is scope.inputs[0] else []

    def branch(segment: Segment) -> Branch:
        items = [f"{identifier(qualifier)}.{identifier(name)}" for name in columns]
        items += [f"{_virtual_value(name, segment, scan, qualifier)} AS {name}" for name in virtual]
        rows = scan.read(segment, qualifier, prewhere, [])
        return Branch(", ".join(items) or "1", rows, settings=scan.reader_settings(segment))

    union = Union(list(map(branch, scan.segments)))
    rows = concat("view" if sealed else "", union, f" AS {identifier(qualifier)}")
    edits.replace(mention.source.start, mention.source.end, rows)
    for star in stars:  # each must leave out what the union has and the table's `*` has not
        matcher = str(edits.splice(star.start, star.matcher_end))
        hidden = [] if star in patterns else [name for name in columns if name not in shown]
        is_list = matcher.endswith(")") and star not in patterns
        is_ours = not star.qualifier or star.qualifier in mention.qualifiers
        if (extra := [*hidden, *virtual]) and is_ours and not is_list:
            hiding = f"{matcher} EXCEPT ({', '.join(map(identifier, extra))})"
            edits.replace(star.start, star.matcher_end, hiding)


def _conditions(edits: Edits, *filters: Node | None) -> list[Sql]:
    """The text of each of the filters that is there."""
    return [edits.splice(node.start, node.end) for node in filters if node]


def merge_prewhere(select: Select, edits: Edits) -> None:
    """Move PREWHERE into WHERE, since views and subqueries refuse it."""
    if select.prewhere:
        texts = _conditions(edits, select.prewhere, select.where)
        edits.replace(select.from_end, select.filters_end, conjunction("WHERE", texts))


def _take_prewhere(mention: TableExpression, edits: Edits) -> list[Sql]:
    """Take PREWHERE out of the SELECT, and give what each branch must test in its place.

    It acts before FINAL and before joins. Without those it is only a WHERE.
    """
    scope, select = mention.scope, mention.scope.select
    if not select.prewhere or select.unusual:
        return []
    expr = scope.resolve(select.prewhere)
    defines = any(isinstance(node, Alias) for node in walk(select.prewhere, into_queries=False))
    if not defines and not expr.traits & (UNMOVABLE | resolved.FOREIGN | resolved.AGGREGATE):
        where = _conditions(edits, select.where)
        edits.replace(select.from_end, select.filters_end, conjunction("WHERE", where) or " ")
        return [resolved.qualified(expr, edits, mention.qualifier)]
    if not prewhere_is_a_where(mention):
        raise NotApplicableError("expression", "a PREWHERE that must act first is not understood")
    merge_prewhere(select, edits)
    return []


def prewhere_is_a_where(mention: TableExpression) -> bool:
    scope = mention.scope
    only_tables = len(scope.inputs) == len(scope.select.sources)
    return only_tables and filters_before_join(mention) and not mention.source.final


def drop_database(mention: TableExpression, edits: Edits) -> None:
    """`db.events.x` becomes `events.x`, since the segment goes by one name only."""
    inputs = mention.scope.inputs
    known = {name.split(".")[0] for name in mention.columns or ()} | VIRTUAL
    prefixes = [q for q in mention.qualifiers if all(q != (each.qualifier,) for each in inputs)]
    tables = [each.source.table for each in inputs]
    for node in mention.scope.own_nodes:
        if isinstance(node, Star) and node.qualifier in prefixes:
            edits.replace(node.start, node.matcher_end, f"{identifier(mention.qualifier)}.*")
        elif isinstance(node, Name) and node not in tables:
            for prefix in prefixes:
                start, rest = node.parts[: len(prefix)], node.parts[len(prefix) :]
                if start != prefix or not rest:
                    continue
                if rest[0].split(".")[0] in known or not mention.table:
                    parts = (mention.qualifier, *rest)
                    edits.replace(node.start, node.end, ".".join(map(identifier, parts)))


def rename(mention: TableExpression, relation: str, edits: Edits) -> None:
    """Read something else under the name that the query knows it by."""
    drop_database(mention, edits)
    table, alias = mention.source.table, mention.source.alias
    named = relation if alias else f"{relation} AS {identifier(mention.qualifier)}"
    edits.replace(table.start, table.end, named)


def make_global(scope: Scope, edits: Edits) -> None:
    """Turn each IN over a table into GLOBAL IN.

    A shard may lack that table, and would see only its own share of a hybrid one.
    """
    for node in scope.own_nodes:
        if isinstance(node, Call) and node.keyword and scope.reads_a_table(node):
            edits.replace(*node.keyword, "GLOBAL IN" if node.name == "in" else "GLOBAL NOT IN")


def _stars(scope: Scope) -> list[Star]:
    """The SELECT's stars and matchers, but for that of count(*)."""
    counted = {
        arg
        for node in scope.own_nodes
        if isinstance(node, Call) and node.name.lower() == "count" and not node.distinct
        for arg in node.args
        if isinstance(arg, Star) and arg.plain
    }
    return [node for node in scope.own_nodes if isinstance(node, Star) and node not in counted]


def _virtual_columns(mention: TableExpression, words: Collection[str]) -> list[str]:
    """The virtual columns that the SELECT names."""
    used = {p for node in mention.scope.own_nodes if isinstance(node, Name) for p in node.parts}
    return sorted(VIRTUAL.intersection(words, used) - set(mention.columns or ()))


def _virtual_value(name: str, segment: Segment, scan: Scan, qualifier: str) -> str:
    table = scan.table.name
    constants = {"_table": table.name, "_database": table.database, "_segment": segment.name}
    if name in constants:
        return f"materialize(toLowCardinality({literal(constants[name])}))"
    if name == "_sample_factor":
        return f"toFloat64({scan.sample_factor()})"
    if name == "_shard_num":
        native = segment.direct and segment.distributed
    else:
        native = is_direct_merge_tree(segment)
    first = scan.table.segments[0]
    if name == "_partition_id" and not native and is_merge_tree(first.engine):
        return f"toLowCardinality(materialize({certain_partition_id(first.partition_key)}))"
    kind = literal(_OF_PARTS.get(name, "UInt32"))
    return f"{identifier(qualifier)}.{name}" if native else f"defaultValueOfTypeName({kind})"
