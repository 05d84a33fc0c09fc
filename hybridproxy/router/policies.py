"""Row policies. They are read anew beside every query, so that a change takes effect at once."""

from __future__ import annotations

import asyncio
import logging
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.plan import NotApplicable
from hybridproxy.router.callers import Caller

log = logging.getLogger(__name__)

_POLICIES = (
    "SELECT database, table, select_filter, is_restrictive, apply_to_all, apply_to_list, "
    "apply_to_except FROM system.row_policies"
)


class Policy(NamedTuple):
    database: str
    table: str
    condition: str | None
    restrictive: bool
    to_all: bool
    to: list[str]
    excepted: list[str]

    def covers(self, name: TableName) -> bool:
        return self.database == name.database and self.table in (name.name, "", "*")

    def applies_to(self, caller: Caller) -> bool:
        names = {caller.user, *caller.roles}
        return names.isdisjoint(self.excepted) and (self.to_all or not names.isdisjoint(self.to))


class PolicyReader:
    """Queries that arrive together share one reading, which starts after all of them came."""

    def __init__(self, server: ClickHouse) -> None:
        self._server = server
        self._turn = asyncio.Lock()
        self._started = 0
        self._last: tuple[int, list[Policy] | None] = (0, None)

    async def latest(self) -> list[Policy] | None:
        """The last reading, however old. Whoever acts on it must `read` afterwards."""
        return self._last[1] if self._last[0] else await self.read()

    async def read(self) -> list[Policy] | None:
        """None if the proxy's account may not see them."""
        arrived = self._started
        async with self._turn:
            if self._last[0] <= arrived:
                self._started += 1
                self._last = (self._started, await self._fetch())
            return self._last[1]

    async def _fetch(self) -> list[Policy] | None:
        try:
            return [Policy(*row) for row in await self._server.rows(_POLICIES, QUIET)]
        except ClickHouseError as error:
            if self._last[1] is not None or not self._last[0]:
                log.warning("Queries use the view while row policies cannot be read: %s", error)
            return None


def row_filter(
    policies: list[Policy], table: HybridTable, caller: Caller, functions: Functions
) -> str | NotApplicable | None:
    """The caller's filter on the hybrid name. None if no policy there is the caller's."""
    own = [p for p in policies if p.covers(table.name) and p.condition and p.applies_to(caller)]
    if not own:
        return None
    permitted = " OR ".join(f"({p.condition})" for p in own if not p.restrictive)
    restricted = [f"({p.condition})" for p in own if p.restrictive]
    condition = " AND ".join([f"({permitted})", *restricted])
    plain = permitted and all(p.table == table.name.name for p in own)
    if plain and read_predicate(condition, table, functions):
        return condition
    return NotApplicable(
        "row_policy", f"a row policy on {table.name} is more than a test of columns"
    )


def touch_segments(policies: list[Policy], table: HybridTable) -> bool:
    behind = [name for s in table.segments for name in (s.relation, *s.underlying)]
    return any(policy.covers(name) for policy in policies for name in behind)
