"""The SQL that sets a range of hot rows beside the same range in Iceberg."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.iceberg.storage import spellings
from hybridproxy.ledger.ranges import KEYS_AT_ONCE, Difference, ExportedParts, HotRange, offsets_of
from hybridproxy.ledger.state import Offsets, RangeRecord
from hybridproxy.model import Checksum
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.sql.quote import among, identifier
from hybridproxy.tables.handover import FIRST_BLOCK, LAST_BLOCK, LAST_MUTATION, mirrored
from hybridproxy.tables.offsets import begins_up_to, crossed, past, place_sql, up_to
from hybridproxy.tables.validate.checksum import checksums, difference

_BUCKETS = 8192
_FITS_A_SET = 1_000_000
# Over the partitions of each shard.
_PLACE = "concat(toString(_hp_shard), _hp_partition)"
_STAMP = "hex(cityHash64(sum(_hp_rows), sum(_hp_parts)))"  # as PARTS_STAMP


def _blocks(firsts: Mapping[str, int], mutations: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    return {place: (block, mutations[place]) for place, block in firsts.items()}


@dataclass(frozen=True)
class Comparison:
    clickhouse: ClickHouse
    source: HotTable
    iceberg: str  # follows FROM, and gives the typed columns and `_path`; empty if it has no rows
    where: str
    other_fields: Mapping[int, str] = field(default_factory=dict)  # their types, by id

    def hot(self, ranges: Sequence[HotRange], after: Offsets | None = None) -> str:
        """FROM and WHERE, for the rows up to the ranges' offsets, and past `after`."""
        source = self.source
        table, within, by_offset = source.table.sql, self.holds(ranges, source.hot_range_id), []
        if offsets := offsets_of(ranges):
            earlier = up_to(offsets, source.shard)
            if unbounded := [one.id for one in ranges if not one.offsets]:
                earlier = f"({earlier} OR {among(source.hot_range_id, unbounded)})"
            by_offset.append(earlier)
        if after:
            by_offset.append(past(after, source.shard))
        if source.merging.adds:  # FINAL must not fold a later row into these
            return source.merging.stored_rows(table, within, " AND ".join(by_offset))
        return source.merging.stored_rows(table, " AND ".join([within, *by_offset]))

    def cold(self, ranges: Sequence[HotRange]) -> str:
        return f"FROM {self.iceberg} WHERE {self.holds(ranges)}"

    def mirror(self, one: HotRange, record: RangeRecord) -> str:
        return f"{self.cold([one])} AND {mirrored({one.id: record}, self.source.range_id)}"

    def holds(self, ranges: Sequence[HotRange], range_id: str = "") -> str:
        """True of the rows that belong to these ranges."""
        # Implied by the range's id, but unlike the id they let ClickHouse skip files.
        keys = [key for key in self.source.pruning_key if all(each.key for each in ranges)]
        pruning = [among(f"({key})", {each.key[key] for each in ranges}) for key in keys]
        within = among(range_id or self.source.range_id, (each.id for each in ranges))
        return " AND ".join([f"({self.where})", *pruning, within])

    async def ranges(self, only: Collection[str] | None = None) -> list[HotRange]:
        """Those that have hot rows, in the order of their months."""
        source = self.source
        where = f"({self.where})"
        if only is not None:
            where += f" AND {among(source.hot_range_id, only)}"
        keys, time = source.pruning_key, source.time_column
        month = f"toYYYYMM({identifier(time)})" if time else "0"
        values = ", ".join(f"toString(any({key}))" for key in keys)
        partitions = (
            f"SELECT {source.hot_range_id} AS _hp_id, _partition_id AS _hp_partition, "
            f"{source.shard} AS _hp_shard, count() AS _hp_rows, "
            "sum(cityHash64(_part)) AS _hp_parts, "
            f"min({FIRST_BLOCK}) AS _hp_first, max({LAST_MUTATION}) AS _hp_last, "
            f"max({LAST_BLOCK}) AS _hp_through, "
            f"min({month}) AS _hp_from, max({month}) AS _hp_to, "
            f"CAST([{values}], 'Array(String)') AS _hp_key "
            f"FROM {source.table.sql} WHERE {where} GROUP BY _hp_id, _hp_partition, _hp_shard"
        )
        offset_place = place_sql("_hp_shard", "_hp_partition")
        found = await self.clickhouse.rows(
            f"SELECT toString(_hp_id), sum(_hp_rows), {_STAMP}, "
            "ifNull(min(_hp_from), 0), ifNull(max(_hp_to), 0), groupUniqArray(_hp_partition), "
            f"minMap(map({_PLACE}, _hp_first)), maxMap(map({_PLACE}, _hp_last)), "
            f"maxMap(map({offset_place}, _hp_through)), "
            f"any(_hp_key) FROM ({partitions}) GROUP BY _hp_id",
            EXACT,
        )
        ranges = [
            HotRange(
                name,
                rows,
                dict(zip(keys, key, strict=True)),
                (first, last),
                stamp,
                tuple(sorted(partitions)),
                _blocks(firsts, mutations),
                ends if source.has_offsets else {},
            )
            for name, rows, stamp, first, last, partitions, firsts, mutations, ends, key in found
        ]
        return sorted(ranges, key=lambda each: (each.months, each.id))

    async def parts_up_to_offsets(self, ranges: Sequence[HotRange]) -> dict[str, ExportedParts]:
        source, offsets = self.source, offsets_of(ranges)
        if not offsets:
            return {}
        exported = f"ifNull(({self.where}), 0) AND {up_to(offsets, source.shard)}"
        partitions = (
            f"SELECT {source.hot_range_id} AS _hp_id, _partition_id AS _hp_partition, "
            f"{source.shard} AS _hp_shard, countIf({exported}) AS _hp_rows, "
            f"sumIf(cityHash64(_part), {exported}) AS _hp_parts, "
            f"minIf({FIRST_BLOCK}, {exported}) AS _hp_first, "
            f"maxIf({LAST_MUTATION}, {exported}) AS _hp_last, "
            f"max({crossed(offsets, source.shard, self.where)}) AS _hp_crossed "
            f"FROM {source.table.sql} WHERE {among(source.hot_range_id, (r.id for r in ranges))} "
            f"AND {begins_up_to(offsets, source.shard)} GROUP BY _hp_id, _hp_partition, _hp_shard "
            "HAVING _hp_rows > 0 OR _hp_crossed"
        )
        found = await self.clickhouse.rows(
            f"SELECT toString(_hp_id), {_STAMP}, minMap(map({_PLACE}, _hp_first)), "
            f"maxMap(map({_PLACE}, _hp_last)), max(_hp_crossed) "
            f"FROM ({partitions}) GROUP BY _hp_id",
            EXACT,
        )
        return {
            name: ExportedParts(stamp, _blocks(firsts, mutations), bool(is_crossed))
            for name, stamp, firsts, mutations, is_crossed in found
        }

    async def hot_checksums(self, ranges: Sequence[HotRange]) -> dict[str, Checksum]:
        return await self.checksums(self.source.hot_range_id, self.hot(ranges)) if ranges else {}

    async def cold_checksums(self, also: str = "1", checksum: bool = True) -> dict[str, Checksum]:
        """By range, of the lake's rows that also satisfy a condition."""
        rows = f"FROM {self.iceberg} WHERE ({self.where}) AND {also}"
        return await self.checksums(self.source.range_id, rows, checksum) if self.iceberg else {}

    async def checksums(self, group: str, rows: str, checksum: bool = True) -> dict[str, Checksum]:
        return await checksums(self.clickhouse, self.source.hash if checksum else "0", rows, group)

    async def total(self, rows: str, checksum: bool = True) -> Checksum:
        return sum((await self.checksums("0", rows, checksum)).values(), Checksum())

    async def files_with(self, condition: str, paths: Iterable[str]) -> dict[str, int]:
        """How many rows of each data file satisfy it."""
        rows = f"FROM {self.iceberg} WHERE {condition}"
        counts = await self.checksums("_path", rows, checksum=False) if self.iceberg else {}
        known = {each: path for path in paths for each in spellings(path)}
        if unknown := counts.keys() - known.keys():
            raise HybridError(f"ClickHouse names a file {min(unknown)}, which Iceberg does not.")
        return {known[name]: counted.rows for name, counted in counts.items()}

    async def difference(self, one: HotRange, cold: str, key: str = "") -> Difference:
        """Between a range's hot rows and `cold`, which begins with FROM. Without a `key` to tell
        rows apart by, it is the sorting key, and only the rows that differ have one."""
        hot, hashed, where = self.hot([one]), self.source.hash, "1"
        if not key:  # few rows differ as a rule, and narrowing down to them keeps the query small
            bucket = f"{hashed} % {_BUCKETS}"
            left, right = await self.checksums(bucket, hot), await self.checksums(bucket, cold)
            where = among(bucket, [n for n in left | right if left.get(n) != right.get(n)])
        sides = f"{hot} AND {where}", f"{cold} AND {where}"
        merging = self.source.merging
        found = await difference(self.clickhouse, hashed, key or merging.key, *sides)
        if merging.mode and where != "1" and found.only_right > found.only_right_at_shared_keys:
            # A key that a late row has just changed has left its bucket, and seems to be gone.
            found, where = await difference(self.clickhouse, hashed, merging.key, hot, cold), "1"
        return Difference(
            Checksum(found.only_left, found.left_checksum),
            Checksum(found.only_right, found.right_checksum),
            found.only_right - found.only_right_at_shared_keys,
            where,
        )

    async def shared_rows(self, one: HotRange) -> int:
        """How many of a range's hot rows have an equal of their own in the lake."""
        hot, cold, hashed = self.hot([one]), self.cold([one]), self.source.hash
        if one.rows <= _FITS_A_SET:
            if time := self.source.time_column and identifier(self.source.time_column):
                cold += f" AND (isNull({time}) OR {time} GLOBAL IN (SELECT {time} {hot}))"
            cold += f" AND {hashed} GLOBAL IN (SELECT {hashed} {hot})"
        stored = (await self.total(cold, checksum=False)).rows
        found = stored and await difference(self.clickhouse, hashed, "0", hot, cold)
        return stored - found.only_right if found else 0

    async def lacking_rows(self, one: HotRange) -> int:
        """How many hot rows have no copy anywhere in the range.

        The mirror is not where the record says if another engine has compacted carried files, or
        a cold row has won over a late one.
        """
        if self.source.merging.replaces:
            return len(await self.winning_keys(one))
        return (await self.difference(one, self.cold([one]))).only_hot.rows

    def surplus(self, rows: str, others: str, where: str = "1") -> str:
        """The `rows` that are left when each of the `others` has cancelled one equal to it."""
        names, hashed = self.source.merging.names, self.source.hash
        return (
            f"FROM (SELECT *, row_number() OVER (PARTITION BY _hp_hash) AS _hp_copy"
            f" FROM (SELECT {names}, {hashed} AS _hp_hash {rows} AND {where})) AS _hp_rows"
            f" LEFT JOIN (SELECT {hashed} AS _hp_hash, count() AS _hp_copies"
            f" {others} AND {where} GROUP BY _hp_hash) AS _hp_others"
            f" USING _hp_hash WHERE _hp_copy > ifNull(_hp_copies, 0)"
        )

    async def winning_keys(self, one: HotRange) -> list[str]:
        """Some keys whose hot row differs from the cold one and would replace it in a merge."""
        merging = self.source.merging
        row = (
            f"SELECT {merging.key} AS _hp_key, {self.source.hash} AS _hp_hash, "
            f"{merging.version} AS _hp_version"
        )
        found = await self.clickhouse.rows(
            f"SELECT _hp_key FROM ({row}, 1 AS _hp_hot {self.hot([one])}"
            f" UNION ALL {row}, 0 AS _hp_hot {self.cold([one])}) GROUP BY _hp_key"
            " HAVING argMax(_hp_hot, (_hp_version, _hp_hot))"
            " AND sumIf(_hp_hash, _hp_hot) != sumIf(_hp_hash, NOT _hp_hot)"
            f" LIMIT {KEYS_AT_ONCE}",
            {**EXACT, "max_bytes_before_external_group_by": str(2**29)},
        )
        return [key for [key] in found]
