"""All that `move`, `trim` and `maintain` would refuse, for `check`."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from hybridproxy.clickhouse import query_log
from hybridproxy.model import TableName
from hybridproxy.mover.conflicts import describe_conflicts
from hybridproxy.mover.delete.record import alarm
from hybridproxy.mover.maintain.local import indexes_without_counterpart
from hybridproxy.mover.move.ahead import check_export_ahead
from hybridproxy.mover.pair import TierPair, pairs_of
from hybridproxy.mover.preflight.run import check_pair, check_trim_rights, check_upstream
from hybridproxy.mover.preflight.storage import check_storage
from hybridproxy.mover.preflight.ttl import ttl_problems
from hybridproxy.mover.ranges.records import catch_up, review
from hybridproxy.mover.schedule.policy import due_export, due_value, past_retention
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.fence.preflight import check_access
from hybridproxy.tables.validate.check import CheckResult, as_published


@dataclass
class MoveChecks:
    """Checks one table after another. What tables share is tried once, if it works."""

    deployment: Deployment
    _good_storage: set[str] = field(default_factory=set)
    _log_remedies: dict[str, str] = field(default_factory=dict)  # by server
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def check(self, name: TableName, found: CheckResult) -> tuple[list[str], list[str]]:
        """Gives faults and warnings, or raises."""
        deployment = self.deployment
        table, now = deployment.config.hybrid_tables[name], await deployment.clickhouse.clock()
        published = await deployment.read(name)
        definition = target = as_published(found.definition, published)
        if period := table.hot_period:
            [watermark] = table.lake_watermarks
            due = due_value(found.definition, watermark, period, now, table.time_unit)
            target = found.definition.moved(watermark, due)
        past_retention(found.definition, table, now)
        await check_upstream(deployment, name)
        await check_access(deployment, definition)
        faults, warnings = list[str](), list[str]()
        for pair in await pairs_of(deployment, definition):
            await check_pair(pair, target.predicates().get(pair.cold.name, ""))
            if table.export_after:
                check_export_ahead(pair)
                ahead = target.moved(watermark, due_export(target, table, now))
                await check_pair(pair, ahead.predicates()[pair.cold.name])
            await check_trim_rights(pair)
            warnings += await self._try_storage(pair)
            warnings += [f"{name}: {text}" for text in indexes_without_counterpart(pair)]
            faults += [f"{name}: {text}" for text in await ttl_problems(pair)]
            if definition.in_place:
                faults += await self._query_log_faults(pair)
            if pair.lake:
                warnings += [f"{name}: {text}" for text in await _lake_warnings(pair)]
            if pair.lake and published:
                await catch_up(pair)
                conflicts = await describe_conflicts(pair, (await review(pair)).conflicts)
                faults += [f"{name}: {conflict.text}" for conflict in conflicts]
        return faults, warnings

    async def _try_storage(self, pair: TierPair) -> list[str]:
        assert pair.cold.iceberg
        # An existing table may lie anywhere. Those that are still to be made share the warehouse.
        place = pair.lake.table.location() if pair.lake else pair.cold.iceberg.catalog
        if place in self._good_storage:
            return []
        if not (warnings := await check_storage(pair)):
            self._good_storage.add(place)
        return warnings

    async def _query_log_faults(self, pair: TierPair) -> list[str]:
        user, faults = self.deployment.config.upstream.user, []
        async with pair.servers() as servers, self._one_at_a_time:
            for server in servers:
                if server.name not in self._log_remedies:
                    self._log_remedies[server.name] = await query_log.remedy_for(server, user)
                if remedy := self._log_remedies[server.name]:
                    faults.append(
                        f"A table in place needs system.query_log on {server.name}: only that "
                        "shows a DROP PARTITION or a TRUNCATE which goes round the proxy. "
                        f"{remedy}"
                    )
        return faults


async def _lake_warnings(pair: TierPair) -> list[str]:
    assert pair.lake
    warnings = [alarm(pair.definition.name, each) for each in pair.lake.ledger.deletions]
    if (await pair.commit()).deletes_metadata:
        warnings.append(
            f"Another writer's commits to {pair.cold.label} may delete the metadata file that the "
            "view reads, and queries then fail until `serve` follows. Set the Iceberg table's "
            "property write.metadata.delete-after-commit.enabled to false."
        )
    return warnings
