"""What the proxy's own account learns from one replica, for the planner."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner import functions
from hybridproxy.planner.context import SegmentKey
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.planner.prune.hyperrectangles import find_hyperrectangles
from hybridproxy.readings import Reading
from hybridproxy.router.probe_cache import LIFETIME, ProbeCache
from hybridproxy.router.recent import Recent
from hybridproxy.router.rights import KnownRights
from hybridproxy.router.route import Premises
from hybridproxy.router.side_checks import SideChecks
from hybridproxy.router.witnesses import Witnesses
from hybridproxy.sql.quote import literal
from hybridproxy.tables.access import POLICIES, Policy
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.testimony import signs_query

log = logging.getLogger(__name__)

_QUOTAS_SECONDS = 5
_QUOTAS = (
    "SELECT apply_to_all, apply_to_list, apply_to_except FROM system.quotas WHERE name IN "
    "(SELECT quota_name FROM system.quota_limits WHERE coalesce(max_queries, max_query_selects, "
    "max_errors, max_result_rows, max_result_bytes, max_read_rows, max_read_bytes) IS NOT NULL)"
)
_ALL_POLICIES = f"SELECT groupArray(tuple(*)) FROM ({POLICIES})"
_RIGHTS = (
    "SELECT toString(sum(each)) FROM (SELECT cityHash64(toString(tuple(*))) AS each FROM "
    "system.grants UNION ALL SELECT cityHash64(toString(tuple(*))) FROM system.role_grants)"
)


class Findings(NamedTuple):
    policies: list[Policy] | None
    rights: str | None = None  # changes with any grant; None if it is not known
    has_late_rows: bool = False
    has_moved: bool = False  # a lake is read at another commit than the planned one
    has_news: bool = False  # a table has been changed, and nobody has looked at that yet


def _any_row(select: str) -> str:
    return f"SELECT count() FROM ({select})"


def _is_pinned(table: TableName, location: str) -> str:
    """Whether an Iceberg segment's table reads that metadata file."""
    file = literal(location.rpartition("/")[2])
    return (
        f"SELECT count() FROM system.tables WHERE {table.condition()} "
        f"AND position(create_table_query, {file})"
    )


class ReplicaMetadata:
    def __init__(self, server: ClickHouse) -> None:
        self.server = server
        self.policies: Reading[list[Policy] | None] = Reading(self._read_policies, None)
        self.witnesses = Witnesses(server)
        self.rights = KnownRights(server)
        self._checks = SideChecks(server)
        self._may_read_rights = True
        self._late_rows: dict[TableName, tuple[str, Reading[bool]]] = {}
        self._quotas: Recent[list[Policy]] = Recent(_QUOTAS_SECONDS)
        self._turn = asyncio.Lock()
        self._probes = ProbeCache()
        self._functions: tuple[Functions, float] | None = None
        self._own_names: set[str] = set()
        self._unlisted: dict[TableName, tuple[float, bool]] = {}
        self._hyperrectangles: dict[
            tuple[TableName, bool], tuple[str, float, dict[SegmentKey, Hyperrectangles]]
        ] = {}

    async def functions(self) -> Functions:
        if not self._functions or self._functions[1] < time.monotonic():
            async with self._turn:
                if not self._functions or self._functions[1] < time.monotonic():
                    rows = await self.server.rows(functions.QUESTION)
                    self._functions = Functions(rows), time.monotonic() + LIFETIME
        return self._functions[0]

    async def _read_policies(self) -> list[Policy] | None:
        """None if the proxy's account may not see them."""
        try:
            return [Policy(*row) for row in await self.server.rows(POLICIES, QUIET)]
        except ClickHouseError as error:
            if self.policies.last is not None or not self.policies.read_at:
                log.warning("Queries use the view while row policies cannot be read: %s", error)
            return None

    async def quotas(self) -> list[Policy]:
        """Whom the quotas that would count a side query apply to."""

        async def fetch() -> list[Policy]:
            with contextlib.suppress(ClickHouseError):
                rows = await self.server.rows(_QUOTAS, QUIET)
                return [Policy("", "", None, False, *row) for row in rows]
            return []

        return await self._quotas.get((), fetch)

    async def check(self, premises: Premises, witnessed: Mapping[TableName, Witnessed]) -> Findings:
        """Look at all that a route rests on, in one statement."""
        signs = {name: signs_query(each) for name, each in witnessed.items()}
        late = {table.name: _any_row(table.has_late_rows) for table in premises.settled}
        pins = [_is_pinned(table, location) for table, location in premises.pins]
        questions = [*signs.values(), *late.values(), *pins]
        if premises.policies is not None:
            questions.append(_ALL_POLICIES)
        if (premises.readable or premises.under_rights) and self._may_read_rights:
            questions.append(_RIGHTS)
        if questions in ([], [_ALL_POLICIES]):
            return Findings(await self.policies.read())
        answers = await self._checks.ask(questions)
        if (rows := answers.get(_ALL_POLICIES)) is not None:
            self.policies.note([Policy(*row) for row in rows])
        elif premises.policies is not None or self.policies.is_older_than(_QUOTAS_SECONDS):
            await self.policies.read()
        if _RIGHTS in answers and answers[_RIGHTS] is None:
            self._may_read_rights = False
        waiting = {name: answers[question] != 0 for name, question in late.items()}
        for table in premises.settled:
            self.late_rows(table).note(waiting[table.name])
        silent = [
            await self.witnesses.are_silent(name, witnessed[name], answers[question])
            for name, question in signs.items()
        ]
        return Findings(
            self.policies.last,
            rights=answers.get(_RIGHTS),
            has_late_rows=any(waiting.values()),
            has_moved=not all(answers[question] for question in pins),
            has_news=not all(silent),
        )

    async def hears_nothing_new(self, name: TableName, witnessed: Witnessed) -> bool:
        question = signs_query(witnessed)
        answers = await self._checks.ask([question])
        return await self.witnesses.are_silent(name, witnessed, answers[question])

    def late_rows(self, table: HybridTable) -> Reading[bool]:
        """Whether any may be waiting."""
        question = _any_row(table.has_late_rows)

        async def fetch() -> bool:
            return bool((await self._checks.ask([question]))[question] != 0)

        if self._late_rows.get(table.name, ("",))[0] != table.has_late_rows:
            self._late_rows[table.name] = table.has_late_rows, Reading(fetch, False)
        return self._late_rows[table.name][1]

    async def lets_unlisted_read(self, table: HybridTable, policies: list[Policy]) -> bool:
        """Where a table has row policies, a server may show no rows to those whom none of them
        names. No system table tells, but the proxy's own account is treated the same, unless one
        of them names it."""
        if not self._own_names:
            [[user, roles]] = await self.server.rows("SELECT currentUser(), enabledRoles()", QUIET)
            self._own_names = {user, *roles}
        if any(p.applies_to(self._own_names) for p in policies if p.covers(table.name)):
            return False
        expires, lets = self._unlisted.get(table.name, (0.0, True))
        if expires < time.monotonic():
            with contextlib.suppress(ClickHouseError):  # the lake may be down
                lets = bool(await self.server.rows(f"SELECT 1 FROM {table.name.sql} LIMIT 1"))
            self._unlisted[table.name] = (time.monotonic() + (LIFETIME if lets else 5), lets)
        return lets

    async def hyperrectangles(self, table: HybridTable) -> dict[SegmentKey, Hyperrectangles]:
        key = table.name, bool(table.settled)

        def known() -> dict[SegmentKey, Hyperrectangles] | None:
            revision, expires, found = self._hyperrectangles.get(key, ("", 0.0, {}))
            return found if revision == table.revision and expires > time.monotonic() else None

        async def work(probes: Probes) -> dict[SegmentKey, Hyperrectangles]:
            return {
                (table.name, s.name): find_hyperrectangles(table, s, catalog, probes)
                for s in table.segments
            }

        if found := known():
            return found
        catalog = await self.functions()
        async with self._turn:
            if not (found := known()):
                found, expires = await self._probes.settle(work, self.server.rows, (), {})
                self._hyperrectangles[key] = (table.revision, expires, found)
        return found
