"""Find the ranges of one hot table that a trim should free, and make the steps that do it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hybridproxy.ledger.ranges import HotRange
from hybridproxy.mover.conflicts import describe_conflicts
from hybridproxy.mover.move.late_rows import merge_trimmed
from hybridproxy.mover.mutation import apply_to_parts
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step
from hybridproxy.mover.preflight.readers import losing_history
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.schedule.policy import may_leave_the_disk
from hybridproxy.mover.trim.census import take_census
from hybridproxy.mover.trim.freeing import Freeing
from hybridproxy.mover.trim.merges import SETTINGS_IN_WORDS
from hybridproxy.mover.trim.outcome import TrimOutcome
from hybridproxy.mover.trim.read_back import passes
from hybridproxy.mover.trim.readers import wait_for_queries
from hybridproxy.mover.trim.session import TrimSession
from hybridproxy.sql.quote import literal, negated
from hybridproxy.tables.feeders import shows_late_rows_of
from hybridproxy.tables.freshness import grace_ends_at

# As MergeTree stores them. Each step commits and publishes, so its rows must be worth that.
_STEP_BYTES = 8 * 2**30
# Trimming a partition that also holds hot rows rewrites those, so `serve` waits until it pays.
_WORTH_REWRITING = 0.25


async def _old_enough(pair: TierPair) -> list[HotRange]:
    """The ranges that have hot rows, but for those with a row that was exported ahead."""
    definition, ranges = pair.definition, await (await pair.comparison()).ranges()
    entry, now = (
        pair.deployment.config.hybrid_tables.get(definition.name),
        await pair.clickhouse.clock(),
    )
    old = may_leave_the_disk(definition, entry, now).predicates()[pair.cold.name]
    if old == pair.cold_predicate:
        return ranges
    staying = await _ranges_beyond(pair, old)
    if discarded := {name for name, record in pair.ledger.ranges.items() if record.discarded}:
        staying -= discarded - await _ranges_beyond(pair, pair.served_predicate)
    return [one for one in ranges if one.id not in staying]


async def _ranges_beyond(pair: TierPair, predicate: str) -> set[str]:
    comparison = await pair.comparison(f"({pair.cold_predicate}) AND {negated(predicate)}")
    return {one.id for one in await comparison.ranges()}


async def plan_patches(session: TrimSession) -> list[Step]:
    """A part cannot be detached while a lightweight update waits to be applied to it."""
    source, servers = session.pair.source, session.servers
    if not source.has_patches:
        return []
    ranges = await _old_enough(session.pair)
    cold = {partition for one in ranges for partition in one.partitions}
    select = (
        "SELECT DISTINCT replaceRegexpOne(partition_id, '^patch-[0-9a-f]+-', '') FROM "
        f"system.parts WHERE {source.local.condition('table')} AND active "
        "AND startsWith(partition_id, 'patch-')"
    )
    patched = {name for server in servers for [name] in await server.rows(select)}
    steps = []
    for partition in sorted(patched & cold):
        patches = f"PATCHES IN PARTITION ID {literal(partition)}"
        applying = partial(apply_to_parts, source, servers, patches, session.run.progress)
        steps.append(Step(f"Applying the lightweight updates of partition {partition}", applying))
    return steps


@dataclass(frozen=True)
class TableTrim:
    session: TrimSession
    outcome: TrimOutcome
    groups: Sequence[Freeing]

    @classmethod
    async def observe(
        cls, session: TrimSession, outcome: TrimOutcome, scheduled: bool, force: bool
    ) -> TableTrim:
        """Notes in `outcome` the ranges that stay, and who would lose history."""
        run, pair = session.run, session.pair
        assert pair.lake
        found = await review(pair, counted=pair.ranges_ahead)
        emptied = [each for each in found.conflicts if each.kind == "emptied"]
        outcome.kept |= {each.range: each.text for each in await describe_conflicts(pair, emptied)}
        only_late = set()
        # Late rows that are hidden must not pass in silence.
        if shows_late_rows_of(pair.definition, pair.cold, pair.hot.origin):
            only_late = {need.range.id for need in found.needs} - pair.ledger.ranges.keys()
        ranges = await _old_enough(pair)
        census = await take_census(pair, ranges)
        wanted: list[HotRange] = []
        for one in ranges:
            counted, record = census[one.id], pair.ledger.ranges.get(one.id)
            is_worth_it = counted.cold >= counted.stored * _WORTH_REWRITING
            if counted.shared:
                outcome.shared.append(one.id)
            elif one.id in only_late:
                outcome.late_rows += one.rows
            elif not scheduled or is_worth_it or (record and record.files):
                wanted.append(one)
        if wanted and not (force or pair.lake.ledger.has_trimmed):
            partitions = [partition for one in wanted for partition in one.partitions]
            outcome.readers += await losing_history(pair, partitions, run.progress)
        straddling = {name for name, counted in census.items() if counted.straddles}
        groups = passes(wanted, _STEP_BYTES // pair.source.stored_row_bytes)
        return cls(session, outcome, [Freeing(session, outcome, g, straddling) for g in groups])

    def steps(self) -> list[Step]:
        run, pair = self.session.run, self.session.pair
        if self.outcome.readers or not self.groups:
            return []
        table = pair.source.table
        settled = grace_ends_at(pair.deployment.config, pair.definition)
        waiting = partial(wait_for_queries, pair, settled, run.progress)
        steps = [Step(f"Waiting until no earlier query reads {table}", waiting)]
        for group in self.groups:
            text = f"Trimming {len(group.ranges):,} partitions of {table}"
            if group.holds_merges:
                text += f", with its merges held back by {SETTINGS_IN_WORDS}"
            steps.append(Step(text, group.free, sum(one.rows for one in group.ranges)))
        if pair.source.merging.adds:
            text = f"Merging any trimmed late rows into {pair.cold.label}"
            steps.append(Step(text, partial(merge_trimmed, run, pair)))
        return steps

    async def forecast(self) -> None:
        for group in self.groups:
            await group.forecast()
