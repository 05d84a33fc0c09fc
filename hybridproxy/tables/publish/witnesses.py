"""What a publication asks the witnesses of a hot table."""

from __future__ import annotations

from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.publish.build import Build
from hybridproxy.tables.witness.account import Hearing, needs_witnesses

UNHEARD = "changes that were made without the proxy cannot be checked"


async def hold_hearing(build: Build, definition: Definition) -> Hearing:
    return await Hearing.hold([replica.clickhouse for replica in build.replicas], definition)


async def is_swapped(build: Build, definition: Definition) -> bool:
    """Whether a table in place is by now another than the witnesses told of."""
    if not definition.in_place or not (witnessed := definition.witnessed):
        return False
    select = f"SELECT toString(uuid) FROM system.tables WHERE {definition.name.condition()}"
    for replica in build.replicas:
        found = {uuid for [uuid] in await replica.clickhouse.rows(select, QUIET)}
        if not found <= {*witnessed.uuids, *witnessed.front_uuids}:
            return True
    return False


async def with_testimony(build: Build, new: Definition, hearing: Hearing | None) -> Definition:
    """What cannot be judged at present stays unaccounted for, and so the proxies wait for it."""
    if not needs_witnesses(new):
        return new.but(witnessed=None)
    if hearing and new.witnessed and new.witnessed.is_replaced:
        return new
    try:
        hearing = hearing or await hold_hearing(build, new)
        return new.but(witnessed=await hearing.outcome(new, build.ledgers(new)))
    except ClickHouseError as error:
        build.problems[str(new.name)] = f"{UNHEARD}: {brief(error)}"
        return new
