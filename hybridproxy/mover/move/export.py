"""Give Iceberg what it needs of some ranges."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence

from hybridproxy.errors import HybridError
from hybridproxy.ledger.events import CopiesAdded
from hybridproxy.ledger.ranges import HotRange, Need
from hybridproxy.ledger.state import MAX_RANGES
from hybridproxy.model import Checksum
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.answers import served_key
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.transfer import Batch, Transfer
from hybridproxy.sql.quote import negated
from hybridproxy.tables.handover import mirrored

_BATCH_BYTES = 8 * 2**30  # as MergeTree stores them: the most that a kill makes us do again
_MAX_SMALL_BATCHES = 12
_SMALL_BATCH_BYTES = 2**27
_LANES = min(3, os.cpu_count() or 1)
_MAX_CARRIED_FILES = 32
_ATTEMPTS = 3

Note = Callable[[Need, Batch], None]


async def meet(transfer: Transfer, needs: Sequence[Need], where: str, note: Note) -> None:
    """Export what the ranges need. `note` updates the ledger for one need, just before its batch
    is committed."""
    # A replica that lacked an exported row would take that for a conflict.
    await transfer.pair.wait_for_replicas(transfer.progress.note)
    additions = _additions(transfer.pair, needs)

    async def lane() -> None:
        for group in additions:
            await _meet(transfer, group, where, note)

    lanes = [asyncio.create_task(lane()) for _ in range(_LANES)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for task in lanes:
            task.cancel()
        await asyncio.wait(lanes)
    for need in needs:  # one at a time: two ranges may share a file
        if need.action in ("replace", "upsert"):
            await _meet(transfer, [need], where, note)


def _additions(pair: TierPair, needs: Sequence[Need]) -> Iterator[list[Need]]:
    """The needs that only add rows, in batches. Files that a record is going to name hold one
    range alone, and so do those of rows that are told from the lake's by their contents."""
    copies, appended = [], []
    for need in needs:
        if need.action == "copy" and not need.record.already_cold:
            copies.append(need)
        elif need.after and not need.record.already_cold:
            appended.append(need)
        elif need.action in ("copy", "top up"):
            yield [need]
    for alike in (copies, appended):
        yield from _batches(alike, pair.source.stored_row_bytes)


def _batches(needs: Sequence[Need], row_bytes: int) -> Iterator[list[Need]]:
    """The ranges of one month go together, which makes for larger files. Where there are many
    small months, those do too, since a commit costs more the more ranges the ledger has."""
    share = 0
    if len({need.range.months for need in needs}) > _MAX_SMALL_BATCHES:
        total = sum(need.rows for need in needs) * row_bytes
        share = min(total // _MAX_SMALL_BATCHES, _SMALL_BATCH_BYTES)
    batch: list[Need] = []
    size = 0
    for need in needs:
        begins_month = bool(batch) and need.range.months != batch[-1].range.months
        if size > _BATCH_BYTES or (begins_month and size >= share):
            yield batch
            batch, size = [], 0
        batch.append(need)
        size += need.rows * row_bytes
    if batch:
        yield batch


async def _meet(transfer: Transfer, needs: list[Need], where: str, note: Note) -> None:
    """In one commit, which no mutation of these rows has crossed."""
    changes = transfer.pair.row_changes([need.range for need in needs])
    for _ in range(_ATTEMPTS):
        baseline = await changes.settled(transfer.progress.note)
        async with transfer.batch(where) as batch:
            await _fill(batch, needs, note)
            crossed = await changes.crossed(baseline, transfer.progress.note)
            batch.abandoned |= crossed
        if not crossed:
            return
    raise HybridError(
        f"Mutations keep changing partition {needs[0].range.id} of {transfer.pair.source.table} "
        "while it is exported. Move when they have stopped. What was exported is kept."
    )


async def _fill(batch: Batch, needs: list[Need], note: Note) -> None:
    first, ranges, comparison = needs[0], [need.range for need in needs], batch.comparison
    rows = comparison.hot(ranges)
    if first.action == "top up":
        if first.after:
            after = {at: block for need in needs for at, block in need.after.items()}
            rows = comparison.hot(ranges, after)
        else:
            mirror = comparison.mirror(first.range, first.record)
            rows = comparison.surplus(rows, mirror, first.where)
        files = list(first.record.files)
        if len(files) >= _MAX_CARRIED_FILES and set(files) <= (await batch.contents()).data.keys():
            await batch.rewrite(files)
    elif first.action != "copy":
        mirror = mirrored({first.range.id: first.record}, comparison.source.range_id)
        which = first.where if first.action == "upsert" else mirror
        await batch.remove(f"{comparison.holds(ranges)} AND {which}")
        rows += f" AND {first.where}"
    await batch.add(rows, ranges)
    # Other rows than were judged late have come meanwhile. The next round judges those too.
    if first.action == "top up":
        expected = sum((need.expected for need in needs if need.expected), Checksum())
        batch.abandoned = batch.new.checksum != expected

    def note_all() -> None:
        for need in needs:
            note(need, batch)

    batch.note = note_all


async def needs_before_move(pair: TierPair, rows: str) -> tuple[list[Need], dict[str, Checksum]]:
    """The hot side still serves `rows`, so Iceberg is made to hold them as they are there. Also
    gives, for each range, the rows that both sides hold already."""
    comparison, ledger = await pair.comparison(rows), pair.ledger
    ranges = {each.id: each for each in await comparison.ranges()}
    if len(ranges.keys() | ledger.ranges.keys()) > MAX_RANGES:
        raise HybridError(
            f"More than {MAX_RANGES:,} partitions of {pair.source.table} would be on both sides at "
            "once. Move in smaller steps, and trim after each."
        )
    every = [ranges.get(name, HotRange(name)) for name in {*ranges, *ledger.copies}]
    stored = await comparison.cold_checksums(comparison.holds(every)) if every else {}
    hot = await comparison.hot_checksums([each for each in every if each.id in stored])
    needs, shared = [], {}
    for one in sorted(every, key=lambda each: (each.months, each.id)):
        here = hot.get(one.id, Checksum())
        if one.id not in stored:
            if one.rows:
                needs.append(Need("copy", one, one.rows))
        elif stored[one.id] == here:
            shared[one.id] = here
        else:
            found = await comparison.difference(one, comparison.cold([one]))
            if found.only_cold.rows and await _only_copies(pair, one):
                needs.append(Need("replace", one, found.only_hot.rows))
                continue
            if found.only_cold.rows and one.rows:
                await _refuse_to_show(pair, rows, one)
            shared[one.id], late = here - found.only_hot, found.only_hot
            if late.rows:
                needs.append(Need("top up", one, late.rows, where=found.where, expected=late))
    return needs, shared


async def _only_copies(pair: TierPair, one: HotRange) -> bool:
    """Our own stale copies may go. Rows that may exist nowhere else may not."""
    unserved = await pair.comparison(negated(pair.cold_predicate))
    stored = await unserved.total(unserved.cold([one]), checksum=False)
    return stored.rows == pair.ledger.copies.get(one.id)


async def _refuse_to_show(pair: TierPair, rows: str, one: HotRange) -> None:
    """The lake may reach further back than the hot table. Beside hot rows it may hold no others."""
    comparison = await pair.comparison(rows)
    found = await comparison.difference(one, comparison.cold([one]), served_key(pair))
    if surplus := found.only_cold.rows - found.vanished:
        raise HybridError(
            f"{pair.cold.label} holds {surplus:,} rows that partition {one.id} of "
            f"{pair.source.table} does not, and they would appear in answers. "
            "Delete them from Iceberg, or accept them with --force."
        )


async def export_before_move(
    run: MoverRun, pair: TierPair, rows: str
) -> tuple[list[Need], dict[str, Checksum]]:
    """Gives what was needed, and for each range the rows that both sides now hold."""
    run.progress.step("Comparing with Iceberg")
    needs, shared = await needs_before_move(pair, rows)
    if not needs:
        return needs, shared
    transfer = await run.transfer(pair)

    def note(need: Need, batch: Batch) -> None:
        name = need.range.id
        added = batch.added.get(name, Checksum())
        shared[name] = shared.get(name, Checksum()) + added
        pair.ledger.apply(CopiesAdded(name, added.rows - batch.removed))

    run.progress.step(f"Exporting to {transfer.lake.name}", sum(need.rows for need in needs))
    await meet(transfer, needs, rows, note)
    return needs, shared
