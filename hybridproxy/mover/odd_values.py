"""Name the column and the row that keep an export from being committed."""

from __future__ import annotations

from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError, brief
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.errors import HybridError
from hybridproxy.model import Column
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.sql.quote import identifier, readable
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.validate.checksum import checksums, row_hash

_BUCKETS = 8192
_SHOWN_CHARACTERS = 120
_SHOWN_COLUMNS = 4


@dataclass(frozen=True)
class OddValues:
    """Among the rows of one export. `rows` begins with FROM, and ends in a WHERE condition."""

    clickhouse: ClickHouse
    source: HotTable
    rows: str

    async def unfit(self, column: Column, hashed: int, why: str) -> HybridError:
        """For a value that could not be written, in the row of that hash."""
        return await self._error(column, f"AND {self.source.hash} = {hashed}", why)

    async def misread(self, written: str) -> HybridError | None:
        """For a value that comes back otherwise from the files that `written` reads, or not at
        all. None if no one column is at fault."""
        for column in self.source.columns:
            hashed = row_hash([column])
            bucket = f"{hashed} % {_BUCKETS}"
            try:
                back = await checksums(self.clickhouse, hashed, written, bucket)
            except ClickHouseError as error:
                if error.code in NOT_ABOUT_THE_STATEMENT:
                    return None
                return await self._unreadable(column, error)
            sent = await checksums(self.clickhouse, hashed, self.rows, bucket)
            if sum(c.rows for c in sent.values()) != sum(c.rows for c in back.values()):
                return None
            for number in (number for number in sent if sent[number] != back.get(number)):
                near = f"{bucket} = {int(number)}"
                odd = (
                    f"AND {near} AND {hashed} GLOBAL NOT IN (SELECT {hashed} {written} AND {near})"
                )
                if await self.clickhouse.rows(f"SELECT 1 {self.rows} {odd} LIMIT 1", EXACT):
                    return await self._error(column, odd, "would read back as another value")
        return None

    async def _unreadable(self, column: Column, error: ClickHouseError) -> HybridError | None:
        """ClickHouse refuses dates and times out of its range, so the farthest is at fault."""
        if not any(each.is_date or each.is_time for each in parse_type(column.type).walk()):
            return None
        name = identifier(column.name)
        if parse_type(column.type).core.is_container:
            return await self._error(column, "AND 0", f"does not read back: {brief(error)}")
        farthest = f"AND isNotNull({name}) ORDER BY abs(toInt64({name})) DESC"
        return await self._error(column, farthest, f"does not read back: {brief(error)}")

    async def _error(self, column: Column, which: str, why: str) -> HybridError:
        """`which` follows `rows`, and picks the row."""
        source, keys = self.source, self._keys(column)
        shown = ", ".join(_as_literal(each) for each in (column, *keys))
        found = await self.clickhouse.rows(f"SELECT {shown} {self.rows} {which} LIMIT 1", EXACT)
        where = "It has a value"
        if found:
            [[value, *key]] = found
            pairs = (f"{readable(c.name)} = {_cut(v)}" for c, v in zip(keys, key, strict=True))
            where = f"The row with {' AND '.join(pairs)} has" if keys else "A row has"
            where += f" the value {_cut(value)}"
        return HybridError(
            f"Column {column.name} of {source.table} does not fit the lake, so its rows were not "
            f"committed.\n{where}, which {why}.\nCorrect or delete such rows, by an ALTER TABLE "
            "through the proxy, and move again."
        )

    def _keys(self, column: Column) -> list[Column]:
        """The columns by which a person can find a row."""
        source = self.source
        named = columns_in(" ".join([*source.merging.partition_key, *source.sorting_key]))
        others = [c for c in source.columns if c != column and _is_scalar(c)]
        return sorted(others, key=lambda each: each.name not in named)[:_SHOWN_COLUMNS]


def _is_scalar(column: Column) -> bool:
    kind = parse_type(column.type)
    return not (kind.is_opaque or kind.core.is_container or kind.core.name == "AggregateFunction")


def _as_literal(column: Column) -> str:
    """A time out of range prints as the last one in range, so its number goes along."""
    name, core = identifier(column.name), parse_type(column.type).core
    text = f"formatRowNoNewline('Values', {name})"
    text = f"substring({text}, 2, length({text}) - 2)"
    if core.is_date or core.is_time:
        number = f"ifNull(toInt64({name}), 0)"
        limit = 120_000 if core.is_date else 10**10
        unit = "days" if core.is_date else "seconds"
        remark = f"concat(' /* ', toString({number}), ' {unit} from 1970 */')"
        return f"concat({text}, if(abs({number}) > {limit}, {remark}, ''))"
    return text


def _cut(literal: str) -> str:
    """On one line, with what cannot be printed escaped."""
    text = literal.encode(errors="surrogateescape").decode(errors="backslashreplace")
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
