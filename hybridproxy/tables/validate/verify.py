"""A change is safe when each segment that gains rows is seen to hold them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief, is_denied
from hybridproxy.clickhouse.row_changes import RowChanges
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.errors import command_line
from hybridproxy.model import Checksum
from hybridproxy.sql.engines import is_merge_tree, is_replicated, merging_mode
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.feeders import shows_late_rows_of
from hybridproxy.tables.validate.checksum import checksums, difference, row_hash
from hybridproxy.tables.validate.coverage import key_tuple
from hybridproxy.tables.validate.visibility import hidden_rows


class HeldError(TableError):
    """The change would lose or double rows at present. It may become safe."""


class MutationHeldError(HeldError):
    """A mutation may yet change the rows on the side that would lose them."""


@dataclass(frozen=True)
class Handover:
    """The rows that match `rows` pass from one segment's source to another's."""

    loser: SegmentDefinition
    gainer: SegmentDefinition
    rows: str


def handovers(old: Definition, new: Definition) -> Iterator[Handover]:
    before, after = old.predicates(), new.predicates()
    for gainer in new.segments:
        for loser in old.segments:
            settled = (loser.origin, before[loser.name]) in new.layout() or (
                (gainer.origin, after[gainer.name]) in old.layout()
            )
            # A source that is gone can only be replaced on trust.
            repaired = loser.missing and (loser.name, before[loser.name]) in after.items()
            if loser.origin != gainer.origin and not settled and not repaired:
                yield Handover(loser, gainer, f"({before[loser.name]}) AND ({after[gainer.name]})")


async def verify(
    clickhouse: ClickHouse, old: Definition, new: Definition, late_rows: bool = False
) -> None:
    """Raises HeldError. The new definition's segment objects must exist.

    With `late_rows`, a lake may lack the rows that were inserted since its export: the view goes on
    serving those from the hot table.
    """
    for handover in handovers(old, new):
        try:
            loser = handover.loser
            if is_merge_tree(loser.engine) and (rows := await hidden_rows(clickhouse, loser.table)):
                fault = (
                    f"cannot be verified, since a row policy hides {_rows(rows)} of {loser.name}"
                )
                raise held(old, new, handover.gainer, f"{fault} from the proxy", advise=False)
            fault = await _fault(clickhouse, old, new, handover)
            if fault and late_rows and shows_late_rows_of(new, handover.gainer, loser.origin):
                fault = await _fault_beside_late_rows(clickhouse, new, handover)
            if not fault and (mutation := await _queued_mutation(clickhouse, handover)):
                fault = f"would miss {mutation}"
                raise held(old, new, handover.gainer, fault, advise=False, kind=MutationHeldError)
        except ClickHouseError as error:
            if is_denied(error):
                raise
            fault = f"cannot be compared with {handover.loser.name}: {brief(error)}"
            raise held(old, new, handover.gainer, fault, advise=False) from None
        if fault:
            raise held(old, new, handover.gainer, fault)


async def _queued_mutation(clickhouse: ClickHouse, move: Handover) -> str:
    """One that has yet to reach partitions whose rows are about to be served from Iceberg."""
    loser = move.loser
    if not move.gainer.iceberg or not is_merge_tree(loser.engine):
        return ""
    topology = await topology_of(clickhouse, loser.table)
    select = f"SELECT DISTINCT _partition_id FROM {loser.table.sql} WHERE {move.rows}"
    partitions = [name for [name] in await clickhouse.rows(select, EXACT)]
    changes = RowChanges(clickhouse, topology, partitions, is_replicated(loser.engine))
    if pending := await changes.unfinished():
        return f"mutation {pending[0].id} of {topology.local}, which is not done"
    return ""


async def _fault(clickhouse: ClickHouse, old: Definition, new: Definition, move: Handover) -> str:
    fault = await _compare(clickhouse, old, new, move, {})
    if fault and any(merging_mode(side.engine) for side in (move.loser, move.gainer)):
        # Rows that such an engine has not merged yet are the same data as the merged ones.
        return await _compare(clickhouse, old, new, move, {"final": "1"})
    return fault


async def _fault_beside_late_rows(clickhouse: ClickHouse, new: Definition, move: Handover) -> str:
    """The hot table must still hold every exported row, unless late rows can merge into them."""
    if merging_mode(move.loser.engine):
        return ""
    sides = [f"FROM {side.relation.sql} WHERE {move.rows}" for side in (move.loser, move.gainer)]
    found = await difference(
        clickhouse, row_hash(new.columns), key_tuple(new, move.rows), sides[0], sides[1]
    )
    if surplus := found.only_right_at_shared_keys:
        return f"holds {_rows(surplus)} more than {move.loser.name}, doubled or since deleted"
    return ""


async def _compare(
    clickhouse: ClickHouse, old: Definition, new: Definition, move: Handover, final: dict[str, str]
) -> str:
    settings = {**EXACT, **final}
    sides = [f"FROM {side.relation.sql} WHERE {move.rows}" for side in (move.loser, move.gainer)]

    async def on_both(hashed: str) -> list[Checksum]:
        asked = (checksums(clickhouse, hashed, side, settings=settings) for side in sides)
        return [sum(each.values(), Checksum()) for each in await asyncio.gather(*asked)]

    served, stored = (each.rows for each in await on_both("0"))
    if stored < served:
        return f"lacks {_rows(served - stored)} that {move.loser.name} serves"
    hashed = row_hash(column for column in new.columns if column in old.columns)
    if not served or (stored == served and len(set(await on_both(hashed))) == 1):
        return ""
    # A surplus counts only where the loser has rows too: elsewhere it was trimmed or has expired.
    lacking, extra, surplus, *_ = await difference(
        clickhouse, hashed, key_tuple(new, move.rows), sides[0], sides[1], settings
    )
    if lacking:
        return (
            f"lacks {_rows(lacking)} that {move.loser.name} serves, or holds other values in them"
        )
    # The first segment takes inserts, so what it has over and above are late rows.
    if surplus and move.gainer.origin != new.segments[0].origin:
        return f"holds {_rows(surplus)} more than {move.loser.name}, doubled or since deleted"
    if extra and move.loser.iceberg:
        theirs = f"{sides[1]} AND {hashed} GLOBAL IN (SELECT {hashed} {sides[0]})"
        if (twice := await clickhouse.value(f"SELECT count() {theirs}", settings) - served) > 0:
            return f"holds {_rows(twice)} more often than {move.loser.name}, late or doubled"
    return ""


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def held(
    old: Definition,
    new: Definition,
    gainer: SegmentDefinition,
    fault: str,
    advise: bool = True,
    kind: type[HeldError] = HeldError,
) -> HeldError:
    """`advise` says that copying rows would lift the hold."""
    moved = [
        name
        for name, watermark in new.watermarks.items()
        if name in old.watermarks and old.watermarks[name].value != watermark.value
    ]
    keys: tuple[str, ...]
    if moved:
        name, desired_value = moved[0], new.watermarks[moved[0]].value
        what, keys = f"{name} cannot move to {desired_value}", ("watermarks", name)
        in_use = old.watermarks[name].value
        command = command_line("move", new.name, name, desired_value)
        advice = f"Copy them to {gainer.label}, or accept the difference with: {command} --force"
        if any(segment.iceberg for segment in new.segments):
            advice = f"{'Export' if gainer.iceberg else 'Settle'} them with: {command}"
    else:
        what, keys, in_use = "the segments cannot change", ("segments",), "the published ones"
        advice = "Copy the rows there, or accept the difference with: hybridproxy serve --force"
    advice = advice if advise else "It is tried again by itself."
    message = f"{what} yet.\nSegment {gainer.name} {fault}. Queries still use {in_use}.\n{advice}"
    return kind(new.name, message, *keys)
