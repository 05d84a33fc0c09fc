"""Know a hot row by where it came from.

With `enable_block_number_column`, a row keeps the number of the insert that brought it, through
merges and mutations. So one number for each partition of each shard, its *offset*, says which rows
were there at some moment. No later insert changes that set, whatever its rows hold.

An engine that folds a later row into an earlier one keeps the earlier number. There an offset holds
only until a merge has crossed it.
"""

from __future__ import annotations

from hybridproxy.ledger.state import Offsets
from hybridproxy.sql.quote import literal
from hybridproxy.tables.handover import FIRST_BLOCK, LAST_BLOCK, LAST_MUTATION

SETTING = "enable_block_number_column"


def place_sql(shard: str, partition: str = "_partition_id") -> str:
    return f"concat(toString({shard}), '/', {partition})"


def shard_sql(is_distributed: bool) -> str:
    return "_shard_num" if is_distributed else "toUInt32(1)"


def up_to(offsets: Offsets, shard: str) -> str:
    """True of the rows that were there when the offsets were taken."""
    return up_to_block(_offset_sql(offsets, shard)) if offsets else "0"


def up_to_block(last: str) -> str:
    # The part's name lets ClickHouse skip newer parts. It also leaves out a part that was attached
    # since, whose rows may bear numbers from another table.
    return f"({FIRST_BLOCK} <= {last} AND toInt64(_block_number) <= {last})"


def past(offsets: Offsets, shard: str) -> str:
    """True of all other rows. ClickHouse skips the parts that hold none."""
    if not offsets:
        return "1"
    return f"{ends_past(offsets, shard)} AND NOT {up_to(offsets, shard)}"


def begins_up_to(offsets: Offsets, shard: str) -> str:
    """True in the parts that have taken in an insert up to the offsets."""
    return f"{FIRST_BLOCK} <= {_offset_sql(offsets, shard)}"


def ends_past(offsets: Offsets, shard: str) -> str:
    """True in the parts that have taken in a later insert."""
    return f"{LAST_BLOCK} > {_offset_sql(offsets, shard)}"


def crossed(offsets: Offsets, shard: str, exported: str) -> str:
    """True where a merge may have folded later rows into those up to the offsets that satisfy
    `exported`. A part that a trim's mutation has rid of those may merge as it likes."""
    return crosses_block(_offset_sql(offsets, shard), exported)


def crosses_block(last: str, exported: str) -> str:
    is_exported = f"ifNull(({exported}), 0) AND toInt64(_block_number) <= {last}"
    return (
        f"({FIRST_BLOCK} <= {last} AND {LAST_BLOCK} > {last} "
        f"AND ({LAST_MUTATION} <= {last} OR ({is_exported})))"
    )


def _offset_sql(offsets: Offsets, shard: str) -> str:
    places, blocks = ", ".join(map(literal, offsets)), ", ".join(map(str, offsets.values()))
    typed = f"CAST([{blocks}], 'Array(Int64)')"
    return f"transform({place_sql(shard)}, [{places}], {typed}, toInt64(-1))"
