"""All that `move`, `trim` and `maintain` would refuse, for `check`."""

from __future__ import annotations

from hybridproxy.model import TableName
from hybridproxy.mover.conflicts import describe_conflicts
from hybridproxy.mover.pair import pairs_of
from hybridproxy.mover.preflight.run import check_pair, check_trim_rights, check_upstream
from hybridproxy.mover.preflight.ttl import ttl_faults
from hybridproxy.mover.ranges.assess import assess
from hybridproxy.mover.ranges.catch_up import catch_up
from hybridproxy.mover.schedule.policy import due_value, past_retention
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.validate.check import CheckResult, as_published


async def check_moves(
    deployment: Deployment, name: TableName, found: CheckResult
) -> tuple[list[str], list[str]]:
    """Gives faults and warnings, or raises."""
    table, now = deployment.config.hybrid_tables[name], await deployment.clickhouse.clock()
    published = await deployment.read(name)
    definition = target = as_published(found.definition, published)
    if period := table.hot_period:
        [watermark] = table.lake_watermarks
        due = due_value(found.definition, watermark, period, now, table.time_unit)
        target = found.definition.moved(watermark, due)
    past_retention(found.definition, table, now)
    await check_upstream(deployment)
    faults, warnings = list[str](), list[str]()
    for pair in await pairs_of(deployment, definition):
        await check_pair(pair, target.predicates().get(pair.cold.name, ""))
        await check_trim_rights(pair)
        for fails, text in await ttl_faults(pair):
            (faults if fails else warnings).append(f"{name}: {text}")
        if pair.lake and (await pair.commit()).deletes_metadata:
            warnings.append(
                f"{name}: {pair.cold.label} has write.metadata.delete-after-commit.enabled. "
                "Another "
                "writer may then delete the metadata file that the view reads, and queries fail "
                "until `serve` follows. Unset that property."
            )
        if pair.lake and published:
            await catch_up(pair)
            conflicts = await describe_conflicts(pair, (await assess(pair)).conflicts)
            faults += [f"{name}: {conflict.text}" for conflict in conflicts]
    return faults, warnings
