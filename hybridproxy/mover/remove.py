"""Drop what was published for a table, once the hot table holds every row."""

from __future__ import annotations

import shlex
from functools import partial

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.config.fragments import watermarks_in
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import TableWithdrawn
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.model import TableName
from hybridproxy.mover.delete.record import alarm, open_records
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step, take
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.rewrite.staging import drop_staging
from hybridproxy.mover.run import MoverRun, mover_run
from hybridproxy.sql.quote import negated
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.scaffold import published_entry


async def remove(
    deployment: Deployment, name: TableName, progress: Progress, *, dry_run: bool = False
) -> list[TableName]:
    """Gives the objects. The Iceberg table and its files stay."""
    definition = await deployment.read(name)
    if not definition:
        deployment.config.find_table(str(name))  # a mistyped name gets its suggestion
        raise HybridError(f"{name} is not published, so there is nothing to drop.")
    lakes = [segment.iceberg for segment in definition.segments if segment.iceberg]
    if not lakes or definition.is_vacant:
        objects, dropping = await _plan_withdrawal(deployment, name)
        await take([dropping], progress, dry_run)
        return objects
    for reference in lakes:
        if reference.catalog not in deployment.config.catalogs:
            raise HybridError(
                f"{name}: rows may lie in {reference.table} alone, and its catalog "
                f"{reference.catalog} is not in the file. Nothing was dropped. Put it back under "
                "catalogs."
            )
    # An intact dry run would judge the file's entry, of which there may be none.
    async with mover_run(deployment, name, progress, dry_run=dry_run, intact=False) as run:
        await run.observe_intact()
        if name not in deployment.config.hybrid_tables and open_records(run):
            raise _refusal(run, "a delete was cut short", "Finish it", "delete", "--finish")
        await recover(run)
        if records := open_records(run):
            raise HybridError(f"{name}: nothing was dropped. {alarm(name, records[0].deletion)}")
        for pair in run.with_lakes:
            if rows := await _alone(pair):
                watermark = min(watermarks_in(pair.cold.where), default="WATERMARK")
                why = f"{rows:,} rows lie in {pair.cold.label} alone"
                start = await _start(pair, watermark)
                raise _refusal(run, why, "Bring them back", "move", f"{watermark} {start}")
        objects, dropping = await _plan_withdrawal(deployment, name)
        await run.take([Step("Recording the removal", partial(_let_go, run)), dropping])
        return objects


async def _plan_withdrawal(deployment: Deployment, name: TableName) -> tuple[list[TableName], Step]:
    publisher = Publisher(deployment)
    objects = await publisher.published_objects(name)
    return objects, Step(f"Dropping {len(objects):,} objects", partial(publisher.withdraw, name))


async def _let_go(run: MoverRun) -> None:
    for pair in run.pairs:
        await drop_staging(pair)
    for pair in run.with_lakes:
        assert pair.lake
        pair.lake.ledger.apply(TableWithdrawn())
        await in_thread(pair.lake.end)


def _refusal(run: MoverRun, why: str, remedy: str, verb: str, arguments: str) -> HybridError:
    name = run.definition.name
    lines = [f"{name}: {why}. Nothing was dropped."]
    if name not in run.deployment.config.hybrid_tables:
        lines += ["Put its entry back under tables:", published_entry(run.definition)]
    lines.append(f"{remedy} first: hybridproxy {verb} {shlex.quote(str(name))} {arguments}")
    return HybridError("\n".join(lines))


async def _alone(pair: TierPair) -> int:
    """Stale copies of rows that the hot table serves do not count."""
    rows = 0
    for where, copies in [
        (pair.cold_predicate, {}),
        (negated(pair.cold_predicate), pair.ledger.copies),
    ]:
        comparison = await pair.comparison(where)
        for name, stored in (await comparison.cold_checksums()).items():
            one = HotRange(name)
            if stored.rows != copies.get(name) and stored != await comparison.total(
                comparison.hot([one])
            ):
                rows += (await comparison.difference(one, comparison.cold([one]))).only_cold.rows
    return rows


async def _start(pair: TierPair, watermark: str) -> str:
    mark = pair.definition.watermarks.get(watermark)
    if not mark or not mark.subject:
        return "VALUE"
    oldest = f"SELECT toString(min({mark.subject})) FROM {pair.cold.relation.sql}"
    return shlex.quote(await pair.clickhouse.value(oldest, EXACT))
