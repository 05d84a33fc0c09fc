"""Delete exported rows from among those that came later.

    ALTER TABLE t DELETE IN PARTITION ID '202501' WHERE day < '2025-04-01' AND _block_number <= 41

No insert and no merge changes which rows that names, so it needs no quiet moment.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hybridproxy.clickhouse.servers import Server
from hybridproxy.iceberg.ledger import RangeRecord, Trim
from hybridproxy.model import Checksum
from hybridproxy.mover.mutation import OwnMutation
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import HotRange
from hybridproxy.mover.trim.read_back import lacking_rows
from hybridproxy.sql.quote import literal
from hybridproxy.tables.offsets import place, up_to_block


def has_grown(one: HotRange, record: RangeRecord) -> bool:
    """Whether its parts have taken in an insert that the record does not cover."""
    return any(block > record.through.get(where, -1) for where, block in one.through.items())


async def as_recorded(pair: TierPair, ranges: Sequence[HotRange]) -> list[HotRange]:
    """Each range cut down to its record's offsets, if those rows are still the exported ones."""
    records, comparison = pair.ledger.ranges, await pair.comparison()
    cut = [
        replace(one, through=records[one.id].through, rows=records[one.id].rows)
        for one in ranges
        if one.id in records and records[one.id].through
    ]
    if pair.source.merging.replaces:  # newer versions may have taken the place of some
        return [one for one in cut if not await comparison.winning_keys(one)]
    found = await comparison.hot_checksums(cut)
    return [one for one in cut if found.get(one.id) == records[one.id].held]


def commands(trim: Trim, ranges: Sequence[HotRange], server: Server, mutation: OwnMutation) -> str:
    deletes = []
    for one in ranges:
        for partition in one.partitions:
            if (last := one.through.get(place(server.shard, partition))) is not None:
                where = mutation.where(f"({trim.where}) AND {up_to_block(str(last))}")
                deletes.append(f"(DELETE IN PARTITION ID {literal(partition)} WHERE {where})")
    return ", ".join(deletes)


async def note_outcome(pair: TierPair, trim: Trim) -> set[str]:
    """Bring the records in line with what the mutation has left. Gives the ranges that it freed."""
    ledger, comparison = pair.ledger, await pair.comparison(trim.where)
    records = {name: ledger.ranges[name] for name in trim.ranges if name in ledger.ranges}
    ranges = {name: HotRange(name, through=record.through) for name, record in records.items()}
    left: Mapping[str, Checksum] = await comparison.hot_checksums(list(ranges.values()))
    for name, record in records.items():
        if name not in left:
            ledger.note_trim(name)
        elif left[name] == record.held:
            continue
        elif await lacking_rows(comparison, ranges[name]):
            record.doubt = (
                "its trim was cut short, and the lake lacks some of the rows that are left"
            )
        else:  # it has reached some shards and not others
            record.hold(left[name], pair.source.hashed_columns)
            record.through = dict(ranges[name].through)
    return records.keys() - left.keys()
