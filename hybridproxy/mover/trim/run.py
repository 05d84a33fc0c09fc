"""Free the hot rows that are verified to be in Iceberg."""

from __future__ import annotations

import contextlib
from functools import partial

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError, UnmovableError
from hybridproxy.model import TableName
from hybridproxy.mover.damage import naming_damage
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Plan, Step
from hybridproxy.mover.preflight.run import check_pair
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.recover import recover
from hybridproxy.mover.run import mover_run, published
from hybridproxy.mover.trim.outcome import TrimOutcome
from hybridproxy.mover.trim.planning import TableTrim, plan_patches
from hybridproxy.mover.trim.repair import repair_lake
from hybridproxy.mover.trim.session import TrimSession
from hybridproxy.statements.volatility import depends_on
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.fence.preflight import check_access


async def trim(
    deployment: Deployment,
    name: TableName,
    progress: Progress,
    *,
    dry_run: bool = False,
    scheduled: bool = False,
    force: bool = False,
    repair: bool = False,
    accepted_loss: int = 0,
) -> TrimOutcome:
    """`force` goes on though readers of the hot table will lose history. `repair` first replaces
    the lake's damaged files, of whose rows `accepted_loss` may be in no other place."""
    if not any(segment.iceberg for segment in (await published(deployment, name)).segments):
        raise HybridError(
            f"{name} has no segment with `iceberg:`. Only rows that are verified in an Iceberg "
            "table of a catalog can be trimmed."
        )
    if repair:
        await repair_lake(deployment, name, progress, accepted_loss)
    turn = mover_run(
        deployment, name, progress, dry_run=dry_run, wait=not scheduled, after_grace=True
    )
    async with turn as run, naming_damage(*run.pairs), contextlib.AsyncExitStack() as connections:
        await recover(run)
        await check_access(deployment, run.definition)
        outcome, tables = TrimOutcome(), []
        steps: list[Step] = []
        # The first segment's late rows may have to wait until a warm table is trimmed.
        for pair in reversed(run.pairs):
            if not pair.lake:
                outcome.late_rows += await _rows_below_the_watermark(pair)
                continue
            await check_pair(pair)
            _refuse_shifting_predicate(pair)
            session = TrimSession(run, pair, await connections.enter_async_context(pair.servers()))
            await run.take(await plan_patches(session))
            tables.append(await TableTrim.observe(session, outcome, scheduled, force))
            steps += tables[-1].steps()
        return await run.carry_out(Plan(steps, outcome, partial(_forecast, tables)))


async def _rows_below_the_watermark(pair: TierPair) -> int:
    """All are late where there is no lake yet, as in a table that was rebuilt."""
    select = f"SELECT count() FROM {pair.source.table.sql} WHERE {pair.cold_predicate}"
    return int(await pair.clickhouse.value(select, EXACT))


async def _forecast(tables: list[TableTrim]) -> None:
    for table in tables:
        await table.forecast()


def _refuse_shifting_predicate(pair: TierPair) -> None:
    """The rows that it picks when they are deleted would not be the ones that were verified."""
    if depends_on(pair.cold_predicate):
        raise UnmovableError(
            pair.source.table,
            f"the where of segment {pair.cold.name} reads the clock or another table, so it may "
            "pick other rows at any time. Write it with the table's columns and a watermark alone",
        )
