"""One turn of a table's policies, in a process that the scheduler starts."""

from __future__ import annotations

from functools import partial

from hybridproxy.config.schema import Config
from hybridproxy.model import TableName
from hybridproxy.mover import child
from hybridproxy.mover.maintain.run import maintain
from hybridproxy.mover.move.run import move
from hybridproxy.mover.run import grace_left, published
from hybridproxy.mover.schedule.policy import due_export, due_value, is_upkeep_due
from hybridproxy.mover.trim.run import trim
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher

_NICENESS = 5


async def _move(
    deployment: Deployment, name: TableName, now: float, events: child.Events
) -> list[str]:
    """As `export_after` and `keep_hot` want it. Gives the complaints."""
    table = deployment.config.hybrid_tables[name]
    [watermark], period = table.lake_watermarks, table.hot_period
    assert period

    def due(current: Definition) -> str:
        return due_value(current, watermark, period, now, table.time_unit)

    moved = None
    if table.export_after:
        choose = partial(due_export, table=table, now=now)
        moved = await move(
            deployment, name, watermark, choose, events, wait=False, only_exports=True
        )
        if rows := moved.rows + moved.late_rows:
            events.note(f"{name}: {rows:,} rows exported ahead.")
    if not moved or due(await published(deployment, name)) != moved.value:
        moved = await move(deployment, name, watermark, due, events, wait=False)
        if moved.value != moved.former or moved.late_rows:
            events.note(moved.summary(name, watermark))
    return [moved.complaint] if moved.conflicts else []


async def _turn(config: Config, name: TableName, trim_only: bool) -> dict[str, object]:
    table, events = config.hybrid_tables[name], child.Events()
    ending: dict[str, object] = {}
    problems: list[str] = []
    async with Deployment(config) as deployment:
        definition = await Publisher(deployment).ensure(name)
        now = await deployment.clickhouse.clock()
        period = table.hot_period
        if period and not trim_only:
            problems += await _move(deployment, name, now, events)
        if period and (grace := await grace_left(deployment, await published(deployment, name))):
            ending = {"grace": grace}
        elif period:
            trimmed = await trim(deployment, name, events, scheduled=True)
            problems += [trimmed.summary(name)] if trimmed.readers else []
            if trimmed.partitions or trimmed.kept:
                events.note(trimmed.summary(name))
        commits = [
            await deployment.commits.current(s.iceberg) for s in definition.segments if s.iceberg
        ]
        if not ending and any(is_upkeep_due(table, each.ledger, now) for each in commits if each):
            events.note((await maintain(deployment, name, events, wait=False)).summary(name))
    return {**ending, "error": "\n".join(problems)} if problems else {**ending, "done": True}


if __name__ == "__main__":
    child.main(_turn, _NICENESS)
