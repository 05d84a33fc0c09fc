"""Know a hot row by where it came from.

With `enable_block_number_column`, a row keeps the number of the insert that brought it, through
merges and mutations. So one number for each partition of each shard, its *offset*, says which rows
were there at some moment. No later insert changes that set, whatever its rows hold.
"""

from __future__ import annotations

from hybridproxy.ledger.state import Offsets
from hybridproxy.sql.quote import literal
from hybridproxy.tables.handover import FIRST_BLOCK, LAST_BLOCK

SETTING = "enable_block_number_column"


def place_sql(shard: str, partition: str = "_partition_id") -> str:
    return f"concat(toString({shard}), '/', {partition})"


def shard_sql(is_distributed: bool) -> str:
    return "_shard_num" if is_distributed else "toUInt32(1)"


def up_to(offsets: Offsets, shard: str) -> str:
    """True of the rows that were there when the offsets were taken."""
    return up_to_block(_offset_sql(offsets, shard)) if offsets else "0"


def past(offsets: Offsets, shard: str) -> str:
    """True of all other rows. ClickHouse skips the parts that hold none."""
    if not offsets:
        return "1"
    last = _offset_sql(offsets, shard)
    return f"{LAST_BLOCK} > {last} AND NOT {up_to_block(last)}"


def _offset_sql(offsets: Offsets, shard: str) -> str:
    places, blocks = ", ".join(map(literal, offsets)), ", ".join(map(str, offsets.values()))
    typed = f"CAST([{blocks}], 'Array(Int64)')"
    return f"transform({place_sql(shard)}, [{places}], {typed}, toInt64(-1))"


def up_to_block(last: str) -> str:
    # The part's name lets ClickHouse skip newer parts. It also leaves out a part that was attached
    # since, whose rows may bear numbers from another table.
    return f"({FIRST_BLOCK} <= {last} AND toInt64(_block_number) <= {last})"
