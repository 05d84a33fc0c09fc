"""Take verified parts out of a hot table: all of a partition's on every server, or none.

A part never changes, so one that was verified by name can hold no late row and no hot row.
Parts are detached first, which can be undone. One commit of the ledger then makes it final.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hybridproxy.clickhouse.errors import ClickHouseError, Code
from hybridproxy.clickhouse.servers import Server
from hybridproxy.errors import HybridError
from hybridproxy.ledger.events import TrimEnded, TrimMadeFinal, TrimRevoked
from hybridproxy.ledger.ranges import place
from hybridproxy.ledger.state import Trim
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.mutation import leaders, one_per_shard
from hybridproxy.mover.trim.session import Confirm, TrimSession
from hybridproxy.sql.quote import literal

# A merge has taken the part, or a lightweight update has patched it.
_CHANGED = (Code.NO_SUCH_DATA_PART, Code.PART_IS_TEMPORARILY_LOCKED, Code.SUPPORT_IS_DISABLED)


class Part(NamedTuple):
    partition: str
    first_block: int
    last_block: int
    name: str
    rows: int = 0
    size: int = 0


Parts = Mapping[str, Sequence[Part]]  # by server, in block order


class ActiveParts:
    """Those of every server, at one moment."""

    def __init__(self, by_server: Parts) -> None:
        self.by_server = by_server
        self._in: defaultdict[tuple[str, str], list[Part]] = defaultdict(list)
        for server, parts in by_server.items():
            for part in parts:
                self._in[server, part.partition].append(part)

    @classmethod
    async def of(
        cls, source: HotTable, servers: Sequence[Server], with_empty: bool = False
    ) -> ActiveParts:
        where = "active" if with_empty else "active AND rows"
        listed = [_list(source, server, "parts", "rows", where) for server in servers]
        names = [server.name for server in servers]
        return cls(dict(zip(names, await asyncio.gather(*listed), strict=True)))

    def within(self, partitions: Collection[str]) -> Parts:
        return {
            server: [part for name in sorted(partitions) for part in self._in[server, name]]
            for server in self.by_server
        }

    def blocks(self, server: Server, partition: str) -> list[tuple[int, int]]:
        """The first and the last of each part."""
        return [(part.first_block, part.last_block) for part in self._in[server.name, partition]]

    def spans(self, server: Server, part: Part) -> bool:
        """Whether an active part has all the blocks of that one."""
        return any(
            other.first_block <= part.first_block and other.last_block >= part.last_block
            for other in self._in[server.name, part.partition]
        )


@dataclass
class PartRemover:
    session: TrimSession

    def __post_init__(self) -> None:
        self.pair, self.servers = self.session.pair, self.session.servers

    async def detach(self, ranges: Mapping[str, Parts], confirm: Confirm) -> set[str]:
        """Drop the parts of each range that no merge has touched, and return those ranges.

        `confirm` has the last word before it is final.
        """
        everywhere = _names(ranges.values())
        await self._check_names_are_free(everywhere)
        trim = Trim(parts=sorted(everywhere), ranges=sorted(ranges))
        await self.session.begin(trim)
        try:
            await self.session.announce()
            freed = await self._detach(ranges)
            detached = _names(ranges[name] for name in freed)
            if everywhere - detached:
                await self._put_back(everywhere - detached)
            await self.session.keeping_alive(confirm())
        except HybridError:
            # If this fails too, the next mover does it.
            await asyncio.gather(self.settle(trim), return_exceptions=True)
            raise
        offsets = {name: self._offsets_of(ranges[name]) for name in sorted(freed)}
        adds = self.pair.source.merging.adds
        self.pair.ledger.apply(TrimMadeFinal(sorted(detached), offsets, adds))
        await self.session.take_charge()
        await self._conclude(trim)
        return freed

    async def settle(self, trim: Trim) -> None:
        """Undo a trim that was cut short, or finish it if it is final.

        It is finished only if the lake still has the rows, since any time may have passed.
        """
        session = self.session
        await session.take_charge()
        if trim.final and not await session.is_in_lake(self.pair.ledger.freed_records()):
            session.run.progress.note("The lake's copy does not read back, so that trim is undone.")
            await session.commit(TrimRevoked())
            await session.announce()
        await self._conclude(trim)

    async def _conclude(self, trim: Trim) -> None:
        names = set(trim.parts)
        if trim.final:
            await self.session.on_each(lambda server: self._drop_detached(server, names))
        else:
            await self._put_back(names)
        await self.session.commit(TrimEnded())

    def _offsets_of(self, parts: Parts) -> dict[str, int]:
        """As one server of each shard numbers them."""
        return {
            place(server.shard, part.partition): part.last_block
            for server in one_per_shard(self.servers)
            for part in parts[server.name]
        }

    async def _check_names_are_free(self, names: set[str]) -> None:
        for server in self.servers:
            if taken := await self._detached(server, names):
                raise HybridError(
                    f"{self.pair.source.local} on {server.name} has a detached part "
                    f"{taken[0].name}, which trim could mistake for its own. Attach or drop it."
                )

    async def _detach(self, ranges: Mapping[str, Parts]) -> set[str]:
        """Gives the ranges all of whose parts are detached, on every server."""
        spoiled: set[str] = set()

        async def detach(server: Server) -> None:
            if self._leads(server):
                mine = {name: parts[server.name] for name, parts in ranges.items()}
                spoiled.update(await self._detach_on(server, mine))

        await self.session.on_each(detach)
        return ranges.keys() - spoiled

    async def _detach_on(self, server: Server, ranges: Mapping[str, Sequence[Part]]) -> set[str]:
        """One statement names all parts. It stops at one that has changed, and the next goes on
        after that part's range. Gives the ranges at which one has stopped."""
        waiting = [(name, part) for name, parts in ranges.items() for part in parts]
        spoiled: set[str] = set()
        while waiting:
            try:
                await self._alter(server, "DETACH PART", [part for _, part in waiting])
                break
            except ClickHouseError as error:
                if error.cause not in _CHANGED:
                    raise
            gone = await self._detached(server, {part.name for _, part in waiting})
            gone_names = {part.name for part in gone}
            waiting = [(name, part) for name, part in waiting if part.name not in gone_names]
            spoiled.update(name for name, _ in waiting[:1])
            waiting = [(name, part) for name, part in waiting if name not in spoiled]
        return spoiled

    async def _put_back(self, names: set[str]) -> None:
        active = await ActiveParts.of(self.pair.source, self.servers)

        async def attach(server: Server) -> None:
            # A server that dies in mid-DETACH keeps the part and the copy. Parts are detached in
            # block order, so no other part can span the blocks of one that did go.
            gone = [p for p in await self._detached(server, names) if not active.spans(server, p)]
            await self._alter(server, "ATTACH PART", gone if self._leads(server) else [])

        await self.session.on_each(attach)
        await self.session.on_each(lambda server: self._drop_detached(server, names))

    async def _drop_detached(self, server: Server, names: set[str]) -> None:
        await self._alter(server, "DROP DETACHED PART", await self._detached(server, names))

    def _leads(self, server: Server) -> bool:
        return server in leaders(self.pair.source, self.servers)

    async def _alter(self, server: Server, action: str, parts: Iterable[Part]) -> None:
        await self.session.alter(server, ", ".join(f"{action} {literal(p.name)}" for p in parts))

    async def _detached(self, server: Server, names: set[str]) -> list[Part]:
        found = await _list(self.pair.source, server, "detached_parts", "0", "reason = ''")
        return [part for part in found if part.name in names]


def _names(ranges: Iterable[Parts]) -> set[str]:
    return {part.name for parts in ranges for each in parts.values() for part in each}


async def _list(source: HotTable, server: Server, table: str, rows: str, where: str) -> list[Part]:
    found = await server.rows(
        "SELECT assumeNotNull(partition_id), name, "
        f"COLUMNS(min_block_number, max_block_number, bytes_on_disk) "
        f"APPLY assumeNotNull APPLY toString, toString({rows}) "
        f"FROM system.{table} WHERE {source.local.condition('table')} AND {where}"
    )
    return sorted(
        Part(partition, int(first), int(last), name, int(count), int(size))
        for partition, name, first, last, size, count in found
    )
