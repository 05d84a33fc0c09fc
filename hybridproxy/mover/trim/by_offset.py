"""Delete exported rows from among those that came later.

    ALTER TABLE t DELETE IN PARTITION ID '202501' WHERE day < '2025-04-01' AND _block_number <= 41

No insert and no merge changes which rows that names, so it needs no quiet moment.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybridproxy.clickhouse.servers import Server
from hybridproxy.ledger.ranges import HotRange, place
from hybridproxy.ledger.state import Trim
from hybridproxy.mover.mutation import OwnMutation
from hybridproxy.sql.quote import literal
from hybridproxy.tables.offsets import up_to_block


def commands(trim: Trim, ranges: Sequence[HotRange], server: Server, mutation: OwnMutation) -> str:
    deletes = []
    for one in ranges:
        for partition in one.partitions:
            if (last := one.offsets.get(place(server.shard, partition))) is not None:
                where = mutation.where(f"({trim.where}) AND {up_to_block(str(last))}")
                deletes.append(f"(DELETE IN PARTITION ID {literal(partition)} WHERE {where})")
    return ", ".join(deletes)
