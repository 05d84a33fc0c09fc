"""Who is asking: the account, its settings and its rights, as ClickHouse reports them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from cachetools import TTLCache

from hybridproxy.clickhouse import ClickHouseError
from hybridproxy.model import HybridTable, TableName
from hybridproxy.server.call import Call
from hybridproxy.server.routing.asking import Asker

REMEMBERED_FOR = 5  # seconds; a session can change at any moment, so it is asked every time

_PROBE = (
    "SELECT currentUser(), currentDatabase(), enabledRoles(), serverTimezone(), "
    "(SELECT groupArray([name, value]) FROM system.settings WHERE changed)"
)
# These change how a result travels or is logged, never its rows.
_INERT = re.compile(
    r"param_.*|query_id|session_(id|timeout|check)|close_session|quota_key|(de)?compress(ion)?"
    r"|log_comment|(default_|output_)?format|buffer_size|wait_end_of_query|stacktrace|readonly"
    r"|http_.*|enable_http_compression|client_protocol_version"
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
        self._callers: TTLCache[Hashable, Caller] = TTLCache(4096, REMEMBERED_FOR)
        self._rights: TTLCache[Hashable, bool] = TTLCache(4096, REMEMBERED_FOR)

    def forget(self) -> None:
        self._callers.clear()
        self._rights.clear()

    async def identify(self, call: Call, asker: Asker) -> Caller:
        """Raises ClickHouseError, for a wrong password among other things."""
        sent = {name: value for name, value in call.params.items() if not _INERT.fullmatch(name)}
        key = (call.identity, call.replica, frozenset(sent.items()))
        if not asker.in_session and (known := self._callers.get(key)):
            return known
        rows = await asker.rows(_PROBE)
        if not rows:
            raise ClickHouseError(0, "The caller's settings hide the answer to a side query.")
        user, database, roles, zone, changed = rows[0]
        settings = {name: value for name, value in changed if not _INERT.fullmatch(name)} | sent
        settings.pop("database", None)
        meaning = (
            call.identity,
            user,
            database,
            frozenset(roles),
            zone,
            frozenset(settings.items()),
        )
        caller = Caller(user, database, frozenset(roles), zone, settings, meaning)
        if not asker.in_session:
            self._callers[key] = caller
        return caller

    async def may_read_segments(self, caller: Caller, table: HybridTable, asker: Asker) -> bool:
        """Whether the rewrite shows nothing that the hybrid name would hide from this caller."""
        key = (caller.user, caller.roles, table.name, table.revision)
        if (known := self._rights.get(key)) is None:
            relations = [segment.relation for segment in table.segments if not segment.missing]
            known = self._rights[key] = await may_read([table.name, *relations], asker)
        return known


async def may_read(tables: Iterable[TableName], asker: Asker) -> bool:
    """ClickHouse checks the password as well."""
    grants = ", ".join(f"SELECT ON {table.sql}" for table in dict.fromkeys(tables))
    try:
        return await asker.is_true(f"CHECK GRANT {grants}")
    except ClickHouseError:
        return False
