"""Moves under `export_after`, where the lake has rows that the hot table still serves."""

from __future__ import annotations

from hybridproxy.errors import UnmovableError
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.run import MoverRun
from hybridproxy.sql.lexer import columns_in
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.publish.publisher import Publisher


def check_export_ahead(pair: TierPair) -> None:
    definition = pair.definition
    if not definition.in_place:
        why = (
            "export_after needs a table that is tiered in place. Only there is a DROP PARTITION "
            "that goes round the proxy known to be meant for the lake too"
        )
        raise UnmovableError(pair.source.table, why)
    names = {column.name for column in definition.columns}
    if not names & columns_in(pair.cold.where) & columns_in(pair.hot.partition_key):
        why = "export_after frees whole partitions, and the table is not partitioned by its time"
        raise UnmovableError(pair.source.table, why)


def as_moved(old: Definition, watermark: str, text: str, only_exports: bool) -> Definition:
    """What a move to that value will publish. Unless it `only_exports`, queries go by the value."""
    wanted, served = old.moved(watermark, text), old.as_served.watermarks[watermark]
    value = wanted.watermarks[watermark]
    if only_exports:
        return wanted.but(kept_from={watermark: served.value})
    if served.key <= value.key < old.watermarks[watermark].key:
        return old.but(kept_from={watermark: value.value})
    return wanted.but(kept_from={})


async def publish_kept_from(run: MoverRun, kept_from: dict[str, str]) -> None:
    run.check_lock()
    publisher, name = Publisher(run.deployment), run.definition.name
    run.published(await publisher.amend(name, lambda current: current.but(kept_from=kept_from)))
