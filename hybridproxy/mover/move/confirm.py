"""Undo a move whose verification a mutation has crossed.

Such a mutation came too late for the export, and too early to count as a change of cold rows. It is
looked for once the watermark is published. The ledger records that look beforehand, so after a kill
the next command makes it. Nothing is trimmed until then, so the hot table has the rows as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hybridproxy.clickhouse.row_changes import Baseline, RowChanges
from hybridproxy.iceberg.threads import in_thread
from hybridproxy.ledger.lake_events import ConfirmationEnded, ConfirmationPlanned
from hybridproxy.ledger.state import UnconfirmedMove
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.plan import Step
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher


async def record_confirmation(
    pair: TierPair, changes: RowChanges, baseline: Baseline, watermark: str, value: str
) -> None:
    if not pair.lake or not changes.partitions:
        return
    move = UnconfirmedMove(
        watermark=watermark,
        from_value=pair.definition.watermarks[watermark].value,
        to_value=value,
        partition_ids=list(changes.partitions),
        known_mutations=sorted(baseline.mutations),
        known_patches=[(*place, version) for place, version in baseline.patches.items()],
    )
    pair.lake.ledger.apply(ConfirmationPlanned(str(pair.source.table), move))
    await in_thread(pair.lake.save)


def end_confirmation(pair: TierPair) -> None:
    """The lake's next commit stores it."""
    if pair.lake:
        pair.lake.ledger.apply(ConfirmationEnded(str(pair.source.table)))


async def undo(
    deployment: Deployment, published: Definition, watermark: str, former: str
) -> Definition:
    return await Publisher(deployment).set_watermark(
        published.name, watermark, former, expect=published, verify=False
    )


def plan_confirmations(
    pairs: Sequence[TierPair], published: Callable[[Definition], None], note: Callable[[str], None]
) -> list[Step]:
    """For the moves that were cut short. `published` is told if one is undone."""

    async def confirm(pair: TierPair, move: UnconfirmedMove) -> None:
        assert pair.lake
        if await _was_crossed(pair, move):
            published(await undo(pair.deployment, pair.definition, move.watermark, move.from_value))
            note(
                f"A mutation had crossed the move to {move.to_value}, so {move.watermark} is "
                f"back at {move.from_value}. What was exported is kept."
            )
        end_confirmation(pair)
        await in_thread(pair.lake.save)

    return [
        Step("Checking a move that was cut short", partial(confirm, pair, move))
        for pair in pairs
        if pair.lake and (move := pair.lake.ledger.unconfirmed.get(str(pair.source.table)))
    ]


async def _was_crossed(pair: TierPair, move: UnconfirmedMove) -> bool:
    """A mutation that was sent after the publication is a matter for the witnesses."""
    watermark = pair.definition.watermarks.get(move.watermark)
    if not watermark or watermark.value != move.to_value:
        return False
    changes = replace(pair.row_changes([]), partitions=move.partition_ids)
    patches = {(server, partition): version for server, partition, version in move.known_patches}
    baseline = Baseline(frozenset(move.known_mutations), patches, frozenset())
    return await changes.were_sent(baseline, until=watermark.set_at)
