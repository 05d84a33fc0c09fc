"""Carry the hot rows that lie below the watermark over to Iceberg."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from hybridproxy.clickhouse import query_log
from hybridproxy.errors import HybridError, command_line
from hybridproxy.iceberg.storage import in_files
from hybridproxy.ledger.assess import Findings
from hybridproxy.ledger.events import LateRowsCarried, LateRowsMerged
from hybridproxy.ledger.ranges import KEYS_AT_ONCE, HotRange, Need
from hybridproxy.ledger.state import SourceLedger
from hybridproxy.model import Checksum
from hybridproxy.mover.move.export import meet
from hybridproxy.mover.mutation import on_each
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step
from hybridproxy.mover.ranges.records import review
from hybridproxy.mover.rewrite.like_hot import Purpose
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.transfer import Batch
from hybridproxy.tables.feeders import is_adjacent

_ROUNDS = 3


async def carry_late_rows(
    run: MoverRun, pair: TierPair, verified: Collection[str] = (), counted: Collection[str] = ()
) -> tuple[int, Findings]:
    """Gives the number of rows, and what was found in the last round."""
    # With offsets, one round carries all that had come. Later rows are for the next move.
    carried, rounds = 0, 1 if pair.source.trims_by_offset else _ROUNDS
    while True:
        run.progress.step("Looking for late rows")
        found = await review(pair, verified=verified, counted=counted)
        if found.with_twins:
            await _hear_the_log_out(run, pair)
            found = await review(pair, verified=verified, counted=counted)
        await merge_trimmed(run, pair)
        if not (needs := free_to_carry(pair, found.needs)) or not rounds:
            return carried, found
        carried += (rows := await carry(run, pair, needs))
        # New versions of old rows go over a limited number at a time.
        rounds -= rows < KEYS_AT_ONCE or not pair.source.merging.replaces


def free_to_carry(pair: TierPair, needs: Sequence[Need]) -> list[Need]:
    """Rows that merge wait while a warm table is handing their range over: they would change its
    mirror. Queries see them meanwhile."""
    if not pair.source.merging.mode or is_adjacent(pair.hot, pair.cold):
        return list(needs)
    waiting: set[str] = set()
    for other in _other_ledgers(pair):
        if other.ranges and other.partition_key != pair.ledger.partition_key:
            return []
        waiting |= other.ranges.keys()
    return [need for need in needs if need.range.id not in waiting]


def _other_ledgers(pair: TierPair) -> list[SourceLedger]:
    """Those of the other hot tables that feed the same lake."""
    if not pair.lake:
        return []
    return [each for each in pair.lake.ledger.sources.values() if each is not pair.ledger]


async def _hear_the_log_out(run: MoverRun, pair: TierPair) -> None:
    """The log is written some seconds late, and a restore must not slip through meanwhile."""
    async with pair.servers() as servers:
        await on_each(servers, query_log.until_written)
    await run.follow()


async def carry(run: MoverRun, pair: TierPair, needs: Sequence[Need]) -> int:
    transfer, rows = await run.transfer(pair), 0
    facts = pair.circumstances

    def note(need: Need, batch: Batch) -> None:
        nonlocal rows
        name = need.range.id
        added = batch.added.get(name, Checksum())
        rows += need.rows if need.action == "replace" else added.rows
        pair.ledger.apply(LateRowsCarried(name, need, added, batch.new_files, facts))

    total = sum(need.rows for need in needs)
    run.progress.step(f"Carrying late rows over to {transfer.lake.name}", total)
    await meet(transfer, needs, pair.cold_predicate, note)
    return rows


async def merge_trimmed(run: MoverRun, pair: TierPair) -> None:
    """Carried rows wait until they are trimmed: up to then their hot copies can still change."""
    for name in list(pair.ledger.unmerged):
        text = f"Merging the late rows of partition {name}"
        await run.take([Step(text, partial(_merge, run, pair, name))])


async def _merge(run: MoverRun, pair: TierPair, name: str) -> None:
    """Have ClickHouse merge a range's carried rows into the older ones of their keys."""
    merging, transfer = pair.source.merging, await run.transfer(pair)
    files = pair.ledger.unmerged[name]
    async with transfer.batch("1") as batch:
        if set(files) - (await batch.contents()).data.keys():
            raise HybridError(
                f"Another engine has rewritten late rows of partition {name} before they were "
                f"merged. See: {command_line('resolve', run.definition.name)}"
            )
        comparison, carried = batch.comparison, in_files(files)
        ranges, rows = [HotRange(name)], f"FROM {comparison.iceberg} WHERE"
        keys = f"{merging.key} IN (SELECT {merging.key} {rows} {carried})"
        touched = f"{comparison.holds(ranges)} AND {keys}"
        if theirs := [f for other in _other_ledgers(pair) for fs in other.file_lists() for f in fs]:
            touched += f" AND NOT {in_files(theirs)}"  # those rows are merged after their own trim
        async with transfer.scratch(Purpose.MERGE) as scratch:
            for older_first in (f"{touched} AND NOT {carried}", carried):
                await scratch.load(merging.names, f"SELECT {merging.names} {rows} {older_first}")
            await scratch.merge()
            await batch.add(merging.stored_rows(scratch.name, "1"), ranges, scratch)
        await batch.remove(touched)
        batch.note = partial(pair.ledger.apply, LateRowsMerged(name))
