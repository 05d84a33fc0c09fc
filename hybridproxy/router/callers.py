"""Who is asking: the account, its settings and its rights, as ClickHouse reports them."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.model import HybridTable, TableName
from hybridproxy.router.probe_runner import ProbeRunner
from hybridproxy.router.recent import Recent
from hybridproxy.router.request import QueryRequest

REMEMBERED_FOR = 5  # seconds; a session can change at any moment, so it is asked every time

_PROBE = (
    "SELECT currentUser(), currentDatabase(), enabledRoles(), serverTimezone(), "
    "groupArray([name, value]) FROM system.settings WHERE changed"
)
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


class Callers:
    def __init__(self) -> None:
        self._callers: Recent[Caller] = Recent(REMEMBERED_FOR)
        self._rights: Recent[bool] = Recent(REMEMBERED_FOR)

    def forget(self) -> None:
        self._callers.forget()
        self._rights.forget()

    async def identify(self, request: QueryRequest, runner: ProbeRunner) -> Caller:
        """Raises ClickHouseError, for a wrong password among other things."""
        sent = {n: value for n, value in request.settings.items() if not _INERT.fullmatch(n)}
        probe = functools.partial(_probe, request.identity, sent, runner)
        key = (request.identity, request.replica, request.database, frozenset(sent.items()))
        return await (probe() if request.in_session else self._callers.get(key, probe))

    async def may_read_segments(
        self, caller: Caller, table: HybridTable, runner: ProbeRunner
    ) -> bool:
        """Whether the rewrite shows nothing that the hybrid name would hide from this caller."""
        relations = [segment.relation for segment in table.segments if not segment.missing]
        return await self._rights.get(
            (caller.user, caller.roles, table.name, table.revision),
            functools.partial(may_read, [table.name, *relations], runner),
            renew=not runner.in_session,
        )


async def _probe(identity: str, sent: Mapping[str, str], runner: ProbeRunner) -> Caller:
    rows = await runner.rows(_PROBE)
    if not rows:
        raise ClickHouseError(0, "The caller's settings hide the result of a side query.")
    user, database, roles, zone, changed = rows[0]
    settings = {name: value for name, value in changed if not _INERT.fullmatch(name)} | dict(sent)
    settings.pop("database", None)
    meaning = (identity, user, database, frozenset(roles), zone, frozenset(settings.items()))
    return Caller(user, database, frozenset(roles), zone, settings, meaning)


async def may_read(tables: Iterable[TableName], runner: ProbeRunner) -> bool:
    """ClickHouse checks the password as well."""
    grants = ", ".join(f"SELECT ON {table.sql}" for table in dict.fromkeys(tables))
    try:
        return await runner.is_true(f"CHECK GRANT {grants}")
    except ClickHouseError:
        return False
