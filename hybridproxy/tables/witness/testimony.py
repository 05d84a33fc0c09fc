"""What ClickHouse itself records of changes to a table: its UUID, its mutations, the query log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hybridproxy.clickhouse import query_log
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code, is_denied
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.clickhouse.topology import Topology
from hybridproxy.model import TableName, digest
from hybridproxy.sql.quote import literal
from hybridproxy.statements.marks import ACCOUNTED, OWN_STATEMENT
from hybridproxy.tables.witness.record import Witnessed

# A replica that is down is heard when it is back.
SETTINGS = {**EXACT, **QUIET, "skip_unavailable_shards": "1", "max_execution_time": "60"}
UNMARKED_MUTATION = f"position(command, {literal(ACCOUNTED)}) = 0"
QUERY_LOG = TableName("system", "query_log")

MUTATION_SIGN = "hex(toUInt32(cityHash64(mutation_id, toUInt32(create_time), command)))"
_STATEMENT_ID = (
    "hex(toUInt32(cityHash64(query_id, toUnixTimestamp64Micro(event_time_microseconds))))"
)
_KEPT_MUTATIONS = (
    "ifNull(toUInt32OrNull(extract(engine_full, 'finished_mutations_to_keep = ([0-9]+)')), 100)"
)


class Event(NamedTuple):
    """A mutation in system.mutations, or a statement in the query log."""

    id: str
    at: int  # in seconds since the epoch
    text: str
    is_mutation: bool
    database: str = ""  # in which a statement's bare names were looked up
    started_at: int = 0
    query_id: str = ""  # a statement's, on the server that the client sent it to
    is_initial: bool = True  # and not what that server has passed on
    store: str = ""  # of a mutation, as `Copy` has it
    number: int = 0  # of a mutation, among that store's
    signs: tuple[str, ...] = ()  # the ids of a mutation's commands, which are cheaper to ask for

    @property
    def order(self) -> tuple[int, bool, int]:
        return self.at, not self.is_mutation, self.number


class Copy(NamedTuple):
    """The table that stores the hot rows, on one server."""

    uuid: str
    forgets_before: int  # its list of mutations is full, and may have lost older ones
    mutated_at: int
    store: str  # equal for the replicas of a shard, which share their mutations


@dataclass
class Testimony:
    now: int
    copies: list[Copy] = field(default_factory=list)
    front_uuids: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # the oldest first
    has_log: bool = True


def topology_in(witnessed: Witnessed) -> Topology:
    return Topology(witnessed.stored_in, witnessed.cluster)


async def hear(
    replicas: Sequence[ClickHouse],
    name: TableName,
    topology: Topology,
    since: int,
    replicated: bool,
) -> Testimony:
    """Ask every server that stores the table's rows."""
    testimony = Testimony(int(await replicas[0].clock()))
    if topology.local != name:
        for replica in replicas:
            front = f"SELECT toString(uuid) FROM system.tables WHERE {name.condition()}"
            testimony.front_uuids += [uuid for [uuid] in await replica.rows(front, SETTINGS)]
    events: dict[str, Event] = {}
    for replica in replicas[:1] if topology.cluster else replicas:
        store = _store(topology.local, replicated)
        copies = topology.on_every_server(_copies(topology.local, store))
        testimony.copies += [Copy(*row) for row in await replica.rows(copies, SETTINGS)]
        events |= {event.id: event for event in await _mutations(replica, topology, since, store)}
        logged = await read_log(replica, name, topology, since)
        testimony.has_log &= logged is not None
        events |= {event.id: event for event in logged or ()}
    testimony.events = sorted(events.values(), key=lambda event: event.order)
    return testimony


async def _mutations(
    replica: ClickHouse, topology: Topology, since: int, store: str
) -> list[Event]:
    """The server lists a mutation's commands in their order."""
    select = (
        f"SELECT {store} AS store, mutation_id, toUInt32(create_time) AS at, "
        f"groupArray(command) AS commands, groupArray({MUTATION_SIGN}) AS signs "
        f"{_mutations_since(topology.local, since)} GROUP BY mutation_id, create_time"
    )
    found = []
    for *key, commands, signs in await replica.rows(topology.on_every_server(select), SETTINGS):
        owner, name, at = key
        number = int(re.sub(r"\D", "", name))
        event = Event(digest(*key)[:10], at, ", ".join(commands), is_mutation=True)
        found.append(event._replace(store=owner, number=number, signs=tuple(signs)))
    return found


async def read_mutation_signs(replica: ClickHouse, witnessed: Witnessed) -> set[str]:
    """Those of the mutations that nobody has marked as accounted for."""
    select = f"SELECT {MUTATION_SIGN} {_mutations_since(witnessed.stored_in, witnessed.since)}"
    rows = await replica.rows(topology_in(witnessed).on_every_shard(select), {**EXACT, **QUIET})
    return {sign for [sign] in rows}


def _store(table: TableName, replicated: bool) -> str:
    """It must outlast a restart under another host name, or a mutation would be heard twice."""
    place = "serverUUID(), tcpPort()"
    if replicated:
        paths = "any(concat(zookeeper_name, zookeeper_path))"
        place = f"(SELECT {paths} FROM system.replicas WHERE {table.condition('table')})"
    return f"hex(toUInt32(cityHash64(toString(tuple({place})))))"


async def read_log(
    replica: ClickHouse, name: TableName, topology: Topology, since: int
) -> list[Event] | None:
    """The statements that may have changed rows. None if the log cannot be read."""
    select = (
        f"SELECT {_STATEMENT_ID} AS id, toUInt32(event_time) AS at, query, current_database, "
        "toUInt32(query_start_time) AS started, initial_query_id, is_initial_query "
        f"FROM {QUERY_LOG.sql} "
        f"WHERE event_date >= toDate({since}) - 1 AND event_time >= toDateTime({since}) "
        f"AND type = 'QueryFinish' AND {_may_change([name, topology.local])} "
        f"AND log_comment != {literal(OWN_STATEMENT)} AND position(query, {literal(ACCOUNTED)}) = 0"
    )
    try:
        rows: list[list[Any]] = await replica.rows(topology.on_every_server(select), SETTINGS)
    except ClickHouseError as error:
        if is_denied(error) or error.code == Code.UNKNOWN_TABLE:
            return None
        raise
    return [Event(key, at, text, False, *rest) for key, at, text, *rest in rows]


async def flush_log(replicas: Sequence[ClickHouse]) -> None:
    for replica in replicas:
        await query_log.flush(replica)


def _copies(table: TableName, store: str) -> str:
    listed = f"FROM system.mutations WHERE {table.condition('table')} AND is_done"
    times = "toUInt32(min(create_time)), toUInt32(max(create_time))"
    finished = f"(SELECT (uniqExact(mutation_id), {times}) {listed})"
    return (
        f"WITH {finished} AS finished SELECT toString(uuid) AS id, "
        f"if(finished.1 >= {_KEPT_MUTATIONS}, finished.2, 0) AS forgets_before, "
        f"finished.3 AS mutated_at, {store} AS store FROM system.tables WHERE {table.condition()}"
    )


def _mutations_since(table: TableName, since: int) -> str:
    """FROM and WHERE, for those that nobody has accounted for."""
    return (
        f"FROM system.mutations WHERE {table.condition('table')} "
        f"AND create_time >= toDateTime({since}) AND {UNMARKED_MUTATION}"
    )


def _may_change(tables: Sequence[TableName]) -> str:
    """A condition on the log. A swap, a rename or a drop shows in the UUID instead."""
    written = ", ".join(literal(str(table)) for table in tables)
    # The log puts a name in backticks where it needs them.
    named = f"hasAny(arrayMap(each -> replaceAll(each, '`', ''), tables), [{written}])"
    in_text = " OR ".join(f"position(query, {literal(table.name)})" for table in tables)
    databases = ", ".join(literal(table.database) for table in tables)
    in_database = f"hasAny(arrayMap(each -> replaceAll(each, '`', ''), databases), [{databases}])"
    truncates = "positionCaseInsensitive(query, 'TRUNCATE')"
    kinds = "'Alter', 'Delete', 'Update', 'Optimize', 'Drop', 'Restore', 'ParallelWithQuery'"
    return (
        f"query_kind IN ({kinds}) AND multiIf(query_kind = 'Restore', 1, "
        f"query_kind = 'ParallelWithQuery', {in_text}, query_kind != 'Drop', {named}, "
        f"{truncates} AND ({named} OR (empty(tables) AND {in_database})))"
    )
