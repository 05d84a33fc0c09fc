"""Send a trim's statements so that none takes effect once another mover has taken over."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import Event, TrimBegun, TrimSessionOpened
from hybridproxy.ledger.state import RangeRecord, Trim
from hybridproxy.model import digest
from hybridproxy.mover.damage import DamagedFilesError, naming_damage
from hybridproxy.mover.mutation import OWN_SETTINGS, on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim.read_back import holds_recorded
from hybridproxy.mover.trim.readers import wait_for_queries

_T = TypeVar("_T")
_SESSION_SECONDS = 20

# Raises unless the rows are still cold, and this mover still has its turn.
Confirm = Callable[[], Awaitable[None]]


@dataclass
class TrimSession:
    """Every statement runs in a session that the ledger names. The next mover closes it, and it
    expires by itself, so nothing that a paused or killed mover has sent takes effect afterwards."""

    run: MoverRun
    pair: TierPair
    servers: Sequence[Server]
    _id: str = ""

    async def begin(self, trim: Trim) -> None:
        self.pair.ledger.apply(TrimBegun(trim))
        await self.take_charge()

    async def take_charge(self) -> None:
        """Commit the ledger with a new session, and close the earlier ones."""
        lake, trim = self.pair.lake, self.pair.ledger.trim
        assert lake and trim
        earlier, self._id = list(trim.sessions), f"hybridproxy-{secrets.token_hex(8)}"
        await in_thread(lake.begin)
        await on_each(self.servers, lambda s: s.execute("SELECT 1", self._settings(s, check=False)))
        await self.commit(TrimSessionOpened(self._id))
        await on_each(self.servers, lambda server: _close(server, earlier))

    async def commit(self, *events: Event) -> None:
        assert self.pair.lake
        self.pair.ledger.apply(*events)
        await in_thread(self.pair.lake.save)

    async def announce(self) -> None:
        """Views that show late rows must know that the trim's ranges are about to lose rows."""
        if self.run.definition.late_rows:
            await self.keeping_alive(self._outlast_earlier_views())

    async def _outlast_earlier_views(self) -> None:
        """A query of those reads the hot table several times, and must see no part go between."""
        if self.pair.source.merging.adds:  # they serve a range with late rows from there alone
            await self.run.let_proxies_follow()
        else:
            await self.run.follow()
        await wait_for_queries(self.pair, await self.pair.clickhouse.clock(), self.run.progress)

    async def is_in_lake(self, records: Mapping[str, RangeRecord]) -> bool:
        """Whether the rows of these records read back."""
        try:
            async with naming_damage(self.pair):
                return await self.keeping_alive(holds_recorded(self.pair, records))
        except DamagedFilesError as error:
            self.run.progress.note(f"Warning: {error}")
            return False

    async def alter(self, server: Server, commands: str) -> None:
        """Without commands, it only keeps the session alive."""
        statement = f"ALTER TABLE {self.pair.source.local.sql} {commands}"
        settings = self._settings(server, check=True)
        try:
            await server.execute(statement if commands else "SELECT 1", settings)
        except ClickHouseError as error:
            if error.cause != Code.SESSION_NOT_FOUND:
                raise
            raise HybridError(
                f"{server.name} has restarted, or this trim was held up for too long, so it stops. "
                "Nothing is lost. Run it again."
            ) from None

    async def alter_each(self, commands: Mapping[str, str]) -> list[Server]:
        """Send each server the commands under its name, and give the servers that had some."""
        await self.on_each(lambda server: self.alter(server, commands.get(server.name, "")))
        return [server for server in self.servers if commands.get(server.name)]

    async def on_each(self, work: Callable[[Server], Awaitable[None]]) -> None:
        """A server that has done its share keeps its session for as long as the others need."""
        idle: list[Server] = []

        async def then_idle(server: Server) -> None:
            await work(server)
            idle.append(server)

        await self._keeping_alive(on_each(self.servers, then_idle), idle)

    async def keeping_alive(self, work: Awaitable[_T]) -> _T:
        """Await work that sends nothing in the session."""
        return await self._keeping_alive(work, self.servers)

    async def _keeping_alive(self, work: Awaitable[_T], idle: Sequence[Server]) -> _T:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_SESSION_SECONDS / 4))[0]:
                await asyncio.gather(*(self.alter(s, "") for s in idle), return_exceptions=True)
            return task.result()
        finally:
            task.cancel()

    def _settings(self, server: Server, *, check: bool) -> dict[str, str]:
        return {
            **OWN_SETTINGS,
            "session_id": session_on(server.name, self._id),
            "session_timeout": str(_SESSION_SECONDS),
            "session_check": str(int(check)),
            "allow_drop_detached": "1",
            "alter_sync": "2",
            # One statement may name every part of thousands of partitions.
            "max_ast_elements": str(2**24),
            "max_expanded_ast_elements": str(2**24),
        }


def session_on(server: str, session: str) -> str:
    """Each has its own, so that a load balancer cannot hand one's statement to another."""
    return f"{session}-{digest(server)}"


async def _close(server: Server, sessions: Iterable[str]) -> None:
    for session in sessions:
        settings = {"session_id": session_on(server.name, session), "close_session": "1"}
        await server.execute("SELECT 1", settings)
