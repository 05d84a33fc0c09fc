"""A scratch table: temporary, in a session of the mover's own.

So no grant on a database covers it, no materialized view is attached to it, and no replica hears of
it. After a kill it goes with the session: at once when the next command ends that, or by itself.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from clickhouse_connect.driver.external import ExternalData

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.sessions import in_turn
from hybridproxy.clickhouse.settings import EXACT, WRITING
from hybridproxy.errors import HybridError

_IDLE_SECONDS = 60  # after which ClickHouse ends the session
_LOCKED_SECONDS = 30
_CREATE = {
    **WRITING,
    "flatten_nested": "0",
    "data_type_default_nullable": "0",
    "max_ast_elements": str(2**22),
}
# The hot table may have been made with any of these. Their names differ by release.
_PERMISSIONS = (
    "SELECT name FROM system.settings WHERE value = '0' AND NOT is_obsolete AND NOT readonly "
    "AND match(name, '^allow_suspicious_|^(allow_experimental|enable)_.*_type$')"
)
# For any INSERT of cold rows into a table that is made like the hot one.
LOADING = {
    **WRITING,
    "insert_allow_materialized_columns": "1",
    "insert_deduplicate": "0",
    "min_insert_block_size_bytes": str(2**26),
    "use_structure_from_insertion_table_in_table_functions": "0",
}


class Session(ClickHouse):
    """Sends each statement in the session of one run. That takes one statement at a time."""

    def __init__(self, connection: ClickHouse, run: str) -> None:
        super().__init__(connection.url, connection.user)
        self._connection = connection
        self._session = {"session_id": f"hybridproxy-{run}", "session_timeout": str(_IDLE_SECONDS)}

    @contextlib.asynccontextmanager
    async def stream(
        self,
        statement: str,
        settings: Mapping[str, str] | None = None,
        tables: ExternalData | None = None,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        settings = {**(settings or {}), **self._session}
        async with contextlib.AsyncExitStack() as stack:
            yield await in_turn(
                lambda: stack.enter_async_context(
                    self._connection.stream(statement, settings, tables)
                ),
                _LOCKED_SECONDS,
            )

    async def end(self) -> None:
        """Drop its tables. If a statement keeps it busy, it ends by itself after that one."""
        try:
            await self.execute("SELECT 1", {**EXACT, "close_session": "1"})
        except ClickHouseError as error:
            if error.code != Code.SESSION_IS_LOCKED:
                raise


@dataclass(frozen=True)
class Scratch:
    session: Session  # the only way to reach it
    name: str

    @property
    def rows(self) -> str:
        """FROM and WHERE."""
        return f"FROM {self.name} WHERE 1"

    async def load(self, names: str, select: str) -> None:
        await self.session.execute(f"INSERT INTO {self.name} ({names}) {select}", LOADING)

    async def alter(self, command: str, further: Mapping[str, str] = {}) -> None:
        """Run what follows the table's name in an ALTER TABLE, and wait for its mutation."""
        settings = {**WRITING, **further, "mutations_sync": "1", "alter_sync": "1"}
        await self.session.execute(f"ALTER TABLE {self.name} {command}", settings)

    async def merge(self) -> None:
        await self.session.execute(f"OPTIMIZE TABLE {self.name} FINAL", WRITING)


@contextlib.asynccontextmanager
async def scratch_table(session: Session, definition: str) -> AsyncIterator[Scratch]:
    """`definition` is what follows the name in CREATE TABLE."""
    # Should the session be lost, a name that exists nowhere else makes the next statement fail.
    scratch = Scratch(session, f"_hp_scratch_{secrets.token_hex(8)}")
    permissions = {name: "1" for [name] in await session.rows(_PERMISSIONS, EXACT)}
    create = f"CREATE TEMPORARY TABLE {scratch.name} {definition}"
    await session.execute(create, {**_CREATE, **permissions})
    drop = f"DROP TEMPORARY TABLE IF EXISTS {scratch.name}"
    try:
        yield scratch
    except Exception:  # not when it is cancelled, since its statement may then run on
        with contextlib.suppress(HybridError):
            await session.execute(drop, WRITING)
        raise
    await session.execute(drop, WRITING)
