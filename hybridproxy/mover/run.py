"""What every command that changes the lake or the hot table does first and last."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.errors import HybridError
from hybridproxy.iceberg import aside, schema
from hybridproxy.iceberg.catalog import open_catalog
from hybridproxy.iceberg.table import IcebergTable, SupersededError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import CaughtUp
from hybridproxy.ledger.lake_events import FieldsChanged, WatermarksPublished
from hybridproxy.model import TableName
from hybridproxy.mover.lock import mover_lock, naming_storage
from hybridproxy.mover.maintain.derived import build_derived
from hybridproxy.mover.move.confirm import plan_confirmations
from hybridproxy.mover.pair import TierPair, pairs_of
from hybridproxy.mover.plan import Outcome, Plan, Step, take
from hybridproxy.mover.preflight.run import check_upstream
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.succession import needs_succession, settle_names
from hybridproxy.mover.transfer import Transfer
from hybridproxy.tables.column_identity import follow_columns
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.freshness import grace_ends_at, seconds_until_followed
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.publish.witnesses import UNHEARD
from hybridproxy.tables.validate.check import preview
from hybridproxy.tables.witness.account import needs_witnesses
from hybridproxy.tables.witness.conflicts import conflicts_of, witnessed_now
from hybridproxy.tables.witness.testimony import flush_log


@dataclass
class MoverRun:
    deployment: Deployment
    definition: Definition
    pairs: list[TierPair]
    progress: Progress
    check_lock: Callable[[], None]
    dry_run: bool = False

    @property
    def with_lakes(self) -> list[TierPair]:
        """One pair for each Iceberg table that exists."""
        return list({pair.lake: pair for pair in reversed(self.pairs) if pair.lake}.values())

    async def take(self, steps: Iterable[Step]) -> None:
        """For steps that must be behind us before the command's own plan can be made."""
        await take(steps, self.progress, self.dry_run)

    async def carry_out(self, plan: Plan[Outcome]) -> Outcome:
        """Take the command's steps and finish, or in a dry run print them and forecast."""
        await self.take(plan.steps)
        if not self.dry_run:
            await self.finish()
        elif plan.forecast:
            await plan.forecast()
        return plan.outcome

    def published(self, definition: Definition) -> None:
        self.definition = definition
        for pair in self.pairs:
            pair.definition, pair.cold = definition, definition.segment(pair.cold.name)

    async def observe_intact(self) -> None:
        """Find the pairs, and refuse a lake that is in conflict as a whole.

        A move that was cut short is checked before all else, since that may put a watermark back.
        """
        self.pairs = await pairs_of(self.deployment, self.definition)
        await self.take(plan_confirmations(self.pairs, self.published, self.progress.note))

    async def follow(self) -> None:
        """Point every reader at what has been committed."""
        publisher, name = Publisher(self.deployment), self.definition.name
        followed = await publisher.follow(name)
        if followed.layout() != self.definition.layout():
            raise HybridError(f"{name} was changed meanwhile. Run the command again.")
        self.published(followed)
        if problems := publisher.problems[name]:
            raise HybridError(f"{name} cannot be published at present: {problems[0]}")

    async def let_proxies_follow(self) -> None:
        """Where views rest on the ledger, no query may go on using those from before now."""
        if self.definition.late_rows:
            await self.follow()
            now = await self.deployment.clickhouse.clock()
            await asyncio.sleep(seconds_until_followed(self.definition, now))

    async def transfer(self, pair: TierPair) -> Transfer:
        """Makes the Iceberg table fit the hot one first, or creates it."""
        source, clickhouse = pair.source, pair.clickhouse
        binary = await schema.binary_columns(clickhouse, source, pair.fields if pair.lake else None)
        lake = pair.lake
        if not lake or not lake.table.current_snapshot():
            lake = await self._create(pair, binary)
        if not (fields := pair.fields):
            hot, commit = self.definition.segments[0].table, await pair.commit()
            fields = (await follow_columns(clickhouse, hot, source.columns, None, commit)).fields
        self.check_lock()
        transfer = Transfer(pair, lake, self.progress, self.check_lock)
        if converting := await in_thread(schema.evolve, lake, source, fields, binary):
            self.progress.step(f"Converting {', '.join(converting)} in {lake.name}")
            converted = transfer.fields.model_copy(deep=True)
            converted.serial += 1
            converted.retired = [n for name in converting for n in converted.columns[name].ids]
            converted.columns |= converting
            async with Transfer(
                pair, lake, self.progress, self.check_lock, converted
            ).batch() as batch:
                for path in (await batch.contents()).data:
                    await batch.rewrite([path])
                batch.note = lambda: lake.ledger.apply(FieldsChanged(converted))
            await in_thread(schema.evolve, lake, source, converted, binary)
        return transfer

    async def _create(self, pair: TierPair, binary: set[str]) -> IcebergTable:
        reference = pair.cold.iceberg
        assert reference
        catalog = await in_thread(open_catalog, self.deployment.config, reference.catalog)
        table = await in_thread(schema.create, catalog, reference.table, pair.source, binary)
        if not table.current_snapshot():
            table = await in_thread(aside.in_a_folder_of_its_own, catalog, table)
        if pair.lake and pair.lake.table.metadata.table_uuid == table.metadata.table_uuid:
            return pair.lake
        lake = IcebergTable(table)
        if table.current_snapshot():
            raise SupersededError(f"Another writer has just created {lake.name}. Move again.")
        self.progress.note(f"Created the Iceberg table {lake.name} at {table.location()}")
        for each in self.pairs:
            if each.cold.iceberg == reference:
                each.lake = lake
                each.claim([str(other.source.table) for other in self.pairs])
                each.ledger.apply(CaughtUp(each.cold_predicate))
        return lake

    def note_watermarks(self) -> None:
        values = {name: each.value for name, each in self.definition.watermarks.items()}
        for lake in (pair.lake for pair in self.pairs if pair.lake):
            lake.ledger.apply(WatermarksPublished(values, self.definition.changed_at))

    async def finish(self) -> None:
        """End the run in the ledger, and publish what it has committed."""
        self.note_watermarks()
        for pair in self.with_lakes:
            assert pair.lake
            await in_thread(pair.lake.end)
        publisher, name = Publisher(self.deployment), self.definition.name
        self.published(await publisher.follow(name))
        for pair in self.with_lakes:
            if await build_derived(pair, self.progress):
                self.published(await publisher.follow(name))
        with contextlib.suppress(BusyError):
            await publisher.collect(name)


@contextlib.asynccontextmanager
async def mover_run(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    *,
    dry_run: bool = False,
    wait: bool = True,
    publishes: bool = False,
    intact: bool = True,
    after_grace: bool = False,
) -> AsyncIterator[MoverRun]:
    """Take the table's turn, and observe it. A dry run takes no turn, and waits for nothing.

    With `publishes`, a table that is not published yet gets so. Otherwise it is refused.
    With `after_grace`, the run begins once every proxy has had time to learn of the last change.
    """
    known = await deployment.read(name)  # which also finds the replicas that answer
    await check_upstream(deployment, name)
    if dry_run:
        with naming_storage(deployment, name):
            definition = await _foreseen(deployment, name, publishes, intact)
            run = MoverRun(deployment, definition, [], progress, _has_no_turn, dry_run=True)
            await _observe(run, intact)
            yield run
        return
    if known and needs_succession(deployment, known):
        await settle_names(deployment, [name], progress, wait=wait)
    while True:
        async with mover_lock(deployment, name, progress, wait=wait) as check_lock:
            definition = await _brought_up_to_date(deployment, name, publishes)
            run = MoverRun(deployment, definition, [], progress, check_lock)
            await _observe(run, intact)
            seconds = await grace_left(deployment, run.definition) if after_grace else 0
            if not seconds:
                yield run
                return
        progress.step(f"Waiting {seconds:.0f} s for every proxy to learn of the last change")
        await asyncio.sleep(seconds)


async def grace_left(deployment: Deployment, definition: Definition) -> float:
    now = await deployment.clickhouse.clock()
    return max(0.0, grace_ends_at(deployment.config, definition) - now)


async def _observe(run: MoverRun, intact: bool) -> None:
    if intact:
        await run.observe_intact()
    else:
        run.pairs = await pairs_of(run.deployment, run.definition, intact=False)


def _has_no_turn() -> None:
    raise AssertionError("A dry run was about to change something.")


async def _as_it_stands(
    deployment: Deployment, name: TableName, publishes: bool
) -> Definition | None:
    """The published definition, with the query log written out for its witnesses."""
    known = await (deployment.read(name) if publishes else published(deployment, name))
    if known and needs_witnesses(known):
        await flush_log(deployment.replicas_of(name).awake)
    return known


async def _brought_up_to_date(
    deployment: Deployment, name: TableName, publishes: bool
) -> Definition:
    known, publisher = await _as_it_stands(deployment, name, publishes), Publisher(deployment)
    definition = await (publisher.follow(name) if known else publisher.ensure(name))
    for problem in publisher.problems[name]:
        if problem.startswith(UNHEARD):
            raise HybridError(f"{name}: {problem}.")
    if definition.is_vacant:
        raise HybridError(f"{name}: {publisher.problems[name][0]}.")
    if not definition.is_half_done:  # that is finished first
        refuse_bypasses(definition)
    return definition


async def _foreseen(
    deployment: Deployment, name: TableName, publishes: bool, intact: bool
) -> Definition:
    """What `_brought_up_to_date` would give, found without publishing anything."""
    known = await _as_it_stands(deployment, name, publishes)
    if not intact:
        return await published(deployment, name)
    if known:
        refuse_bypasses(await witnessed_now(deployment, known))
    return await preview(deployment, name)


def refuse_bypasses(definition: Definition) -> None:
    """Rows that moved now could no longer be told from those that the change did not reach."""
    if conflicts := conflicts_of(definition):
        raise HybridError("\n".join(conflict.text for conflict in conflicts))


async def published(deployment: Deployment, name: TableName) -> Definition:
    definition = await deployment.read(name)
    if not definition:
        raise HybridError(
            f"{name} is not published, so nothing has moved. Run move or serve first."
        )
    return definition
