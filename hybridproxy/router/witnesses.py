"""Tell, for each query, whether its table has been changed in a way that nobody has looked at."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.model import TableName
from hybridproxy.tables.table_states import TableState
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.signs import Signs, signs_in
from hybridproxy.tables.witness.testimony import read_log, read_mutation_signs, topology_in

_LOG_LAG_SECONDS = 600  # an entry may be written this long after its time
_SIZES_KEPT = 64


@dataclass
class _LogCursor:
    """The log is read again only when it has grown, and only its end."""

    read_until: int = 0
    sizes: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_SIZES_KEPT))


class Witnesses:
    def __init__(self, server: ClickHouse) -> None:
        self._server = server
        self._cursors: dict[TableName, _LogCursor] = {}
        # The last list of mutations that held none but those of that record.
        self._mutations: dict[TableName, tuple[Witnessed, list[str]]] = {}
        self.suspects: set[TableName] = set()  # the last look found something new

    async def are_silent(
        self,
        name: TableName,
        witnessed: Witnessed,
        states: Mapping[TableName, TableState] | None,
        answers: Sequence[str] | None,
    ) -> bool:
        """`states` has its `tables_here`, and `answers` are to its `signs_question`.

        Either is None if the question has failed.
        """
        silent = False
        if states is not None and answers is not None:
            silent = await self._are_silent(name, witnessed, signs_in(witnessed, states, answers))
        if silent:
            self.suspects.discard(name)
        else:
            self.suspects.add(name)
        return silent

    async def _are_silent(self, name: TableName, witnessed: Witnessed, signs: Signs) -> bool:
        is_gone = bool(witnessed.uuids) and signs.uuids.isdisjoint(witnessed.uuids)
        if is_gone or not signs.uuids <= {*witnessed.uuids, *witnessed.front_uuids}:
            return False
        try:
            if not await self._knows_mutations(name, witnessed, signs.mutations):
                return False
            return await self._knows_log(name, witnessed, signs.log_sizes)
        except ClickHouseError:
            return False

    async def _knows_mutations(
        self, name: TableName, witnessed: Witnessed, listed: list[str]
    ) -> bool:
        """What they are is read only when their list has changed."""
        if not listed or self._mutations.get(name) == (witnessed, listed):
            return True
        if not await read_mutation_signs(self._server, witnessed) <= witnessed.events.keys():
            return False
        self._mutations[name] = witnessed, listed
        return True

    async def _knows_log(self, name: TableName, witnessed: Witnessed, sizes: list[int]) -> bool:
        cursor = self._cursors.setdefault(name, _LogCursor())
        if not sizes or sizes in cursor.sizes:
            return True
        since = max(witnessed.since, cursor.read_until - _LOG_LAG_SECONDS)
        now = int(await self._server.clock())
        events = await read_log(self._server, witnessed.table, topology_in(witnessed), since)
        if any(event.id not in witnessed.events for event in events or ()):
            return False
        cursor.read_until = now
        cursor.sizes.append(sizes)
        return True
