"""Verify some ranges of one hot table against the lake, and free them in the way that fits each."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace

from hybridproxy.errors import HybridError, command_line
from hybridproxy.ledger.assess import Findings
from hybridproxy.ledger.folding import with_exported_parts
from hybridproxy.ledger.lake_events import DiskFreed, TrimmingStarted
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.trims import has_grown
from hybridproxy.mover.move.late_rows import carry, free_to_carry
from hybridproxy.mover.ranges.answers import decide
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.trim.by_offset import delete_up_to_offsets
from hybridproxy.mover.trim.folding import delete_exported_parts
from hybridproxy.mover.trim.merges import holding_merges
from hybridproxy.mover.trim.outcome import TrimOutcome
from hybridproxy.mover.trim.parts import PartRemover
from hybridproxy.mover.trim.read_back import ReadBack
from hybridproxy.mover.trim.sealing import seal, unsealed
from hybridproxy.mover.trim.session import Confirm, TrimSession
from hybridproxy.mover.trim.straddling import delete_from_parts
from hybridproxy.mover.trim.verify import Verified, Verifier
from hybridproxy.tables.ddl.objects import Object

_ATTEMPTS = 4

# Frees what it can of some ranges, and gives those that are worth another attempt.
_Attempt = Callable[[set[str], bool], Awaitable[set[str]]]


@dataclass
class Freeing:
    """One step of a trim."""

    session: TrimSession
    outcome: TrimOutcome
    ranges: Sequence[HotRange]
    straddling: Collection[str]  # the ranges whose partitions also hold hot rows

    def __post_init__(self) -> None:
        self.run, self.pair = self.session.run, self.session.pair
        self.verifier = Verifier(self.pair, self.session.servers, ReadBack(self.pair, self.ranges))

    @property
    def holds_merges(self) -> bool:
        return self.pair.source.merging.adds and self.pair.source.trims_by_offset

    async def free(self) -> None:
        if self.holds_merges:
            async with holding_merges(self.pair, self.session.servers, self.run.progress):
                await self._repeat(self._free_folding)
        else:
            await self._repeat(self._free_unfolded)
        self.run.progress.advance(sum(one.rows for one in self.ranges))

    async def forecast(self) -> None:
        """Count what `free` would free."""
        names = {one.id for one in self.ranges}
        if self.holds_merges:
            found = await self._review_folding(names)
            names -= {conflict.range.id for conflict in found.conflicts}
            verified = await self.verifier.in_lake([r for r in self.ranges if r.id in names])
        else:
            verified = await self._verify_by_offset(names, is_retry=False)
            names -= self._count(verified, verified.rows.keys())
            verified = await self.verifier.by_parts(names) if names else Verified()
        self._count(verified, verified.rows.keys())

    async def _repeat(self, attempt: _Attempt) -> None:
        pending = {one.id for one in self.ranges}
        for number in range(_ATTEMPTS):
            await asyncio.sleep(number)
            # A queued mutation would go with the parts, unseen.
            await self.pair.row_changes(self.ranges).wait(self.run.progress.note)
            if not (pending := await attempt(pending, number > 0)):
                return
        why = "inserts or merges keep changing its parts."
        self.outcome.kept |= dict.fromkeys(sorted(pending), why)

    async def _free_unfolded(self, names: set[str], is_retry: bool) -> set[str]:
        await self._seal(names)
        verified = await self._verify_by_offset(names, is_retry)
        freed: set[str] = set()
        if verified.rows:
            async with self._confirming():
                freed = await delete_up_to_offsets(self.session, verified.rows)
        names = names - self._count(verified, freed)
        return await self._free_by_parts(names) if names else names

    async def _seal(self, names: Collection[str]) -> None:
        if self.pair.source.has_offsets:
            await seal(self.pair, self.session.servers, names, self.run.progress)

    async def _verify_by_offset(self, names: set[str], is_retry: bool) -> Verified:
        """Of the ranges whose parts hold other rows too. Dropping whole parts costs less.

        On a Replicated table it is of all, since a mutation reaches every replica by itself.
        """
        if not self.pair.source.has_offsets:
            return Verified()
        records, ranges = self.pair.ledger.ranges, []
        for one in await (await self.pair.comparison()).ranges(names):
            record = records.get(one.id)
            if not record or not record.offsets:
                continue
            is_mixed = is_retry or one.id in self.straddling or has_grown(one, record)
            if is_mixed or self.pair.source.replicated:
                ranges.append(one)
        return await self.verifier.up_to_offsets(ranges) if ranges else Verified()

    async def _free_by_parts(self, names: set[str]) -> set[str]:
        verified = await self.verifier.by_parts(names)
        freed: set[str] = set()
        if verified.rows:
            async with self._confirming() as confirm:
                if verified.whole:
                    freed |= await PartRemover(self.session).detach(verified.whole, confirm)
                freed |= await delete_from_parts(self.session, verified.straddling, confirm)
        return await self._with_cold_rows(names - self._count(verified, freed))

    async def _free_folding(self, names: set[str], _is_retry: bool) -> set[str]:
        """Make the lake hold what the present parts merge into, and delete those parts' rows."""
        pair, records = self.pair, self.pair.ledger.ranges
        await self._seal(names)
        found = await self._review_folding(names)
        names = names - {conflict.range.id for conflict in found.conflicts}
        if needs := free_to_carry(pair, found.needs):
            await carry(self.run, pair, needs)
            await self.run.follow()
        sealed = names - await unsealed(pair, self.session.servers, names)
        exported = set(await decide(pair, with_exported_parts(pair.ledger, sealed)))
        verified = await self.verifier.in_lake(
            [
                replace(one, offsets=records[one.id].offsets, rows=records[one.id].rows)
                for one in self.ranges
                if one.id in exported
            ]
        )
        freed: set[str] = set()
        if verified.rows:
            async with self._confirming():
                freed = await delete_exported_parts(self.session, verified.rows)
        names -= self._count(verified, freed)
        left = await self._with_cold_rows(names)
        why = "later rows may have cancelled all its rows. See: "
        why += command_line("resolve", pair.definition.name)
        self.outcome.kept |= {name: why for name in sorted(names - left) if name in records}
        return left

    async def _review_folding(self, names: Collection[str]) -> Findings:
        found = await review(self.pair, names)
        self.outcome.kept |= await self.verifier.reasons(found.conflicts)
        return found

    async def _with_cold_rows(self, names: set[str]) -> set[str]:
        if not names:
            return names
        return {one.id for one in await (await self.pair.comparison()).ranges(names)}

    def _count(self, verified: Verified, freed: Collection[str]) -> set[str]:
        """Add to the outcome, and give the ranges that need no further attempt."""
        assert self.pair.lake
        outcome, size = self.outcome, sum(verified.sizes[name] for name in freed)
        outcome.partitions += sorted(freed)
        outcome.rows += sum(verified.rows[name] for name in freed)
        outcome.size += size
        outcome.late_rows += sum(verified.late_rows.get(name, 0) for name in freed)
        outcome.kept |= verified.kept
        self.pair.lake.ledger.apply(DiskFreed(size))
        return {*freed, *verified.kept}

    @contextlib.asynccontextmanager
    async def _confirming(self) -> AsyncIterator[Confirm]:
        """No watermark changes within it. It gives a last check that the rows are still cold."""
        pair = self.pair
        assert pair.lake
        async with pair.deployment.lock(pair.definition.name, "watermarks", wait=600) as lock:

            async def confirm() -> None:
                await self._check_still_cold()
                lock.check()

            await confirm()
            self.run.note_watermarks()
            pair.lake.ledger.apply(TrimmingStarted())
            yield confirm

    async def _check_still_cold(self) -> None:
        deployment, definition = self.pair.deployment, self.pair.definition
        # Whoever committed the verified rows may have died before the readers were told.
        await self.run.follow()
        if self.run.definition.changed_at != definition.changed_at:
            raise HybridError(f"{definition.name} was changed during the trim. Trim again.")
        if lagging := await deployment.lagging(definition.name) or await self._with_other_view():
            raise HybridError(
                f"{lagging[0]} is down or serves an older definition of {definition.name}, so it "
                "may still read the hot rows. Trim again when it has caught up."
            )

    async def _with_other_view(self) -> list[str]:
        """Another proxy may have published on a server that we reach only through the cluster."""
        definition, found = self.pair.definition, []
        view = f"SELECT comment FROM system.tables WHERE {definition.view.condition()}"
        for server in self.session.servers:
            if not server.url:  # `lagging` has asked it
                continue
            for [comment] in await server.rows(view):
                other = Object(definition.view, "View", comment, 0).definition
                if other and other.layout() != definition.layout():
                    found.append(server.name)
        return found
