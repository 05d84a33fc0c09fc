"""Settle conflicts as the operator has chosen."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from hybridproxy.iceberg.catalog import open_catalog
from hybridproxy.iceberg.recovery import accept_current, return_to
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import (
    MergesAbandoned,
)
from hybridproxy.ledger.field_map import ColumnField
from hybridproxy.ledger.lake_events import FieldsChanged
from hybridproxy.model import TableName
from hybridproxy.mover.conflicts import describe_conflicts, table_conflict
from hybridproxy.mover.move.ahead import publish_kept_from
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Plan, Step
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.mover.settling import settle
from hybridproxy.tables.ddl.lake import identified
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.status.model import Choice, Conflict


@dataclass
class Resolution:
    settled: list[tuple[Conflict, Choice]] = field(default_factory=list)
    open: list[Conflict] = field(default_factory=list)

    def choose(self, conflict: Conflict, keep: str | None, partition: str | None) -> bool:
        choice = next((each for each in conflict.choices if each.keep == keep), None)
        is_meant = partition is None or conflict.range in partition.split(",")
        if choice and is_meant:
            self.settled.append((conflict, choice))
        elif is_meant or not conflict.range:
            self.open.append(conflict)
        return (conflict, choice) in self.settled


async def resolve(
    deployment: Deployment,
    name: TableName,
    keep: str | None,
    partition: str | None,
    progress: Progress,
    *,
    dry_run: bool = False,
) -> Resolution:
    """Without `keep`, it only finds the conflicts."""
    found, dry_run = Resolution(), dry_run or not keep
    async with mover_run(deployment, name, progress, dry_run=dry_run, intact=False) as run:
        for pair in {pair.cold.name: pair for pair in reversed(run.pairs)}.values():
            if conflict := await table_conflict(pair):
                if found.choose(conflict, keep, partition) and keep:
                    text = f"Settling the conflict of {pair.cold.label} with --keep {keep}"
                    settling = Step(text, partial(_settle_table, run, pair, conflict, keep))
                    following = partial(Publisher(deployment).follow, name)
                    await run.take([settling, Step("Publishing the outcome", following)])
                return found
        await run.observe_intact()
        for pair in run.pairs:
            await check_pair(pair)
        await recover(run)
        steps = []
        for pair in run.pairs:
            conflicts = (await review(pair)).conflicts
            described = await describe_conflicts(pair, conflicts)
            for each, shown in zip(conflicts, described, strict=True):
                if found.choose(shown, keep, partition) and keep:
                    text = f"Settling partition {each.range.id} with --keep {keep}"
                    steps.append(Step(text, partial(settle, run, pair, each, keep)))
        if steps and keep != "hot" and run.definition.kept_from:  # the hot table may lack rows
            serving = partial(publish_kept_from, run, {})
            steps.insert(0, Step("Having the lake serve all rows that it has", serving))
        return await run.carry_out(Plan(steps, found))


async def _settle_table(run: MoverRun, pair: TierPair, conflict: Conflict, keep: str) -> None:
    reference, lake = pair.cold.iceberg, pair.lake
    assert reference
    if keep == "verified":
        good = await pair.verified_commit()
        catalog = await in_thread(open_catalog, run.deployment.config, reference.catalog)
        await in_thread(return_to, catalog, reference.table, lake, good)
        return
    assert lake
    if conflict.kind == "went_back":
        await _accept(run, pair)
        return
    if conflict.kind == "unmerged":
        paths = (await in_thread(lake.contents)).data.keys()
        lost = [name for name, files in pair.ledger.unmerged.items() if not paths >= set(files)]
        pair.ledger.apply(MergesAbandoned(lost))
    else:
        await _settle_columns(run, pair, keep)
    await in_thread(lake.end)


async def _settle_columns(run: MoverRun, pair: TierPair, keep: str) -> None:
    """`cold` takes the lake's columns as they were last seen, and `hot` as they are now."""
    assert pair.lake
    ledger, commit = pair.lake.ledger, await pair.commit()
    known, found = await identified(pair.clickhouse, run.definition, pair.cold, commit, ())
    fields, before = found.fields, (ledger.fields or known.fields)
    for name in found.lost:
        fields.columns[name] = ColumnField()
    if keep == "cold" and found.is_renamed_without_trace:
        for old, new in zip(found.gone, found.new, strict=True):
            fields.columns[new] = found.former[old]
            fields.retired = [n for n in fields.retired if n not in found.former[old].ids]
    for name, fillings in list(found.unfilled.items()):
        for filling in fillings:
            if filling.is_present == (keep == "hot"):
                found.fill(name, filling)
    fields.serial = max(fields.serial, before.serial if before else 0) + 1
    ledger.apply(FieldsChanged(fields))


async def _accept(run: MoverRun, pair: TierPair) -> None:
    lake = pair.lake
    assert lake
    await in_thread(accept_current, lake, await pair.clickhouse.clock())
    run.note_watermarks()
    await in_thread(lake.end)
