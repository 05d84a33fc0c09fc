"""Set what the witnesses say against the record. Whatever reached the lake's rows is a conflict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.topology import Topology, topology_of
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import TableName
from hybridproxy.sql.engines import is_merge_tree, is_replicated
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.witness.attachments import attaches_parts, optimizes
from hybridproxy.tables.witness.own import is_recorded
from hybridproxy.tables.witness.reach import bypass_of, lakes_of, reached_by
from hybridproxy.tables.witness.record import Bypass, Witnessed
from hybridproxy.tables.witness.replay import commands_of, is_mutating
from hybridproxy.tables.witness.testimony import Event, Testimony, flush_log, hear

# Events of the last hour are listed one by one, since servers' clocks and logs lag each other.
_MARGIN_SECONDS = 3600
_WAIT_FOR_SERVER_SECONDS = 7 * 86_400


def needs_witnesses(definition: Definition) -> bool:
    """Whether the table is in place, or movers fill its lake from a table that has a name."""
    lakes, first = lakes_of(definition), definition.segments[0]
    if definition.in_place:
        return bool(lakes)
    return is_merge_tree(first.engine) and not first.function and any(s.verified for s in lakes)


def heard(events: Iterable[Event]) -> dict[str, int]:
    """For `Witnessed.events`."""
    return {key: event.at for event in events for key in (event.id, *event.signs)}


@dataclass
class Hearing:
    """It only reads. Its outcome takes effect when it is published."""

    clickhouse: ClickHouse
    table: TableName
    topology: Topology
    testimony: Testimony

    @classmethod
    async def hold(
        cls, replicas: Sequence[ClickHouse], definition: Definition, since: int = 0
    ) -> Hearing:
        """By default, of all that the definition has not accounted for."""
        name, known = definition.segments[0].table, definition.witnessed
        topology = await topology_of(replicas[0], name)
        if not since:
            since = known.since if known else int(await replicas[0].clock()) - 1
        replicated = is_replicated(definition.segments[0].engine)
        testimony = await hear(replicas, name, topology, since, replicated)
        news = [event for event in testimony.events if known and event.id not in known.events]
        if any("MATERIALIZE TTL" in event.text for event in news):  # only the log has the rule
            await flush_log(replicas)
            testimony = await hear(replicas, name, topology, since, replicated)
        return cls(replicas[0], name, topology, testimony)

    def afresh(self) -> Witnessed:
        """The table is taken as it is. Whether it was restored is left for a mover to find."""
        testimony = self.testimony
        return Witnessed(
            table=self.table,
            has_log=testimony.has_log,
            stored_in=self.topology.local,
            cluster=self.topology.cluster,
            uuids=tuple(sorted(copy.uuid for copy in testimony.copies)),
            front_uuids=tuple(sorted(testimony.front_uuids)),
            stores=len({copy.store for copy in testimony.copies}),
            attached_at=testimony.now,
            since=testimony.now - 1,
            events=heard(event for event in testimony.events if event.at >= testimony.now - 1),
        )

    def is_replaced(self, uuids: Sequence[str]) -> bool:
        """A server that was added, or a replica that was rebuilt from another, is no swap."""
        copies = self.testimony.copies
        if not copies:
            return not self.topology.cluster  # or else no shard answers
        known = [copy for copy in copies if copy.uuid in uuids]
        if len(known) >= len(uuids):
            return False
        stores = {copy.store for copy in known}
        return any(copy not in known and copy.store not in stores for copy in copies)

    async def of_identity(self, definition: Definition, known: Witnessed) -> Witnessed:
        """With what the views must know: whether the table is another, or has had parts attached.

        Under a name of its own, the hybrid table stays what it is when its hot table is replaced.
        """
        others = tuple(each for each in known.bypasses if each.kind != "replaced")
        if self.is_replaced(known.uuids):
            if known.is_replaced:
                return known
            if not definition.in_place:
                return self.afresh()
            if rows := (await reached_by(self.clickhouse, definition, "1")).rows:
                replaced = Bypass(kind="replaced", rows=rows, can_follow=True)
                return known.model_copy(update={"bypasses": (replaced, *others)})
            return self.afresh()
        now = self.afresh()
        changes: dict[str, object] = {
            "bypasses": others,
            "table": now.table,
            "stored_in": now.stored_in,
            "cluster": now.cluster,
            "has_log": now.has_log,
        }
        news = [event for event in self.testimony.events if event.id not in known.events]
        strange = [event for event in news if not is_recorded(event, definition.statements)]
        attachments = [e for e in strange if e.at >= known.since and attaches_parts(definition, e)]
        if attachments and attachments[-1].id != known.attachment:
            changes["attached_at"] = max(known.attached_at + 1, self.testimony.now)
            changes["attachment"] = attachments[-1].id
        if optimized := [event.at for event in news if optimizes(event)]:
            changes["optimized_at"] = max(known.optimized_at, *optimized)
        if len(now.uuids) >= len(known.uuids) or self._has_waited_enough(known):
            changes["uuids"], changes["stores"] = now.uuids, now.stores
        elif unknown := set(now.uuids) - set(known.uuids):
            changes["uuids"] = tuple(sorted((*known.uuids, *unknown)))
        if not set(now.front_uuids) <= set(known.front_uuids):
            changes["front_uuids"] = now.front_uuids
        return known.model_copy(update=changes)

    async def outcome(self, definition: Definition, ledgers: Sequence[Ledger]) -> Witnessed:
        """Raises if the lake cannot be read at present."""
        known = definition.witnessed or self._first_record(definition, ledgers)
        known = await self.of_identity(definition, known)
        if known.is_replaced:
            return known
        followed = {key for s in definition.statements if not s.is_half_done for key in s.events}
        bypasses = [bypass for bypass in known.bypasses if bypass.event not in followed]
        news = [
            e for e in self.testimony.events if e.at >= known.since and e.id not in known.events
        ]
        events = known.events | heard(news)
        # Under a name of its own, a statement on the hot table is none on the hybrid table.
        if not definition.in_place:
            news = []
        for event in news:
            if is_recorded(event, definition.statements) or self._is_told_twice(event, known):
                continue
            is_behind = any(each.kind != "deleted" for each in bypasses) or definition.is_half_done
            if bypass := await bypass_of(self.clickhouse, definition, ledgers, event, is_behind):
                bypasses.append(_for_stores(bypass, known.stores))
        bypasses.sort(key=lambda bypass: bypass.at)
        since = known.since
        if definition.in_place and (forgotten := self._forgotten_until(known)):
            since, reached = forgotten, await reached_by(self.clickhouse, definition, "1")
            if reached.rows:
                bypasses.append(Bypass(kind="unexplained", at=forgotten, rows=reached.rows))
        if self._may_advance(known):
            since = max(since, self.testimony.now - _MARGIN_SECONDS)
        changes = {
            "since": since,
            "events": {key: at for key, at in events.items() if at >= since},
            "bypasses": tuple(bypasses),
        }
        if not self.testimony.has_log:
            times = (copy.mutated_at for copy in self.testimony.copies)
            changes["mutated_at"] = max(times, default=known.mutated_at)
        return known.model_copy(update=changes)

    def _is_told_twice(self, event: Event, known: Witnessed) -> bool:
        """Whether an entry of the log says only what another event does."""
        events, commands = self.testimony.events, commands_of(event)
        if event.is_mutation or not commands or not all(map(is_mutating, commands)):
            return False
        if commands[0].kind == "UPDATE":  # a lightweight one, which system.mutations lacks
            initial = {each.query_id for each in events if each.is_initial}
            return not event.is_initial and event.query_id in initial
        if event.started_at < known.since:
            return True
        times = (each.at for each in events if each.is_mutation)
        return any(event.started_at - 1 <= at <= event.at + 1 for at in times)

    def _first_record(self, definition: Definition, ledgers: Sequence[Ledger]) -> Witnessed:
        """The ledger knows whose rows the lake holds, also if the view was lost."""
        record = self.afresh()
        for ledger in ledgers:
            source = ledger.sources.get(str(self.table))
            if source and source.uuids and not set(source.uuids) & set(record.uuids):
                return record.model_copy(update={"uuids": tuple(source.uuids)})
        return record

    def _forgotten_until(self, known: Witnessed) -> int:
        """Without a log, a mutation that has dropped off the server's list has left no trace."""
        if self.testimony.has_log:
            return 0
        heard_until = max(known.since, known.mutated_at)
        oldest = max((copy.forgets_before for copy in self.testimony.copies), default=0)
        return oldest if oldest > heard_until else 0

    def _may_advance(self, known: Witnessed) -> bool:
        is_due = self.testimony.now - known.since > 2 * _MARGIN_SECONDS and not known.bypasses
        all_answered = len(self.testimony.copies) >= len(known.uuids)
        return is_due and (all_answered or self._has_waited_enough(known))

    def _has_waited_enough(self, known: Witnessed) -> bool:
        waited = self.testimony.now - known.since
        return bool(self.testimony.copies) and waited > _WAIT_FOR_SERVER_SECONDS


def _for_stores(bypass: Bypass, stores: int) -> Bypass:
    """The log does not tell an UPDATE on each shard from several on one."""
    if bypass.replay and not bypass.store and stores > 1:
        return bypass.model_copy(update={"replay": "", "can_follow": False})
    return bypass
