"""Decide, for each hot partition, what Iceberg still needs of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from hybridproxy.mover.comparison import Comparison, Partition, among


@dataclass(frozen=True)
class Need:
    """
    copy     Iceberg has none of the hot rows.
    top up   It lacks some, all of which satisfy `where`.
    replace  The hot rows take the place of their mirror.
    upsert   The hot rows that satisfy `where` take the place of the cold rows that do.
    refuse   No way is known to be right. `reason` says why.
    """

    action: Literal["copy", "top up", "replace", "upsert", "refuse"]
    partition: Partition
    rows: int  # that are new to Iceberg
    where: str = "1"
    reason: str = ""


async def assess(
    comparison: Comparison,
    partitions: Sequence[Partition],
    *,
    served_cold: bool,
    by_count: Collection[str] = (),
) -> list[Need]:
    """Partitions that Iceberg holds in full are left out.

    Whichever side serves the range has the truth. While that is the hot side, Iceberg is made
    equal to it. Afterwards, a row that the hot table has lost stays in Iceberg.
    For the partitions in `by_count`, equal counts are taken to mean equal rows.
    """
    counts = await comparison.mirror_checksums(partitions, checksum=False)
    merges = comparison.source.merges
    doubtful = [
        each
        for each in partitions
        if each.id in counts
        and (merges or each.id not in by_count or counts[each.id].rows != each.rows)
    ]
    hot, mirror = (
        await comparison.hot_checksums(doubtful),
        await comparison.mirror_checksums(doubtful),
    )
    needs: list[Need | None] = []
    for partition in partitions:
        mirrored = counts[partition.id].rows if partition.id in counts else 0
        if mirrored and hot.get(partition.id) == mirror.get(partition.id):
            continue
        if not mirrored and not (merges and partition.id in comparison.trimmed):
            needs.append(Need("copy", partition, partition.rows))
        elif not served_cold:
            needs.append(await _before_the_move(comparison, partition))
        elif merges == "Replacing":
            needs.append(await _late_versions(comparison, partition))
        elif merges:
            needs.append(await _late_addends(comparison, partition))
        else:
            needs.append(await _late_rows(comparison, partition, mirrored))
    return [need for need in needs if need]


async def _before_the_move(comparison: Comparison, partition: Partition) -> Need:
    found = await comparison.difference(partition)
    if found.only_cold:
        return Need("replace", partition, found.only_hot)
    return Need("top up", partition, found.only_hot, found.where)


async def _late_rows(comparison: Comparison, partition: Partition, mirrored: int) -> Need | None:
    found = await comparison.difference(partition)
    if not found.only_hot:
        return None
    # A partition that was dropped by hand and then got late rows has lost most of its mirror.
    if found.changed_keys and partition.rows * 2 >= mirrored:
        reason = (
            f"{found.only_hot:,} rows seem to have been changed since they were exported, "
            "and carrying them over would double them"
        )
        return Need("refuse", partition, found.only_hot, reason=reason)
    return Need("top up", partition, found.only_hot, found.where)


async def _late_versions(comparison: Comparison, partition: Partition) -> Need | None:
    keys = await comparison.winning_keys(partition)
    return Need("upsert", partition, len(keys), among(comparison.key, keys)) if keys else None


async def _late_addends(comparison: Comparison, partition: Partition) -> Need | None:
    """Summing and Aggregating: a late row is added to the row that has its key."""
    found = await comparison.difference(partition)
    if found.only_hot and (
        (found.changed_keys and found.vanished_keys)
        or await comparison.shares_keys_with_trimmed(partition)
    ):
        reason = (
            f"{comparison.source.engine} would merge its late rows into rows that left the hot "
            "table, and Iceberg cannot merge them"
        )
        return Need("refuse", partition, found.only_hot, reason=reason)
    if (
        found.vanished_keys
        and comparison.source.merges == "Summing"
        and not comparison.source.has_ttl
    ):
        reason = (
            f"{found.vanished_keys:,} exported rows are gone from it. Either they were deleted, "
            "or late rows have summed them to zero"
        )
        return Need("refuse", partition, found.only_hot, reason=reason)
    if found.changed_keys:
        return Need("replace", partition, found.only_hot)
    return Need("top up", partition, found.only_hot, found.where) if found.only_hot else None
