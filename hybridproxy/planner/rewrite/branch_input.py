"""The rows that a SELECT consumes, restated so that each segment can produce its share alone.

    FROM (SELECT * FROM events WHERE a) AS e JOIN countries AS c ON ... WHERE b
    ->  FROM segment AS e GLOBAL JOIN countries AS c ON ... WHERE predicate AND a AND b

Subqueries are dissolved because one around a Distributed table keeps work off the shards.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.model import Segment
from hybridproxy.planner.analyze import resolved
from hybridproxy.planner.analyze.joins import can_go_into_branches
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.operators import Expression, SegmentScan
from hybridproxy.planner.plan import NotApplicableError
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.sql import tree
from hybridproxy.sql.splice import Edit, Edits, Sql
from hybridproxy.sql.tree import Alias, ArrayJoin, Call, Name, Node, Source

UNMOVABLE = resolved.VOLATILE | resolved.OPAQUE | resolved.LOCAL
_NOT_PER_ROW = UNMOVABLE | resolved.AGGREGATE | resolved.WINDOW


def require_movable(expr: ResolvedExpr, traits: int = UNMOVABLE) -> None:
    """Raise NotApplicableError, which names the part at fault, if it has one of the traits."""
    if not expr.traits & traits:
        return
    culprit = [part for part in expr.walk() if part.traits & traits][-1]
    if isinstance(culprit.node, Call):
        raise NotApplicableError("function", f"{culprit.name} cannot be moved into the segments")
    if isinstance(culprit.node, tree.Subquery):
        raise NotApplicableError("expression", "a subquery might give each segment different rows")
    raise NotApplicableError("expression", "a name or matcher is not understood")


def hybrid_below(scope: Scope) -> TableExpression | None:
    """The mention that this SELECT reads first, directly or through plain subqueries."""
    first = scope.inputs[0] if scope.inputs else None
    if first and first.inner and _only_projects(first.inner):
        return hybrid_below(first.inner)
    return first if first and first.table else None


def _only_projects(scope: Scope) -> bool:
    """Whether the SELECT only filters rows and computes columns, so that it can be dissolved."""
    select = scope.select
    if select.distinct or select.distinct_on or select.settings or select.totals:
        return False
    if select.after_filters() or len(select.sources) != 1 or scope.outputs is None:
        return False
    nodes = [node for node in (*select.items, select.prewhere, select.where) if node]
    barred = _NOT_PER_ROW | resolved.EXPANDS
    # A subquery in it could mean another CTE once it stands elsewhere.
    return not any(
        scope.resolve(node).traits & (barred | resolved.LOOKUP)
        for node in nodes
        if not scope.is_shorthand(node)
    )


@dataclass
class BranchInput:
    """The table, the joins and the filters that every branch of one SELECT reads."""

    scope: Scope
    mention: TableExpression
    scan: Scan
    edits: Edits
    probes: Probes
    words: Collection[str]  # every name in the query
    prewhere: list[ResolvedExpr] = field(default_factory=list)
    where: list[ResolvedExpr] = field(default_factory=list)
    # For each segment, the filters that all its rows are known to pass.
    implied: Mapping[Segment, Collection[ResolvedExpr]] = field(default_factory=dict)
    traits: int = 0  # of every expression that `sql` has been given
    _columns: set[str] = field(default_factory=set)  # that those read

    @property
    def qualifier(self) -> str:
        return self.scope.inputs[0].qualifier

    @property
    def joined(self) -> bool:
        return len(self.scope.select.sources) > 1

    @property
    def filters(self) -> list[ResolvedExpr]:
        return [*self.prewhere, *self.where]

    def sql(self, expr: ResolvedExpr) -> Sql:
        """The expression as it stands in a branch. Its traits are added to `traits`."""
        self.traits |= expr.traits
        self._columns |= resolved.columns_in(expr)
        sql = resolved.qualified(expr, self.edits, self.qualifier)
        return Expression(expr, sql, self.edits.source)

    def columns_read(self) -> set[str]:
        """The table's columns that the branches so far may read, besides the segments' own."""
        if self.joined or self.traits & (resolved.LOOKUP | resolved.FOREIGN):
            # USING, ARRAY JOIN and a correlated subquery name columns that are not resolved.
            return self._columns | self.scan.named_columns(self.words)
        return set(self._columns)

    def _joins(self, segment: Segment) -> Sql:
        """The text that follows the table in a branch's FROM."""
        select = self.scope.select
        changes: list[Edit] = []
        for source in select.sources[1:]:
            for node in _computed_in(source):
                value = node.value if isinstance(node, Alias) else node
                changes.append((value.start, value.end, self.sql(self.scope.resolve(value))))
            # A lookup table may exist on the initiator alone.
            join = source.join if isinstance(source, Source) and segment.distributed else None
            if join and "GLOBAL" not in join.words:
                word = self.edits.splice(join.start, join.keyword_end)
                changes.append((join.start, join.keyword_end, f"GLOBAL {word}"))
        return self.edits.splice(select.sources[0].end, select.from_end, changes)

    def rows(self, segment: Segment, also: Sequence[Sql] = ()) -> SegmentScan:
        """The FROM and the filters of the segment's branch, with the conditions in `also`."""
        needless = self.implied.get(segment, ())
        prewhere = list(map(self.sql, self.prewhere))  # whole, since it acts before FINAL
        where = [self.sql(expr) for expr in self.where if expr not in needless]
        joins = self._joins(segment)
        return self.scan.read(segment, self.qualifier, prewhere, [*where, *also], joins)


def _computed_in(source: Source | ArrayJoin) -> list[Node]:
    """The expressions that a join computes: its ON, or the aliased items of an ARRAY JOIN."""
    if isinstance(source, ArrayJoin):
        return [item for item in source.items if isinstance(item, Alias)]
    return [source.join.on] if source.join and source.join.on else []


def branch_input(
    scope: Scope, scan: Scan, edits: Edits, probes: Probes, words: Collection[str]
) -> BranchInput:
    """Gather the filters down to the table. Raises NotApplicableError if any cannot move."""
    mention = scan.mention
    branch = BranchInput(scope, mention, scan, edits, probes, words)
    if scope.select.unusual or not scan.movable:
        raise NotApplicableError("shape", "the clauses or a segment predicate cannot be moved")
    if branch.qualifier in (mention.columns or ()):
        raise NotApplicableError("names", "the table's name is also a column's")
    level: Scope | None = scope
    while level:
        select = level.select
        if select.prewhere and level is not mention.scope:
            raise NotApplicableError("shape", "PREWHERE stands over a subquery")
        if select.prewhere:
            branch.prewhere += level.resolve(select.prewhere).conjuncts()
        if select.where:  # an inner query's filter comes first
            branch.where = [*level.resolve(select.where).conjuncts(), *branch.where]
        level = level.inputs[0].inner
    for expr in branch.filters:
        require_movable(expr, _NOT_PER_ROW)
    _check_joins(branch)
    return branch


def _check_joins(branch: BranchInput) -> None:
    """Raise NotApplicableError unless each segment can do the joins by itself."""
    scope = branch.scope
    is_in_subquery = branch.mention.scope is not scope
    for source in scope.select.sources[1:]:
        if isinstance(source, ArrayJoin):
            renames = [item for item in source.items if not isinstance(item, Alias)]
            scan = branch.scan
            is_filtered = branch.prewhere or any(scan.restrictions(s, "t") for s in scan.segments)
            if is_in_subquery or (renames and is_filtered) or not _are_bare_columns(renames, scope):
                raise NotApplicableError("join", "this ARRAY JOIN cannot go into the segments")
        elif not source.join or not can_go_into_branches(source.join, scope):
            raise NotApplicableError("join", "only LEFT and INNER joins of all rows are split")
        elif source.join.using and (
            is_in_subquery or not _are_bare_columns(source.join.using, scope)
        ):
            raise NotApplicableError("join", "USING names more than the table's columns")
        elif not isinstance(source.table, Name) and _may_vary(source.table, scope):
            raise NotApplicableError("join", "the joined rows might differ between segments")
        for node in _computed_in(source):
            require_movable(scope.resolve(node.value if isinstance(node, Alias) else node))
    for other in scope.inputs[1:]:
        cte = other.inner.select if other.inner else None
        if other.over_hybrid or (cte and _may_vary(cte, scope)):
            raise NotApplicableError("join", "the joined rows are not an ordinary table's")
    if is_in_subquery and branch.joined and _exposes_a_column(branch):
        raise NotApplicableError("names", "dissolving the subquery would make a name ambiguous")


def _are_bare_columns(nodes: Sequence[Node], scope: Scope) -> bool:
    return all(isinstance(node, Name) and node.parts[0] not in scope.aliases for node in nodes)


def _may_vary(table: Node, scope: Scope) -> bool:
    calls = [node for node in tree.walk(table) if isinstance(node, Call)]
    return scope.may_vary(table) or any(call.name.startswith("generate") for call in calls)


def _exposes_a_column(branch: BranchInput) -> bool:
    """Whether the query gives a joined table's column a name that the table has too."""
    columns = branch.mention.columns or {}
    return any(
        isinstance(node, Name)
        and node.parts[0] in columns
        and branch.scope.resolve(node).traits & resolved.FOREIGN
        for node in branch.scope.own_nodes
    )
