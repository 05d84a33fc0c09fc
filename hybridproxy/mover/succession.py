"""Take a table's history along when the table loses its name, or gets one back.

Each step looks at how things stand, and may be taken again. `tables/succession.py` has the records.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.config.tables import IcebergRef, SegmentConfig, TableConfig
from hybridproxy.errors import HybridError
from hybridproxy.iceberg import aside
from hybridproxy.iceberg.catalog import load_table, open_catalog
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import LakeClaimed
from hybridproxy.model import TableName
from hybridproxy.mover.lock import mover_lock
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.schedule.policy import is_past_keeping
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.ddl.draft import with_lake
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.discovery import find_tables_of
from hybridproxy.tables.publish.publisher import Change, Publisher
from hybridproxy.tables.succession import Former, Parting
from hybridproxy.tables.witness.account import Hearing, heard

_DROPS = ("DROP TABLE", "REPLACE TABLE")


def needs_succession(deployment: Deployment, definition: Definition) -> bool:
    has_own_entry = definition.name in deployment.config.hybrid_tables
    return bool(definition.parting or definition.former or (definition.home and has_own_entry))


async def settle_names(
    deployment: Deployment, names: list[TableName], progress: Progress, *, wait: bool = True
) -> None:
    """For tables whose turn the caller does not hold. All give up their lakes before any takes
    one, since two may have been exchanged."""
    homes = []
    for name in names:
        async with mover_lock(deployment, name, progress, wait=wait):
            if definition := await deployment.read(name):
                homes.append(home_of(deployment, definition))
                await _end_parting(deployment, definition, progress)
                await _take_own_entry(deployment, name)
    for home in dict.fromkeys(homes):
        if definition := await deployment.read(home):
            for former in definition.former:
                await _look_for(deployment, home, former, progress)


def home_of(deployment: Deployment, definition: Definition) -> TableName:
    """The name whose definition remembers it while it has no name."""
    if definition.home and definition.name not in deployment.config.hybrid_tables:
        return definition.home
    return definition.name


async def _end_parting(deployment: Deployment, definition: Definition, progress: Progress) -> None:
    if not (parting := definition.parting):
        return
    name, publisher = definition.name, Publisher(deployment)
    running = f"SELECT 1 FROM system.processes WHERE query_id = {literal(parting.query_id)}"
    replicas = deployment.replicas_of(name).awake
    while parting.query_id and any([await each.rows(running, QUIET) for each in replicas]):
        await asyncio.sleep(0.2)
    definition = await publisher.follow(name)
    if definition.witnessed and definition.witnessed.is_replaced:
        progress.step(f"Setting the lake of {name} aside")
        await _vacate(deployment, definition, parting)
    else:  # ClickHouse has not run it
        await publisher.amend(name, lambda current: current.but(parting=None))


async def _vacate(deployment: Deployment, definition: Definition, parting: Parting) -> None:
    name, publisher = definition.name, Publisher(deployment)
    lake, witnessed = definition.segments[1].iceberg, definition.witnessed
    assert lake and witnessed
    home = home_of(deployment, definition)
    if not await deployment.read(home):
        home = name
    former = Former(
        uuids=witnessed.uuids,
        lake=lake,
        at=parting.at,
        is_dropped=any(kind in parting.kind for kind in _DROPS),
        predicates=tuple(segment.where for segment in definition.segments),
        watermarks={key: each.value for key, each in definition.watermarks.items()},
    )
    if home != name:  # its lake is aside already
        await publisher.amend(home, lambda current: _remembering(current, former))
        await publisher.withdraw(name)
        return
    own_name = f"{lake.table}__{witnessed.uuids[0][:8]}"
    await _rename(deployment, lake, own_name)
    former = former.model_copy(update={"lake": lake.model_copy(update={"table": own_name})})
    await publisher.amend(name, lambda current: _remembering(_vacant(current), former))


def _remembering(definition: Definition, former: Former) -> Definition:
    others = [each for each in definition.former if each.lake != former.lake]
    return definition.but(former=(*others, former))


def _forgetting(former: Former) -> Callable[[Definition], Definition]:
    def forget(definition: Definition) -> Definition:
        return definition.but(former=tuple(f for f in definition.former if f.lake != former.lake))

    return forget


def _vacant(definition: Definition) -> Definition:
    """As before its first move, but for the watermark."""
    hot, cold = definition.segments
    assert cold.iceberg
    return definition.but(
        segments=(hot, with_lake(cold, cold.iceberg, anew=True)),
        watermarks=definition.as_served.watermarks,
        kept_from={},
        is_vacant=True,
        guard=None,
        witnessed=None,
        statements=(),
        parting=None,
    )


async def _look_for(
    deployment: Deployment, home: TableName, former: Former, progress: Progress
) -> None:
    """Publish it wherever it is now. If it was dropped long enough ago, delete its lake."""
    replicas = deployment.replicas_of(home).awake
    found = {n for each in replicas for n in (await find_tables_of(each, former.uuids)).values()}
    if len(found) > 1:
        raise HybridError(
            f"A table that was {home} has several names on its replicas: "
            f"{', '.join(sorted(map(str, found)))}. Give it one on all of them."
        )
    if found:
        [name] = found
        progress.step(f"Publishing {name} with its history")
        async with mover_lock(deployment, name, progress):
            current = await deployment.read(home)
            if current and former in current.former:
                await _take_in(deployment, current, former, name)
                await Publisher(deployment).amend(home, _forgetting(former))
    elif await _is_gone_for_good(deployment, home, former):
        catalog = await in_thread(open_catalog, deployment.config, former.lake.catalog)
        if await in_thread(aside.purge, catalog, former.lake.table):
            progress.note(f"Deleted {former.lake.table}, the lake of a table that was dropped.")
        else:
            progress.note(f"{former.lake.table} is not ours alone, so it stays. Its table is gone.")
        await Publisher(deployment).amend(home, _forgetting(former))


async def _is_gone_for_good(deployment: Deployment, home: TableName, former: Former) -> bool:
    entry = deployment.config.hybrid_tables.get(home)
    if not entry or not is_past_keeping(entry, former, await deployment.clickhouse.clock()):
        return False
    may_return = (
        f"SELECT 1 FROM system.dropped_tables WHERE {among('toString(uuid)', former.uuids)}"
    )
    with contextlib.suppress(ClickHouseError):  # it needs a grant that nothing else does
        return not await deployment.clickhouse.rows(may_return, QUIET)
    return True


async def _take_in(
    deployment: Deployment, home: Definition, former: Former, name: TableName
) -> None:
    """Queries of the name wait until `home` has forgotten the table."""
    publisher, entry = Publisher(deployment), deployment.config.hybrid_tables.get(name)
    there = await deployment.read(name)
    is_guest = not entry and (not there or bool(there.home))
    await _claim(deployment, former.lake, name)
    if is_guest:
        await publisher.apply(name, Change(_entry_like(home, former, name)), force=True)
    else:
        there = await publisher.ensure(name)
        if not fits(there, former.predicates):
            raise HybridError(
                f"The entry of {name} does not fit the table that has its name now, whose history "
                f"is in {former.lake.table}. Give it these predicates: "
                f"{' and '.join(former.predicates)}"
            )
        lake = there.segments[1].iceberg
        assert lake
        if await in_thread(load_table, deployment.config, former.lake):
            await publisher.apply(name, Change(watermarks=former.watermarks), force=True)
            await _rename(deployment, former.lake, lake.table)
    published = await publisher.follow(name)
    hearing = await Hearing.hold(deployment.replicas_of(name).awake, published, int(former.at))
    # What the log tells of that name may be of another table. Mutations are the table's own.
    logged = heard(event for event in hearing.testimony.events if not event.is_mutation)
    witnessed = hearing.afresh().model_copy(update={"since": int(former.at) + 1, "events": logged})
    changes = {"witnessed": witnessed, "home": home.name if is_guest else None}
    await publisher.amend(name, lambda current: current.but(**changes))


def fits(definition: Definition, predicates: tuple[str, ...]) -> bool:
    """Whether a table that was tiered by these predicates can be served under the definition."""
    own = tuple(segment.where for segment in definition.segments)
    return definition.in_place and own == predicates and bool(definition.segments[-1].iceberg)


def _entry_like(home: Definition, former: Former, name: TableName) -> TableConfig:
    (hot, cold), (hot_where, cold_where) = home.segments, former.predicates
    segments = [
        SegmentConfig(name=hot.name, where=hot_where, source=name.sql),
        SegmentConfig(
            name=cold.name, where=cold_where, iceberg=former.lake, settings=cold.settings
        ),
    ]
    return TableConfig(segments=segments, watermarks=former.watermarks, definer=home.definer)


async def _claim(deployment: Deployment, reference: IcebergRef, name: TableName) -> None:
    if table := await in_thread(load_table, deployment.config, reference):
        lake = IcebergTable(table)
        lake.ledger.apply(LakeClaimed(name, str(name), [str(name)]))
        await in_thread(lake.end)


async def _rename(deployment: Deployment, lake: IcebergRef, new: str) -> None:
    catalog = await in_thread(open_catalog, deployment.config, lake.catalog)
    await in_thread(aside.rename, catalog, lake.table, new)


async def _take_own_entry(deployment: Deployment, name: TableName) -> None:
    """The file has got an entry for a renamed table. Its lake gets the name written there."""
    definition, entries = await deployment.read(name), deployment.config.hybrid_tables
    if not definition or not definition.home or name not in entries:
        return
    publisher, cold = Publisher(deployment), definition.segments[1]
    wanted = entries[name].segments[-1].iceberg
    assert cold.iceberg
    if not wanted or wanted.catalog != cold.iceberg.catalog:
        raise HybridError(f"The history of {name} is in {cold.label}. Name that in its entry.")
    named = (s.iceberg for other, entry in entries.items() if other != name for s in entry.segments)
    if wanted in named:
        raise HybridError(f"Another entry names {wanted.table} too. Give {name} one of its own.")
    left = await deployment.read(definition.home)
    is_left_behind = left is not None and left.is_vacant and left.name not in entries
    if left and is_left_behind:
        await publisher.amend(name, lambda current: current.but(former=left.former))
        await publisher.withdraw(left.name)
    await _rename(deployment, cold.iceberg, wanted.table)

    def with_its_lake(current: Definition) -> Definition:
        return current.with_segment(with_lake(current.segments[1], wanted)).but(home=None)

    await publisher.amend(name, with_its_lake)
