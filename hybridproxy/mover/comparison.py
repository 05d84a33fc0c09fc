"""The SQL that sets a range of hot rows beside the same range in Iceberg."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.iceberg.ledger import Trimmed
from hybridproxy.model import Checksum
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.tables.validate.checksum import checksums, row_hash

_BUCKETS = 8192
KEYS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Partition:
    """The part of one hot partition that lies in a range."""

    id: str
    rows: int
    key: Mapping[str, str] = field(default_factory=dict)  # expression -> value, where it prunes
    months: tuple[int, int] = (0, 0)  # the first and the last, as YYYYMM; 0 without a time column


@dataclass(frozen=True)
class Difference:
    only_hot: int
    only_cold: int
    changed_keys: int  # sorting keys that have rows of both kinds
    vanished_keys: int  # sorting keys that have only cold rows among the differing ones
    where: str  # true of every row that differs


def among(expression: str, values: Iterable[str]) -> str:
    listed = ", ".join(map(literal, values))
    return f"{expression} IN ({listed})" if listed else "0"


@dataclass(frozen=True)
class Comparison:
    clickhouse: ClickHouse
    source: HotTable
    iceberg: str  # follows FROM, and gives the table's typed columns and `_file`; empty if no rows
    where: str
    trimmed: Mapping[str, Trimmed]

    @property
    def hash(self) -> str:
        return row_hash(self.source.columns)

    @property
    def key(self) -> str:
        """Tells sorting keys apart."""
        values = ", ".join(self.source.sorting_key) or "0"
        return f"hex(sipHash128(formatRow('RowBinary', {values})))"

    def hot(self, partitions: Sequence[Partition] | None = None) -> str:
        final = " FINAL" if self.source.merges else ""
        within = "1" if partitions is None else among("_partition_id", (p.id for p in partitions))
        return f"FROM {self.source.table.sql}{final} WHERE ({self.where}) AND {within}"

    def cold(self, partitions: Sequence[Partition]) -> str:
        return f"FROM {self.iceberg} WHERE {self.holds(partitions)}"

    def mirror(self, partitions: Sequence[Partition]) -> str:
        return f"{self.cold(partitions)} AND {self.mirrors(partitions)}"

    def holds(self, partitions: Sequence[Partition]) -> str:
        """True of the cold rows that belong to these partitions."""
        # Implied by the partition's id, but unlike the id they let ClickHouse skip files.
        pruning = [among(f"({key})", {p.key[key] for p in partitions}) for key in partitions[0].key]
        within = among(self.source.partition_id, (p.id for p in partitions))
        return " AND ".join([f"({self.where})", *pruning, within])

    def mirrors(self, partitions: Sequence[Partition]) -> str:
        """True of those cold rows that have not been trimmed from the hot table."""
        partition_id, by_predicate, since = self.source.partition_id, defaultdict(list), []
        for partition in partitions:
            if trimmed := self.trimmed.get(partition.id):
                by_predicate[trimmed.where].append(partition.id)
                since += [f"{partition.id}/{name}" for name in trimmed.but]
        if not by_predicate:
            return "1"
        gone = " OR ".join(
            f"({among(partition_id, ids)} AND ifNull(({predicate}), 0))"
            for predicate, ids in by_predicate.items()
        )
        exported_since = among(f"concat({partition_id}, '/', _file)", since)
        return f"(NOT ({gone}) OR {exported_since})"

    async def partitions(self) -> list[Partition]:
        """The hot partitions that have rows in the range. Rows that FINAL would merge count."""
        keys, time = self.source.pruning_key, self.source.time_column
        month = f"toYYYYMM({identifier(time)})" if time else "0"
        values = "".join(f", toString(any({key}))" for key in keys)
        found = await self.clickhouse.rows(
            f"SELECT _partition_id, count(), ifNull(min({month}), 0), ifNull(max({month}), 0)"
            f"{values} FROM {self.source.table.sql} WHERE {self.where} GROUP BY _partition_id",
            EXACT,
        )
        partitions = [
            Partition(name, rows, dict(zip(keys, key, strict=True)), (first, last))
            for name, rows, first, last, *key in found
        ]
        return sorted(partitions, key=lambda partition: (partition.months, partition.id))

    async def hot_checksums(self, partitions: Sequence[Partition]) -> dict[str, Checksum]:
        return await self.checksums("_partition_id", self.hot(partitions)) if partitions else {}

    async def mirror_checksums(
        self, partitions: Sequence[Partition], *, checksum: bool = True
    ) -> dict[str, Checksum]:
        if not (partitions and self.iceberg):
            return {}
        return await self.checksums(self.source.partition_id, self.mirror(partitions), checksum)

    async def checksums(self, group: str, rows: str, checksum: bool = True) -> dict[str, Checksum]:
        return await checksums(self.clickhouse, self.hash if checksum else "0", rows, group)

    async def difference(self, partition: Partition) -> Difference:
        hot, mirror = self.hot([partition]), self.mirror([partition])
        # Few rows differ as a rule. Narrowing down to them keeps the exact query small.
        bucket = f"{self.hash} % {_BUCKETS}"
        left, right = await self.checksums(bucket, hot), await self.checksums(bucket, mirror)
        differing = [each for each in left | right if left.get(each) != right.get(each)]
        where = among(bucket, differing)
        counted = (
            f"SELECT {self.key} AS _hp_key, {self.hash} AS _hp_hash, "
            f"{self.source.is_void} AS _hp_void"
        )
        [counts] = await self.clickhouse.rows(
            "SELECT sum(extra), sum(lacking), countIf(extra AND lacking),"
            " countIf(NOT extra AND NOT void)"
            " FROM (SELECT sum(greatest(n, 0)) AS extra, sum(greatest(-n, 0)) AS lacking,"
            " min(void) AS void"
            " FROM (SELECT _hp_key, sum(_hp_sign) AS n, min(_hp_void) AS void"
            f" FROM ({counted}, toInt8(1) AS _hp_sign {hot} AND {where}"
            f" UNION ALL {counted}, toInt8(-1) AS _hp_sign {mirror} AND {where})"
            " GROUP BY _hp_key, _hp_hash HAVING n != 0) GROUP BY _hp_key)",
            EXACT,
        )
        only_hot, only_cold, changed, vanished = counts
        return Difference(only_hot, only_cold, changed, vanished, where)

    def surplus(self, partition: Partition, where: str) -> str:
        """The hot rows that are left when each mirrored row has cancelled one equal to it."""
        return (
            f"FROM (SELECT *, row_number() OVER (PARTITION BY _hp_hash) AS _hp_copy"
            f" FROM (SELECT {self.source.names}, {self.hash} AS _hp_hash"
            f" {self.hot([partition])} AND {where})) AS _hp_hot"
            f" LEFT JOIN (SELECT {self.hash} AS _hp_hash, count() AS _hp_copies"
            f" {self.mirror([partition])} AND {where} GROUP BY _hp_hash) AS _hp_cold"
            f" USING _hp_hash WHERE _hp_copy > ifNull(_hp_copies, 0)"
        )

    async def shares_keys_with_trimmed(self, partition: Partition) -> bool:
        if partition.id not in self.trimmed:
            return False
        shared = await self.clickhouse.value(
            f"SELECT count() {self.cold([partition])} AND NOT {self.mirrors([partition])}"
            f" AND {self.key} GLOBAL IN (SELECT {self.key} {self.hot([partition])})",
            EXACT,
        )
        return bool(shared)

    async def winning_keys(self, partition: Partition) -> list[str]:
        """Some keys whose hot row differs from the cold one and would replace it in a merge."""
        row = (
            f"SELECT {self.key} AS _hp_key, {self.hash} AS _hp_hash, "
            f"{self.source.version or 0} AS _hp_version"
        )
        found = await self.clickhouse.rows(
            f"SELECT _hp_key FROM ({row}, 1 AS _hp_hot {self.hot([partition])}"
            f" UNION ALL {row}, 0 AS _hp_hot {self.cold([partition])}) GROUP BY _hp_key"
            " HAVING argMax(_hp_hot, (_hp_version, _hp_hot))"
            " AND sumIf(_hp_hash, _hp_hot) != sumIf(_hp_hash, NOT _hp_hot)"
            f" LIMIT {KEYS_AT_ONCE}",
            EXACT,
        )
        return [key for [key] in found]
