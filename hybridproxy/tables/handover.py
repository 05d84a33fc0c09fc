"""The ledger's records as SQL over the rows of the lake, for the mover and for the views."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from hybridproxy.iceberg.storage import in_files
from hybridproxy.ledger.state import RangeRecord
from hybridproxy.sql.quote import among, negated

# From a part's name, such as 202501_4_9_1_12. ClickHouse evaluates them once for each block.
FIRST_BLOCK = "toInt64(extract(_part, '_([0-9]+)'))"
LAST_BLOCK = "toInt64(extract(_part, '_[0-9]+_([0-9]+)'))"
LAST_MUTATION = "toInt64OrZero(extract(_part, '^(?:[^_]+_){4}([0-9]+)'))"


def mirrored(records: Mapping[str, RangeRecord], range_id: str) -> str:
    """True of the lake rows that the hot table holds too."""
    by_since, files = defaultdict(list), []
    for name, record in records.items():
        by_since[record.already_cold].append(name)
        files += record.files  # each holds rows of one range
    terms = [
        among(range_id, names) + (f" AND {negated(since)}" if since else "")
        for since, names in by_since.items()
    ]
    return f"({' OR '.join([*terms, in_files(files)] if files else terms) or '0'})"
