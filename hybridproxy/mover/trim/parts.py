"""Take verified parts out of a hot table: all of a partition's on every server, or none.

A part never changes, so one that was verified by name can hold no late row and no hot row.
Parts are detached first, which can be undone. One commit of the ledger then makes it final.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.events import (
    TrimBegun,
    TrimEnded,
    TrimMadeFinal,
    TrimRevoked,
    TrimSessionOpened,
)
from hybridproxy.ledger.ranges import HotRange, place
from hybridproxy.ledger.state import PartRows, RangeRecord, Trim
from hybridproxy.ledger.trims import Aftermath, after_trim_by_offset, after_trim_of_parts
from hybridproxy.mover.damage import DamagedFilesError, naming_damage
from hybridproxy.mover.mutation import (
    OWN_SETTINGS,
    OwnMutation,
    leaders,
    on_each,
    one_per_shard,
    wait_for_mutations,
)
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.trim import by_offset
from hybridproxy.mover.trim.read_back import holds_recorded
from hybridproxy.mover.trim.straddling import commands, part_rows, shard_fences
from hybridproxy.sql.quote import literal

_T = TypeVar("_T")
_SESSION_SECONDS = 20
# A merge has taken the part, or a lightweight update has patched it.
_CHANGED = (Code.NO_SUCH_DATA_PART, Code.PART_IS_TEMPORARILY_LOCKED, Code.SUPPORT_IS_DISABLED)


class Part(NamedTuple):
    partition: str
    first_block: int
    last_block: int
    name: str
    rows: int = 0
    size: int = 0


@dataclass
class PartRemover:
    """Every statement runs in a session that the ledger names. The next mover closes it, and it
    expires by itself, so nothing that a paused or killed mover has sent takes effect afterwards."""

    run: MoverRun
    pair: TierPair
    lake: IcebergTable
    servers: Sequence[Server]
    _session: str = ""

    async def active(self) -> dict[str, list[Part]]:
        """By server, in block order."""
        listed = [self._list(server, "parts", "rows", "active AND rows") for server in self.servers]
        return dict(zip((n.name for n in self.servers), await asyncio.gather(*listed), strict=True))

    async def detach(
        self,
        ranges: Mapping[str, Mapping[str, Sequence[Part]]],
        confirm: Callable[[], Awaitable[None]],
    ) -> set[str]:
        """Drop the parts, by server, of each range that no merge has touched, and return those
        ranges. `confirm` has the last word before it is final."""
        names = {
            name: {part.name for each in parts.values() for part in each}
            for name, parts in ranges.items()
        }
        everywhere = sorted(set().union(*names.values()))
        await self._check_names_are_free(everywhere)
        trim = Trim(parts=everywhere, ranges=sorted(ranges))
        self.pair.ledger.apply(TrimBegun(trim))
        await self._take_charge(trim)
        freed = set()
        try:
            await self._announce()
            for name in sorted(ranges):
                if await self._detach(ranges[name]):
                    freed.add(name)
                else:
                    await self._put_back(names[name])
            await confirm()
        except HybridError:
            await asyncio.gather(self.settle(), return_exceptions=True)  # or else the next run does
            raise
        detached = sorted(part for name in freed for part in names[name])
        offsets = {name: self._offsets_of(ranges[name]) for name in freed}
        self.pair.ledger.apply(TrimMadeFinal(detached, offsets, self.pair.source.merging.adds))
        await self._take_charge(trim)
        await self._conclude(trim)
        return freed

    def _offsets_of(self, parts: Mapping[str, Sequence[Part]]) -> dict[str, int]:
        """As one server of each shard numbers them. The parts are in block order."""
        return {
            place(server.shard, part.partition): part.last_block
            for server in one_per_shard(self.servers)
            for part in parts[server.name]
        }

    async def mutate(
        self, parts: list[PartRows], confirm: Callable[[], Awaitable[None]]
    ) -> set[str]:
        """Delete the cold rows of these parts, and return the ranges that have none left."""
        await confirm()
        ranges = sorted({part.range for part in parts})
        trim = Trim(ranges=ranges, where=self.pair.cold_predicate, mutated=parts)
        self.pair.ledger.apply(TrimBegun(trim))
        await self._take_charge(trim)
        await self._announce()
        return await self._finish_mutation(trim, interrupted=False)

    async def delete_up_to_offsets(
        self, ranges: Sequence[HotRange], confirm: Callable[[], Awaitable[None]]
    ) -> set[str]:
        """Delete the ranges' recorded rows, and return the ranges that have none of them left."""
        await confirm()
        names = sorted(one.id for one in ranges)
        trim = Trim(ranges=names, where=self.pair.cold_predicate, by_offset=True)
        self.pair.ledger.apply(TrimBegun(trim))
        await self._take_charge(trim)
        await self._announce()
        mutation = OwnMutation(self.pair.source, self.servers, self.run.progress)
        deletes = {s.name: by_offset.commands(trim, ranges, s, mutation) for s in self.servers}
        await self._on_each(lambda server: self._execute(server, deletes[server.name]))
        await mutation.wait([server for server in self.servers if deletes[server.name]])
        return await self._conclude_by_offset(trim)

    async def _conclude_by_offset(self, trim: Trim) -> set[str]:
        judging = after_trim_by_offset(self.pair.ledger, self.pair.circumstances, trim)
        return await self._end_mutation(await decide(self.pair, judging))

    async def _end_mutation(self, aftermath: Aftermath) -> set[str]:
        """Record what it has left, and give the ranges that it freed."""
        self.pair.ledger.apply(*aftermath.events, TrimEnded())
        await in_thread(self.lake.save)
        return aftermath.freed

    async def settle(self) -> None:
        """Undo the trim that the ledger says is under way, or finish it if it has gone too far.

        It is finished only if the lake still has the rows, since any time may have passed.
        """
        if not (trim := self.pair.ledger.trim):
            return
        await self._take_charge(trim)
        if trim.by_offset:  # nothing is sent again: the next trim verifies what is left
            await wait_for_mutations(self.pair.source, self.servers, self.run.progress)
            await self._conclude_by_offset(trim)
            return
        if trim.mutated:
            await self._finish_mutation(trim, interrupted=True)
            return
        if trim.final and not await self._is_in_lake(self.pair.ledger.freed_records()):
            await self._revoke()
        await self._conclude(trim)

    async def _conclude(self, trim: Trim) -> None:
        if trim.final:
            await self._on_each(lambda server: self._drop_detached(server, trim.parts))
        else:
            await self._put_back(trim.parts)
        self.pair.ledger.apply(TrimEnded())
        await in_thread(self.lake.save)

    async def _is_in_lake(self, records: Mapping[str, RangeRecord]) -> bool:
        try:
            async with naming_damage(self.pair):
                reading = holds_recorded(self.pair, records)
                return await self._keeping_alive(reading, self.servers)
        except DamagedFilesError as error:
            self.run.progress.note(f"Warning: {error}")
            return False

    async def _revoke(self) -> None:
        """Have the parts that are still detached attached again, with their records."""
        self.run.progress.note("The lake's copy does not read back, so that trim is undone.")
        self.pair.ledger.apply(TrimRevoked())
        await in_thread(self.lake.save)
        await self._announce()

    async def _may_resume(self, trim: Trim) -> bool:
        records = self.pair.ledger.ranges
        return await self._is_in_lake({n: records[n] for n in trim.ranges if n in records})

    async def _finish_mutation(self, trim: Trim, *, interrupted: bool) -> set[str]:
        source = self.pair.source
        is_cold = trim.where == self.pair.cold_predicate
        if is_cold and (not interrupted or await self._may_resume(trim)):
            active = await self.active()
            mutation = OwnMutation(source, self.servers, self.run.progress)
            fences, deletes = await shard_fences(source, self.servers), {}
            for leader in leaders(source, self.servers):
                names = [part.name for part in active[leader.name]]
                fence = fences.get(leader.shard, "")
                deletes[leader.name] = commands(trim, leader, names, mutation, fence)
            await self._on_each(lambda server: self._execute(server, deletes.get(server.name, "")))
            await mutation.wait([server for server in self.servers if deletes.get(server.name)])
        if interrupted:  # the mutation that the earlier mover sent may still be at work
            await wait_for_mutations(source, self.servers, self.run.progress)
        pair = self.pair
        left = await part_rows(pair, self.servers, trim.where, trim.ranges, hashed=True)
        counted = {server.name: server.shard for server in one_per_shard(self.servers)}
        aftermath = after_trim_of_parts(
            pair.ledger, pair.circumstances, trim, left, counted, interrupted=interrupted
        )
        return await self._end_mutation(aftermath)

    async def _announce(self) -> None:
        """Views that show late rows must know that these ranges are about to lose rows."""
        if self.pair.source.merging.adds:
            await self._keeping_alive(self.run.let_proxies_follow(), self.servers)
        elif self.run.definition.late_rows:
            await self.run.follow()

    async def _take_charge(self, trim: Trim) -> None:
        earlier, self._session = list(trim.sessions), f"hybridproxy-{secrets.token_hex(8)}"
        await in_thread(self.lake.begin)
        await on_each(self.servers, lambda s: s.execute("SELECT 1", self._settings(check=False)))
        self.pair.ledger.apply(TrimSessionOpened(self._session))
        await in_thread(self.lake.save)
        await on_each(self.servers, lambda server: _close(server, earlier))

    async def _check_names_are_free(self, names: Collection[str]) -> None:
        for server in self.servers:
            if taken := await self._detached(server, names):
                raise HybridError(
                    f"{self.pair.source.local} on {server.name} has a detached part "
                    f"{taken[0].name}, which trim could mistake for its own. Attach or drop it."
                )

    async def _detach(self, parts: Mapping[str, Sequence[Part]]) -> bool:
        def detach(server: Server) -> Awaitable[None]:
            mine = parts[server.name] if self._leads(server) else []
            return self._alter(server, "DETACH PART", mine)

        try:
            await self._on_each(detach)
        except ClickHouseError as error:
            if error.cause in _CHANGED:
                return False
            raise
        return True

    async def _put_back(self, names: Collection[str]) -> None:
        active = await self.active()

        def attach(server: Server, detached: list[Part]) -> Awaitable[None]:
            # A server that dies in mid-DETACH keeps the part and the copy. Parts are detached in
            # block order, so no other part can span the blocks of one that did go.
            gone = [part for part in detached if not _spanned(part, active[server.name])]
            return self._alter(server, "ATTACH PART", gone if self._leads(server) else [])

        async def restore(server: Server) -> None:
            await attach(server, await self._detached(server, names))

        await self._on_each(restore)
        await self._on_each(lambda server: self._drop_detached(server, names))

    async def _drop_detached(self, server: Server, names: Collection[str]) -> None:
        await self._alter(server, "DROP DETACHED PART", await self._detached(server, names))

    def _leads(self, server: Server) -> bool:
        return server in leaders(self.pair.source, self.servers)

    async def _alter(self, server: Server, action: str, parts: Iterable[Part]) -> None:
        await self._execute(server, ", ".join(f"{action} {literal(part.name)}" for part in parts))

    async def _execute(self, server: Server, commands: str) -> None:
        statement = f"ALTER TABLE {self.pair.source.local.sql} {commands}"
        try:
            # With nothing to do, keep the session alive.
            await server.execute(statement if commands else "SELECT 1", self._settings(check=True))
        except ClickHouseError as error:
            if error.cause != Code.SESSION_NOT_FOUND:
                raise
            raise HybridError(
                f"{server.name} has restarted, or this trim was held up for too long, so it stops. "
                "Nothing is lost. Run it again."
            ) from None

    def _settings(self, *, check: bool) -> dict[str, str]:
        return {
            **OWN_SETTINGS,
            "session_id": self._session,
            "session_timeout": str(_SESSION_SECONDS),
            "session_check": str(int(check)),
            "allow_drop_detached": "1",
            "alter_sync": "2",
        }

    async def _detached(self, server: Server, names: Collection[str]) -> list[Part]:
        found = await self._list(server, "detached_parts", "0", "reason = ''")
        return [part for part in found if part.name in names]

    async def _list(self, server: Server, table: str, rows: str, where: str) -> list[Part]:
        found = await server.rows(
            "SELECT assumeNotNull(partition_id), name, "
            f"COLUMNS(min_block_number, max_block_number, bytes_on_disk) "
            f"APPLY assumeNotNull APPLY toString, toString({rows}) "
            f"FROM system.{table} WHERE {self.pair.source.local.condition('table')} AND {where}"
        )
        return sorted(
            Part(partition, int(first), int(last), name, int(count), int(size))
            for partition, name, first, last, size, count in found
        )

    async def _on_each(self, work: Callable[[Server], Awaitable[None]]) -> None:
        """A server that has done its share keeps its session for as long as the others need."""
        idle: list[Server] = []

        async def then_idle(server: Server) -> None:
            await work(server)
            idle.append(server)

        await self._keeping_alive(on_each(self.servers, then_idle), idle)

    async def _keeping_alive(self, work: Awaitable[_T], idle: Sequence[Server]) -> _T:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_SESSION_SECONDS / 4))[0]:
                await asyncio.gather(*(self._execute(s, "") for s in idle), return_exceptions=True)
            return task.result()
        finally:
            task.cancel()


def _spanned(part: Part, active: Iterable[Part]) -> bool:
    return any(
        other.partition == part.partition
        and other.first_block <= part.first_block
        and other.last_block >= part.last_block
        for other in active
    )


async def _close(server: Server, sessions: Iterable[str]) -> None:
    for session in sessions:
        await server.execute("SELECT 1", {"session_id": session, "close_session": "1"})
