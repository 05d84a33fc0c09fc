"""What the proxy's own account learns from one replica, for the planner."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import TTLCache

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.filesystem_cache import cache_for_lakes
from hybridproxy.clickhouse.question import Question
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner import functions
from hybridproxy.planner.context import SegmentKey
from hybridproxy.planner.functions import Functions
from hybridproxy.planner.probes import Probes
from hybridproxy.planner.prune.domain import Hyperrectangles
from hybridproxy.planner.prune.hyperrectangles import find_hyperrectangles
from hybridproxy.readings import Expiring, Reading, from_now
from hybridproxy.router.late_rows import LateRowForms, question_of
from hybridproxy.router.probe_cache import LIFETIME, ProbeCache
from hybridproxy.router.recent import Recent
from hybridproxy.router.rights import KnownRights
from hybridproxy.router.route import Premises
from hybridproxy.router.side_checks import Answers, SideChecks
from hybridproxy.router.witnesses import Witnesses
from hybridproxy.tables.access import (
    OWN_POLICY_PREFIX,
    POLICIES,
    POLICY_COLUMNS,
    POLICY_SOURCE,
    Policy,
)
from hybridproxy.tables.table_states import TableState, states_in, states_question
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.signs import signs_question, tables_here

log = logging.getLogger(__name__)

_QUOTAS_SECONDS = 5
_FILESYSTEM_CACHE_SECONDS = 60  # while one that has gone is still named, the view answers
_DAMAGED_SECONDS = 10  # a server that is starting may not have loaded all parts yet
_SHUT_OUT_SECONDS = 5  # no row may also mean an empty table
_QUOTAS = (
    "SELECT apply_to_all, apply_to_list, apply_to_except FROM system.quotas WHERE name IN "
    "(SELECT quota_name FROM system.quota_limits WHERE coalesce(max_queries, max_query_selects, "
    "max_errors, max_result_rows, max_result_bytes, max_read_rows, max_read_bytes) IS NOT NULL)"
)
_POLICIES = Question(f"toJSONString(({POLICY_COLUMNS}))", POLICY_SOURCE)
_POLICY_NAMES = Question("short_name", "FROM system.row_policies")  # cheaper, where there are none
_DIGEST = "toString(sum(cityHash64(toString(tuple(*)))))"
_RIGHTS = (Question(_DIGEST, "FROM system.grants"), Question(_DIGEST, "FROM system.role_grants"))


class Findings(NamedTuple):
    policies: list[Policy] | None
    rights: str | None = None  # changes with any grant; None if it is not known
    has_late_rows: bool = False  # of a kind that the planned form does not show
    has_moved: bool = False  # another definition has been published than the planned one
    has_damage: bool = False  # a derived table is gone, or has not the rows that it was built with
    has_news: bool = False  # a table has been changed, and nobody has looked at that yet


class _SegmentRanges(NamedTuple):
    revision: str  # of the definition that they were found for
    hyperrectangles: Expiring[dict[SegmentKey, Hyperrectangles]]


def _are_all_ours(policy_names: list[str] | None) -> bool:
    if policy_names is None:  # the question was not asked, or has failed
        return False
    return all(name.startswith(OWN_POLICY_PREFIX) for name in policy_names)


def _states(answers: Answers, of_tables: Question) -> dict[TableName, TableState] | None:
    return dict(states_in(answers[of_tables])) if of_tables in answers else None


class ReplicaMetadata:
    def __init__(self, server: ClickHouse) -> None:
        self.server = server
        self.policies: Reading[list[Policy] | None] = Reading(self._read_policies, None)
        self.witnesses = Witnesses(server)
        self.rights = KnownRights(server)
        self._checks = SideChecks(server)
        self.forms = LateRowForms(server, self._checks)
        self.damaged: TTLCache[TableName, bool] = TTLCache(4096, _DAMAGED_SECONDS)  # derived tables
        self._may_read_rights = True
        self._quotas: Recent[list[Policy]] = Recent(_QUOTAS_SECONDS)
        self._filesystem_cache: Recent[str] = Recent(_FILESYSTEM_CACHE_SECONDS)
        self._turn = asyncio.Lock()
        self._probes = ProbeCache()
        self._functions: Expiring[Functions] | None = None
        self._own_names: set[str] = set()
        self._unlisted_may_read: dict[TableName, Expiring[bool]] = {}
        # By the table, and by its form.
        self._ranges: dict[tuple[TableName, int], _SegmentRanges] = {}

    async def functions(self) -> Functions:
        if self._functions and self._functions.is_fresh:
            return self._functions.value
        async with self._turn:
            if not self._functions or not self._functions.is_fresh:
                rows = await self.server.rows(functions.QUESTION)
                self._functions = Expiring(Functions(rows), from_now(LIFETIME))
            return self._functions.value

    async def _read_policies(self) -> list[Policy] | None:
        """Read the row policies. None if the proxy's account may not see them."""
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

    async def filesystem_cache(self) -> str:
        return await self._filesystem_cache.get((), lambda: cache_for_lakes(self.server))

    async def check(self, premises: Premises, witnessed: Mapping[TableName, Witnessed]) -> Findings:
        """Look at all that a route rests on, in one statement."""
        tables = {view for view, _ in premises.serials} | set(premises.derived)
        for each in witnessed.values():
            tables |= tables_here(each)
        of_tables = states_question(tables)  # one for all, since it costs more than any other
        questions = [of_tables] if tables else []
        questions += map(question_of, premises.forms)
        of_signs = {name: signs_question(each) for name, each in witnessed.items()}
        questions += of_signs.values()
        if (premises.readable or premises.under_rights) and self._may_read_rights:
            questions += _RIGHTS
        if not questions:
            return Findings(await self.policies.read())
        if premises.policies is not None:
            questions.append(_POLICIES if premises.policies else _POLICY_NAMES)
        answers = await self._checks.ask(questions)

        if _POLICIES in answers:
            self.policies.note([Policy(*json.loads(row)) for row in answers[_POLICIES]])
        elif _are_all_ours(answers.get(_POLICY_NAMES)):
            self.policies.note([])
        elif premises.policies is not None or self.policies.is_older_than(_QUOTAS_SECONDS):
            await self.policies.read()
        rights = None
        if all(question in answers for question in _RIGHTS):
            rights = " ".join(answers[question][0] for question in _RIGHTS)
        elif _RIGHTS[0] in questions:
            self._may_read_rights = False
        forms_hold = [await self.forms.holds(form, answers) for form in premises.forms]
        states = _states(answers, of_tables)
        silent = [
            await self.witnesses.are_silent(name, each, states, answers.get(of_signs[name]))
            for name, each in witnessed.items()
        ]
        states = states or {}
        whole = {name for name, state in states.items() if state.is_whole}
        serials = {(name, state.noted) for name, state in states.items()}
        damaged = [name for name in premises.derived if name not in whole]
        self.damaged.update(dict.fromkeys(damaged, True))
        return Findings(
            self.policies.last,
            rights=rights,
            has_late_rows=not all(forms_hold),
            has_moved=not serials.issuperset(premises.serials),
            has_damage=bool(damaged),
            has_news=not all(silent),
        )

    async def hears_nothing_new(self, name: TableName, witnessed: Witnessed) -> bool:
        of_tables, of_signs = states_question(tables_here(witnessed)), signs_question(witnessed)
        answers = await self._checks.ask([of_tables, of_signs])
        states = _states(answers, of_tables)
        return await self.witnesses.are_silent(name, witnessed, states, answers.get(of_signs))

    async def lets_unlisted_read(self, table: HybridTable, policies: list[Policy]) -> bool:
        """Whether the server shows rows to accounts that none of the table's policies names.

        No system table tells, but the proxy's own account is treated the same, unless one of them
        names it.
        """
        if not self._own_names:
            [[user, roles]] = await self.server.rows("SELECT currentUser(), enabledRoles()", QUIET)
            self._own_names = {user, *roles}
        if any(p.applies_to(self._own_names) for p in policies if p.covers(table.name)):
            return False
        known = self._unlisted_may_read.get(table.name)
        if known and known.is_fresh:
            return known.value
        may_read = known.value if known else True
        with contextlib.suppress(ClickHouseError):  # the lake may be down
            may_read = bool(await self.server.rows(f"SELECT 1 FROM {table.name.sql} LIMIT 1"))
        expires_at = from_now(LIFETIME if may_read else _SHUT_OUT_SECONDS)
        self._unlisted_may_read[table.name] = Expiring(may_read, expires_at)
        return may_read

    async def hyperrectangles(self, table: HybridTable) -> dict[SegmentKey, Hyperrectangles]:
        """The ranges of values that each segment's predicate allows."""
        key = table.name, len(table.simpler)

        def known() -> dict[SegmentKey, Hyperrectangles] | None:
            ranges = self._ranges.get(key)
            if ranges and ranges.revision == table.revision and ranges.hyperrectangles.is_fresh:
                return ranges.hyperrectangles.value
            return None

        async def work(probes: Probes) -> dict[SegmentKey, Hyperrectangles]:
            return {
                (table.name, s.name): find_hyperrectangles(table, s, catalog, probes)
                for s in table.segments
            }

        if found := known():
            return found
        catalog = await self.functions()
        async with self._turn:
            if found := known():
                return found
            made = await self._probes.answer_until_done(work, self.server.rows, (), {})
            self._ranges[key] = _SegmentRanges(table.revision, made)
            return made.value
