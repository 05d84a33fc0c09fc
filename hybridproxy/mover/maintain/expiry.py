"""Expire the snapshots that no view and no running query can read."""

from __future__ import annotations

import math

from hybridproxy.errors import HybridError
from hybridproxy.iceberg.expiry import Expired, delete_old_metadata, expire_snapshots
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim.readers import wait_for_queries
from hybridproxy.tables.publish.publisher import Publisher


async def expire(run: MoverRun, pair: TierPair, *, everything: bool = False) -> Expired:
    """`everything` leaves only the current snapshot, and those of other people's tags."""
    deployment, name, lake = run.deployment, run.definition.name, pair.lake
    assert lake and pair.cold.iceberg
    grace, keep = deployment.config.trim_grace, deployment.config.hybrid_tables[name].snapshots_kept
    await in_thread(lake.begin)
    await run.follow()
    if lagging := await deployment.lagging(name):
        raise HybridError(f"{lagging[0]} is down or behind, so its views may read older files.")
    if everything:
        run.progress.step("Waiting for every proxy to learn of the change")
    await Publisher(deployment).collect(name, wait=600, erasing=everything)
    now = await pair.clickhouse.clock()
    await wait_for_queries(pair, now, run.progress)
    run.progress.step(f"Expiring snapshots of {lake.name}")
    root = lake.table.location().rstrip("/")
    pins = {pin for pin in await deployment.pins(name) if pin.startswith(f"{root}/")}
    pinned = [s.id for pin in pins for s in (await pair.commit(pin)).ancestry.snapshots[:1]]
    before = now - max(keep, grace)
    run.check_lock()
    expired = await in_thread(expire_snapshots, lake, math.inf if everything else before, pinned)
    await in_thread(lake.save)
    await run.follow()
    pins |= await deployment.pins(name)
    pins |= {pair.cold.verified.metadata_location} if pair.cold.verified else set()
    await in_thread(delete_old_metadata, lake, before, pins, now)
    return expired
