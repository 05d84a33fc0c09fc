"""Plan a statement: the cheapest kind that is provably exact.

The phases are parse, bind, prune, rewrite and print. A SELECT that no rule splits reads its
segments in place of the table. Where even that is in doubt, the published view answers.
"""

from __future__ import annotations

import dataclasses

from hybridproxy.model import HybridTable, PlanKind, TableName
from hybridproxy.planner.analyze.bind import Bound, bind
from hybridproxy.planner.analyze.scope import TableExpression
from hybridproxy.planner.caching.cache_partials import cache_partials
from hybridproxy.planner.caching.read_statistics import read_statistics
from hybridproxy.planner.caching.reuse import Reuse
from hybridproxy.planner.changes.judge import plan_commands
from hybridproxy.planner.context import Context
from hybridproxy.planner.fall_back import (
    MAX_LENGTH,
    refuse_lost_tokenizer,
    unplanned,
    unread_plan,
    view_is_final,
    view_plan,
    views_named_in,
)
from hybridproxy.planner.in_place import refusal, refuse_hidden
from hybridproxy.planner.plan import (
    NotApplicable,
    NotApplicableError,
    Plan,
    QueryError,
    Shortcut,
    Verdict,
)
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.segments import surviving
from hybridproxy.planner.restate.inline_views import inline_views
from hybridproxy.planner.restate.sample_rows import sample_rows
from hybridproxy.planner.restate.text_index import text_index
from hybridproxy.planner.rewrite.find_top_rows import find_top_rows
from hybridproxy.planner.rewrite.latest_rows import latest_rows
from hybridproxy.planner.rewrite.pushdown_aggregation import (
    aggregates,
    is_distinct,
    pushdown_aggregation,
    pushdown_distinct,
)
from hybridproxy.planner.rewrite.pushdown_cost import pushdown_cost
from hybridproxy.planner.rewrite.pushdown_limit import (
    gains_from_a_branch,
    has_limit,
    is_lookup,
    pushdown_limit,
    pushdown_rows,
)
from hybridproxy.planner.rewrite.read_local import read_local
from hybridproxy.planner.rewrite.read_located import read_located
from hybridproxy.planner.rewrite.read_rollup import read_rollup
from hybridproxy.planner.rewrite.read_stored import read_stored
from hybridproxy.planner.rewrite.rewriter import Kept, Rewriter, repairs
from hybridproxy.planner.rewrite.scan import Scan
from hybridproxy.planner.rewrite.skip_predicate import skip_predicate
from hybridproxy.planner.rewrite.split import Rules
from hybridproxy.planner.rewrite.tune_reader import tune_reader
from hybridproxy.planner.rewrite.whole_hot_table import whole_hot_table
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import parse_query
from hybridproxy.sql.statements import Target, read_statement
from hybridproxy.sql.tree import Name, Subquery, walk

# These come first. The statement that one gives is planned in place of the caller's.
RESTATEMENTS = (inline_views, text_index, sample_rows)
# The other two make up for what cold rows lack.
_RESTATEMENTS_OF_HOT_READS = (inline_views,)

# rewrite/split.py has what each rule tells the later ones.
RULES = Rules(
    # In the order in which ClickHouse runs the clauses, since only the first can go into the
    # segments: a LIMIT over groups is no limit on rows. The last two have none of those.
    split=(
        (aggregates, pushdown_aggregation),
        (is_distinct, pushdown_distinct),
        (has_limit, pushdown_limit),
        (is_lookup, pushdown_limit),
        (gains_from_a_branch, pushdown_rows),
    ),
    branch=(
        # These two build branches anew, which would undo the work of any other rule before them.
        read_local,
        latest_rows,
        # What answers without reading rows, the cheapest first. A segment gets only one of them.
        read_statistics,
        read_rollup,
        # For the Iceberg segments whose rows must still be read.
        read_stored,
        # For those rows, a local table may tell in which pages they lie.
        find_top_rows,
        read_located,
        # It gives the split up, unless a derived table or statistics have made it worth while.
        pushdown_cost,
        # It changes the filters of branches whose tables are now chosen. In Iceberg, only a
        # branch of read_stored can skip one.
        skip_predicate,
        tune_reader,
        # Last, since a branch's final text is the key under which its result is remembered.
        cache_partials,
    ),
)

_MAX_RESTATED = 16
_WORST_FIRST: tuple[PlanKind, ...] = ("union", "pushdown", "single")
_BESIDE = NotApplicable("syntax", "it runs beside a query")
_WAITS = NotApplicable("shape", "it replaces a tiered table")
_NO_RULE = NotApplicable(
    "shape", "no aggregation, DISTINCT or LIMIT stands directly over the table"
)


class Planner:
    """Call `plan` until it leaves no question open. The text is read only once."""

    def __init__(self, text: str, context: Context, complete: bool = True, depth: int = 0) -> None:
        self._text, self._context, self._depth = text, context, depth
        self._complete = complete
        self.statement = statement = read_statement(text, context.params)
        self._bound: Bound | NotApplicable | None = None
        if statement.query_at is None:
            return
        if len(text) > MAX_LENGTH or depth > _MAX_RESTATED or not complete:
            self._bound = NotApplicable("size", f"the statement has over {MAX_LENGTH} characters")
            return
        try:
            query = parse_query(text, statement.query_at, context.params)
            query.settings = statement.settings | query.settings
            self._bound = bind(text, query, context)
        except SqlError as error:
            self._bound = NotApplicable("syntax", str(error))

    def plan(self, probes: Probes) -> Plan:
        plan = self._plan_statement(probes)
        if not self._depth:
            plan = self._redirect_insert(plan)
        bare_names = self._bare_names() | plan.bare_names
        return dataclasses.replace(plan, bare_names=bare_names, reads=self.statement.reads)

    def _bare_names(self) -> frozenset[str]:
        """The names without a database that are taken for a hybrid table, or a view of one."""
        statement, bound, context = self.statement, self._bound, self._context
        names = [statement.table.parts] if statement.table else []
        if isinstance(bound, Bound):
            sources = (*bound.mentions, *(mention.source for mention, _ in bound.dependents))
            names += [source.table.parts for source in sources if isinstance(source.table, Name)]
        bare = [parts for parts in names if len(parts) == 1]
        return frozenset(
            parts[0]
            for parts in bare
            if context.hybrid(parts) or context.resolve(parts) in context.dependents
        )

    def _redirect_insert(self, plan: Plan) -> Plan:
        """Send an INSERT INTO the hybrid name to the first segment."""
        target: Target | None = self.statement.table
        table = self._context.hybrid(target.parts) if target else None
        if not target or not table or table.in_place or plan.error:
            return plan
        first, text = table.segments[0], plan.statement or self._text
        if (doubt := self._context.doubts.get(table.name)) and doubt.reason == "stale":
            message = f"It is not certain where rows go, since {doubt.detail}. Try again"
            return Plan("view", error=QueryError("TABLE_IS_READ_ONLY", message))
        if self.statement.keeps_engine and (first.distributed or not is_merge_tree(first.engine)):
            message = f"A copy of {table.name} would write into its rows. Give the copy an ENGINE"
            return Plan("view", error=QueryError("NOT_IMPLEMENTED", message))
        text = f"{text[: target.start]}{(first.source or first.relation).sql}{text[target.end :]}"
        if plan.kind != "passthrough":
            return dataclasses.replace(plan, statement=text)
        verdict = Verdict(table.name, first.name, True, "it takes the inserts")
        return dataclasses.replace(plan, kind="single", statement=text, verdicts=(verdict,))

    def _plan_statement(self, probes: Probes) -> Plan:
        bound, query_at = self._bound, self.statement.query_at
        if self._depth or (query_at == 0 and isinstance(bound, Bound)):
            return self._plan_query(probes)
        judged = plan_commands(self._text, self._context, probes, self._complete, query_at)
        if judged.error or query_at is None:
            return judged
        if judged.changes and not judged.statement:
            return self._plan_waiting_query(judged)
        plan = self._plan_query(probes)
        if judged.statement or judged.checks:  # of a command that runs beside the query
            if plan.kind == "passthrough":
                return judged
            return unplanned(self._text, self._context, _BESIDE)
        return dataclasses.replace(plan, guarded=judged.guarded)

    def _plan_waiting_query(self, judged: Plan) -> Plan:
        """For CREATE OR REPLACE TABLE ... AS SELECT. It waits for its turn, and rows may move."""
        bound = self._bound
        if not isinstance(bound, Bound) or bound.dependents:
            return unplanned(self._text, self._context, _WAITS)
        if refused := refuse_hidden(bound, self._context):
            return refused
        if not bound.mentions:
            return judged
        view = self._view(bound, _WAITS)
        return dataclasses.replace(view, changes=judged.changes, guarded=judged.guarded)

    def _plan_query(self, probes: Probes) -> Plan:
        bound, context = self._bound, self._context
        if isinstance(bound, NotApplicable):
            plan = unread_plan(self._text[self.statement.query_at :], context, bound)
            return dataclasses.replace(plan, unparsed=bool(plan.error) and bound.reason == "syntax")
        if not bound:
            return Plan("passthrough")
        if refused := refuse_hidden(bound, context):
            return refused
        if refused := refuse_lost_tokenizer(self._text, views_named_in(self._text, context)):
            return refused
        if not bound.mentions and not bound.dependents:
            return Plan("passthrough")
        tables = _tables(bound)
        doubts = [context.doubts[table.name] for table in tables if table.name in context.doubts]
        unusual_setting = bound.settings.doubt()
        # Of a table in place, ClickHouse itself sees to the rights and policies on hot rows.
        in_place = all(t.in_place and not t.allow_gaps for t in tables) and not bound.dependents
        hot_table_may_answer = in_place and all(
            each.reason in ("rights", "row_policy") for each in doubts
        )
        kept: Kept = {}
        if not unusual_setting and (hot_table_may_answer or not doubts):
            kept = {
                mention: surviving(mention, bound.text, context, probes)
                for mentions in bound.mentions.values()
                for mention in mentions
            }
        is_hot = bool(kept) and all(
            mention.table and set(segments) <= {mention.table.segments[0]}
            for mention, segments in kept.items()
        )
        if not probes.open:
            if is_hot and hot_table_may_answer and "_segment" not in self._text:
                return Plan("single", verdicts=_verdicts(bound, kept), as_it_came=True)
            restatements = _RESTATEMENTS_OF_HOT_READS if is_hot else RESTATEMENTS
            for restate in restatements:
                if edits := restate(bound, context, probes):
                    text = str(edits.splice())
                    plan = Planner(text, context, depth=self._depth + 1).plan(probes)
                    return _sending(plan, text)
        if doubt := (doubts[0] if doubts else unusual_setting):
            return self._view(bound, doubt)
        if probes.open:
            return self._view(bound, NotApplicable("error", "ClickHouse has not answered yet"))
        for mention, segments in kept.items():
            if fault := Scan(mention, list(segments), context).error():
                return Plan("view", verdicts=_verdicts(bound, kept), error=fault)
        try:
            return self._rewrite(bound, kept, probes)
        except NotApplicableError as error:
            return self._view(bound, error.why_not)

    def _rewrite(self, bound: Bound, kept: Kept, probes: Probes, is_shortcut: bool = False) -> Plan:
        """Apply the rules to the query, which reads the segments in `kept`, and print it."""
        statement, context = self.statement, self._context
        if not statement.returns_rows:
            context = dataclasses.replace(context, caching=False)
        rewrite = Rewriter(
            bound, _in_fewest_branches(bound, kept), context, probes, statement.reads
        )
        rewrite.run(RULES)
        tree = rewrite.edits.splice()
        text = str(tree)
        limit = bound.settings.get("max_query_size", str(MAX_LENGTH))
        if limit.isdigit() and 0 < int(limit) < len(text.encode(errors="replace")):
            raise NotApplicableError("size", "the rewrite would pass max_query_size")
        reasons = [
            rewrite.why_not.get(mention, _NO_RULE)
            for mention, kind in rewrite.kinds.items()
            if kind == "union"
        ]
        reuse = Reuse(tree, bound.settings)
        uncached = (split.cache.why_not for split, _ in rewrite.splits if split.cache.why_not)
        return Plan(
            next(each for each in _WORST_FIRST if each in rewrite.kinds.values()),
            text,
            _verdicts(bound, kept, is_shortcut),
            not_applicable=reasons[0] if reasons else None,
            fallback=self._fallback(bound, kept, probes) if statement.reads else None,
            shortcut=None if is_shortcut else self._shortcut(bound, kept, probes, rewrite),
            summarized=_summarized_segments(kept, rewrite),
            sources=tuple((*key, source) for key, source in rewrite.sources.items()),
            reuse=reuse if reuse.branches else None,
            not_reusable=next(uncached, Plan.not_reusable),
        )

    def _shortcut(
        self, bound: Bound, kept: Kept, probes: Probes, rewrite: Rewriter
    ) -> Shortcut | None:
        """The plan for when the latest rows all lie in the first segment."""
        if not self.statement.reads:
            return None
        for split, uses in rewrite.splits:
            alone = split.first_alone
            sharing = {other for each in uses for other in bound.mentions[each.source]}
            if not alone or sharing != set(uses):
                continue
            narrowed = {**kept, **{mention: {alone.segment: ()} for mention in uses}}
            cheaper = self._rewrite(bound, narrowed, probes, is_shortcut=True)
            is_whole_query = split.input.scope.select is bound.query.only_select()
            if not is_whole_query or not self.statement.returns_rows:
                return Shortcut(cheaper, alone.question)
            return Shortcut(cheaper, alone.question, alone.shown)
        return None

    def _fallback(self, bound: Bound, kept: Kept, probes: Probes) -> Plan | None:
        """What to send if ClickHouse refuses the rewrite.

        That is the view. A query with a subquery outside FROM first tries unions hidden in view().
        """
        refused = NotApplicable("error", "ClickHouse refused the rewritten statement")
        view = self._view(bound, refused)
        last = None if view.error else view
        sources = {
            each.source.table for scopes in bound.scopes.values() for each in scopes[0].inputs
        }
        if all(node in sources for node in walk(bound.query) if isinstance(node, Subquery)):
            return last
        try:
            sealed = Rewriter(bound, kept, self._context, probes, reads=True).run(None).edits
        except NotApplicableError:
            return last
        return Plan("union", str(sealed.splice()), _verdicts(bound, kept), refused, fallback=last)

    def _view(self, bound: Bound, why_not: NotApplicable) -> Plan:
        """The plan that leaves the query to the published view."""
        for table in _tables(bound):
            if not table.in_place or not table.has_cold_rows:
                continue
            if misread := bound.settings.misreads_names():
                return refusal(table, f"{misread} is set")
        edits = repairs(bound)
        modified = any(_needs_more_than_a_view(each[0]) for each in bound.mentions.values())
        statement = str(edits.splice()) if edits else None
        return view_plan(_tables(bound), why_not, statement, modified)


def _in_fewest_branches(bound: Bound, kept: Kept) -> Kept:
    """The uses of a CTE share one text, and so must keep to the table's own segments."""
    fewest = dict(kept)
    for mention, *other_uses in bound.mentions.values():
        if mention.table and not other_uses:
            fewest[mention] = whole_hot_table(mention.table, kept[mention])
    return fewest


def _summarized_segments(kept: Kept, rewrite: Rewriter) -> tuple[tuple[TableName, str], ...]:
    """The segments for which a rollup or statistics speak."""
    found = []
    for split, _ in rewrite.splits:
        found += [(split.input.scan.table.name, segment.name) for segment in split.reads.summarized]
    for mention in kept:
        if mention.table:
            found += [(mention.table.name, each.name) for each in mention.pruned_by_statistics]
    return tuple(found)


def _needs_more_than_a_view(mention: TableExpression) -> bool:
    source, table = mention.source, mention.table
    return bool(source.sample or (source.final and table and not view_is_final(table)))


def _sending(plan: Plan, text: str) -> Plan:
    """Make the plan of a restated text send that text, where it would send the caller's."""
    fallback = plan.fallback and _sending(plan.fallback, text)
    return dataclasses.replace(plan, statement=plan.statement or text, fallback=fallback)


def _tables(bound: Bound) -> list[HybridTable]:
    found = {m[0].table.name: m[0].table for m in bound.mentions.values() if m[0].table}
    return list(found.values())


def _verdicts(bound: Bound, kept: Kept, is_shortcut: bool = False) -> tuple[Verdict, ...]:
    """For each segment, whether it is read, and why."""
    read = {(m.table.name, s.name) for m, segments in kept.items() if m.table for s in segments}
    verdicts = []
    for table in _tables(bound):
        for segment in table.segments:
            is_read = (table.name, segment.name) in read
            if is_read:
                why = f"rows may meet {segment.where}"
            elif is_shortcut:
                why = "newer rows fill the limit"
            else:
                why = f"no row that passes the filter meets {segment.where}"
            verdicts.append(Verdict(table.name, segment.name, is_read, why))
    return tuple(verdicts)
