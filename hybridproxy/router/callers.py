"""Who is asking: the account, its settings and its rights, as ClickHouse reports them."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.settings import CONSULTED
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.recent import Recent
from hybridproxy.router.request import QueryRequest
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.quote import identifier
from hybridproxy.tables.access import Policy
from hybridproxy.tables.predicates import columns_in

REMEMBERED_FOR = 5  # seconds; a session that can change unseen is asked every time

_METERED_RIGHTS_FOR = 600  # asking costs one query of the quota

_WHO = "SELECT currentUser(), currentDatabase(), enabledRoles(), serverTimezone()"
_PROBE = f"{_WHO}, groupArray([name, value]) FROM system.settings WHERE changed"
_CONCURRENCY = ("max_concurrent_queries_for_user", "max_concurrent_queries_for_all_users")
# No quota counts a query that reads no table.
_FREE_PROBE = f"{_WHO}, arrayFilter(pair -> pair[2] != '?', [{{}}])".format(
    ", ".join(
        f"['{name}', toString(getSettingOrDefault('{name}', '?'))]"
        for name in (*CONSULTED, *_CONCURRENCY)
    )
)
_COUNT_ALL = re.compile(r"\bcount\(\s*\*\s*\)", re.IGNORECASE)
_READS_UNNAMED = re.compile(r"\*|\b(COLUMNS|NATURAL|Identifier)\b", re.IGNORECASE)
# These change how a result travels or is logged, never its rows.
_INERT = re.compile(
    r"log_comment|readonly|(default_|output_)?format|(enable_http_)?compression|http_.*"
    r"|output_format_(json|pretty|csv|tsv|parquet|arrow)_.*"
)


@dataclass(frozen=True)
class Caller:
    user: str
    database: str
    roles: frozenset[str]
    server_timezone: str
    settings: Mapping[str, str]
    key: Hashable  # equal for callers to whom every statement means the same
    metered: bool = False  # then `settings` has only those that planning looks at

    @property
    def names(self) -> frozenset[str]:
        return self.roles | {self.user}

    @property
    def is_limited(self) -> bool:
        """Whether only so many of its queries may run at once."""
        return any(self.settings.get(name, "0") != "0" for name in _CONCURRENCY)


class Callers:
    def __init__(self) -> None:
        self._callers: Recent[Caller] = Recent(REMEMBERED_FOR)
        self._rights: Recent[bool] = Recent(REMEMBERED_FOR)
        self._metered_rights: Recent[bool] = Recent(_METERED_RIGHTS_FOR)

    def forget(self) -> None:
        """Drop all that is remembered of accounts and their rights."""
        self._callers.forget()
        self._rights.forget()
        self._metered_rights.forget()

    async def identify(
        self, request: QueryRequest, runner: ProbeRunner, quotas: Sequence[Policy]
    ) -> Caller:
        """Learn who asks. Raises ClickHouseError, for a wrong password among other things."""
        sent = {n: value for n, value in request.settings.items() if not _INERT.fullmatch(n)}
        probe = functools.partial(_probe, request.identity, sent, runner, quotas)
        key = (request.identity, request.replica, request.database, frozenset(sent.items()))
        if request.session_version:
            caller = await self._callers.get((key, request.session_version), probe, renew=False)
        elif request.in_session:
            caller = await probe()
        else:
            known = self._callers.peek(key)
            is_limited = known is not None and known.is_limited
            caller = await self._callers.get(key, probe, renew=not is_limited)
        runner.metered = caller.metered
        if caller.is_limited:
            runner.take_turns()
        return caller

    async def may_read_segments(
        self, caller: Caller, table: HybridTable, runner: ProbeRunner
    ) -> bool:
        """Whether the rewrite shows nothing that the hybrid name would hide from this caller."""
        relations = [segment.relation for segment in table.segments if not segment.missing]
        return await self.may_read(caller, [table.name, *relations], runner)

    async def may_read_named_columns(
        self, caller: Caller, table: HybridTable, text: str, runner: ProbeRunner
    ) -> bool:
        """The same for a caller with grants on some columns, and a text that reads only those."""
        if not table.in_place or not (columns := named_columns(table, text)):
            return False
        listed = ", ".join(map(identifier, columns))
        grants = [f"SELECT({listed}) ON {table.name.sql}"]
        grants += [f"SELECT ON {s.relation.sql}" for s in table.segments[1:] if not s.missing]
        return await self._rights_of(caller).get(
            (caller.user, caller.roles, tuple(grants)),
            functools.partial(_has_grants, grants, runner),
            renew=not runner.in_turn and not caller.metered,
        )

    async def may_read(
        self, caller: Caller, names: Sequence[TableName], runner: ProbeRunner
    ) -> bool:
        return await self._rights_of(caller).get(
            (caller.user, caller.roles, tuple(names)),
            functools.partial(may_read, names, runner),
            renew=not runner.in_turn and not caller.metered,
        )

    def _rights_of(self, caller: Caller) -> Recent[bool]:
        return self._metered_rights if caller.metered else self._rights


async def _probe(
    identity: str, sent: Mapping[str, str], runner: ProbeRunner, quotas: Sequence[Policy]
) -> Caller:
    rows = await runner.rows(_FREE_PROBE) if quotas else []
    metered = any(quota.applies_to({row[0], *row[2]}) for quota in quotas for row in rows)
    if not metered:
        rows = await runner.rows(_PROBE)
    if not rows:
        raise ClickHouseError(0, "The caller's settings hide the result of a side query.")
    user, database, roles, zone, changed = rows[0]
    settings = {name: value for name, value in changed if not _INERT.fullmatch(name)} | dict(sent)
    settings.pop("database", None)
    meaning = (identity, user, database, frozenset(roles), zone, frozenset(settings.items()))
    return Caller(user, database, frozenset(roles), zone, settings, meaning, metered)


async def may_read(tables: Iterable[TableName], runner: ProbeRunner) -> bool:
    """Whether the caller may read all the tables. ClickHouse checks the password as well."""
    return await _has_grants([f"SELECT ON {table.sql}" for table in dict.fromkeys(tables)], runner)


def named_columns(table: HybridTable, text: str) -> list[str]:
    """The columns that the text or a segment's predicate may name. Empty if it may read more."""
    if _READS_UNNAMED.search(_COUNT_ALL.sub("", text)):
        return []
    try:
        names = columns_in("\n".join([text, *(segment.where for segment in table.segments)]))
    except SqlError:
        return []
    return [c.name for c in table.columns if c.name in names or c.name.split(".")[0] in names]


async def _has_grants(grants: Sequence[str], runner: ProbeRunner) -> bool:
    try:
        return await runner.is_granted(", ".join(grants))
    except ClickHouseError:
        return False
