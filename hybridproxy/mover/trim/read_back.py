"""Read the lake's copy of hot rows back, in every column, before the rows are freed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.iceberg.storage import in_files
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.model import Checksum
from hybridproxy.mover.damage import check_sizes, from_storage
from hybridproxy.mover.pair import TierPair
from hybridproxy.mover.ranges.comparison import Comparison
from hybridproxy.sql.quote import among, identifier, negated
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.handover import mirrored


def passes(ranges: Sequence[HotRange], least_rows: int) -> Iterator[list[HotRange]]:
    """Cut ranges, which come in order of their months, into lists that share no month.

    Each but the last has at least so many rows.

    A file holds one month, so one pass over the lake for each list reads each file once, also
    when thousands of tenants' partitions share it.
    """
    current: list[HotRange] = []
    last_month = rows = 0
    for one in ranges:
        if current and rows >= least_rows and one.months[0] > last_month:
            yield current
            current, rows = [], 0
        current.append(one)
        rows += one.rows
        last_month = max(last_month, one.months[1])
    if current:
        yield current


@dataclass(frozen=True)
class Verdict:
    lacking: dict[str, str]  # range -> how the lake falls short of its hot rows
    changed: set[str]  # ranges whose hot rows changed meanwhile, so that nothing can be said


@dataclass
class ReadBack:
    """One pass. The first question reads the mirrors of all its `ranges`."""

    pair: TierPair
    ranges: Sequence[HotRange]
    _found: dict[str, tuple[RangeRecord, Checksum]] = field(default_factory=dict)

    async def judge(self, ranges: Sequence[HotRange]) -> Verdict:
        """The hot rows of these ranges must just have been found to be the recorded ones."""
        records = self.pair.ledger.ranges
        verdict = Verdict({}, {one.id for one in ranges if one.id not in records})
        ranges = [one for one in ranges if one.id in records]
        if unread := [one for one in ranges if not self._is_read(one)]:
            others = [one for one in self.ranges if one.id in records and one.id not in self._found]
            await self._read(list({one.id: one for one in (*others, *unread)}.values()))
        unequal = [one for one in ranges if self._found[one.id][1] != records[one.id].held]
        if not unequal:
            return verdict
        await check_sizes(self.pair)
        comparison = await from_storage(self.pair)
        for one in unequal:
            record = records[one.id]
            if record.discarded:  # an operator has chosen the lake's rows, whatever they are
                await comparison.total(comparison.cold([one]))
            elif rows := await comparison.lacking_rows(one):
                if await comparison.total(comparison.hot([one])) == record.held:
                    verdict.lacking[one.id] = await self._cause(comparison, one, rows)
                else:
                    verdict.changed.add(one.id)
        return verdict

    def _is_read(self, one: HotRange) -> bool:
        if one.id not in self._found:
            return False
        then, now = self._found[one.id][0], self.pair.ledger.ranges[one.id]
        return (then.already_cold, then.files) == (now.already_cold, now.files)

    async def _read(self, ranges: Sequence[HotRange]) -> None:
        records = {one.id: self.pair.ledger.ranges[one.id].model_copy(deep=True) for one in ranges}
        comparison = await from_storage(self.pair)
        # The carried files are read apart: beside them, no condition would skip a file.
        exported = {
            name: RangeRecord(already_cold=record.already_cold) for name, record in records.items()
        }
        carried = [file for record in records.values() for file in record.files]
        mirror = mirrored(exported, comparison.source.range_id)
        conditions = [f"{mirror} AND {await _time_span(comparison, ranges, exported)}"]
        if carried:
            conditions.append(f"{in_files(carried)} AND {negated(mirror)}")
        found = [
            await comparison.cold_checksums(f"{comparison.holds(ranges)} AND {condition}")
            for condition in conditions
        ]
        for name, record in records.items():
            self._found[name] = record, sum((f.get(name, Checksum()) for f in found), Checksum())

    async def _cause(self, comparison: Comparison, one: HotRange, rows: int) -> str:
        held = await comparison.checksums("_path", comparison.cold([one]), checksum=False)
        names = sorted(path.rpartition("/")[2] for path in held)
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        return (
            f"the lake lacks {rows:,} of its exported rows, or holds other values in them. Either "
            f"another engine changed them, or a file is damaged ({listed or 'none is left'})"
        )


async def holds_recorded(pair: TierPair, records: Mapping[str, RangeRecord]) -> bool:
    """Whether the lake has the rows of these records. It asks nothing of the hot table, from
    which a trim that was cut short may have taken some."""
    comparison = await from_storage(pair)
    ranges = [HotRange(name) for name in records]
    mirror = mirrored(records, pair.source.range_id)
    chosen = among(pair.source.range_id, (n for n, record in records.items() if record.discarded))
    found = await comparison.cold_checksums(
        f"{comparison.holds(ranges)} AND ({mirror} OR {chosen})"
    )
    unequal = [name for name in records if found.get(name, Checksum()) != records[name].held]
    if unequal:
        await check_sizes(pair)
    return all(records[name].discarded for name in unequal)


async def _time_span(
    comparison: Comparison, ranges: Sequence[HotRange], records: Mapping[str, RangeRecord]
) -> str:
    """A condition that the records' hot rows satisfy, by which ClickHouse skips other files."""
    source = comparison.source
    if not source.time_column:
        return "1"
    time = identifier(source.time_column)
    [kind] = (parse_type(c.type) for c in source.columns if c.name == source.time_column)
    [[first, last]] = await comparison.clickhouse.rows(
        f"SELECT ifNull(toInt64(min({time})), 0), ifNull(toInt64(max({time})), 0) "
        f"FROM {source.table.sql} WHERE {comparison.holds(ranges, source.hot_range_id)} "
        f"AND {mirrored(records, source.hot_range_id)}",
        EXACT,
    )
    if kind.core.is_date:
        low, high = (f"addDays(toDate32('1970-01-01'), {days})" for days in (first, last))
        span = f"{time} >= {low} AND {time} <= {high}"
    else:  # toInt64 has cut the fractions of seconds off, towards zero
        first = first if first > 0 else first - 1
        low, high = (f"toDateTime64({seconds}, 0, 'UTC')" for seconds in (first, last + 1))
        span = f"{time} >= {low} AND {time} < {high}"
    return f"({span} OR isNull({time}))" if kind.nullable else span
