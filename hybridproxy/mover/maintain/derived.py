"""Bring a lake's derived tables up to date."""

from __future__ import annotations

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.replication import is_replicated_database
from hybridproxy.mover.maintain.local import keep_local, policies_of, wants_local_tables
from hybridproxy.mover.maintain.shelf import Shelf
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.progress import Progress
from hybridproxy.planner import functions
from hybridproxy.planner.functions import Functions
from hybridproxy.tables.derived.current import is_named_as_derived, may_derive
from hybridproxy.tables.derived.rollups import has_rollups, rollups_of


async def build_derived(pair: TierPair, progress: Progress) -> bool:
    """Build those that are missing and retire those that are not wanted. Tell whether any was.

    A failure costs speed and nothing else, so it is only told of.
    """
    if not pair.lake or not may_derive(pair.cold):
        return False
    shelf = Shelf(pair, (await pair.commit()).named(pair.fields), progress)
    is_on = shelf.rows > 0 and not policies_of(pair).local_budget.is_zero
    wants_local = is_on and wants_local_tables(pair, shelf.rows)
    wants_rollups = is_on and has_rollups(pair.source.engine)
    has_some = pair.cold.derived_tables or any(map(is_named_as_derived, pair.definition.retired))
    if not (wants_local or wants_rollups or has_some):
        return False
    may_be_balanced = not set(pair.deployment.replicas.urls) <= set(pair.replicas.urls)
    if may_be_balanced and await is_replicated_database(pair.clickhouse, pair.definition.name):
        return False  # a query could meet a new replica's empty table, and its check a full one
    try:
        await shelf.open()
        if wants_rollups:
            known = Functions(await pair.clickhouse.rows(functions.QUESTION))
            for rollup in rollups_of(pair.source.engine, known):
                await shelf.provide(rollup)
        if wants_local:
            await keep_local(shelf)
        await shelf.close()
    except ClickHouseError as error:
        progress.note(f"Warning: the derived tables are not up to date: {brief(error)}.")
    return shelf.has_changed
