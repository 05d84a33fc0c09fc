"""Whether a row can still appear at or below an offset.

An insert into a Replicated table draws its block number before it commits, so a lower number may
come after a higher one. An offset is *sealed* once that cannot happen: no merge spans a number that
is drawn and not committed, and no mutation is done before all lower numbers are settled.
"""

from __future__ import annotations

from collections.abc import Iterable


def is_sealed(offset: int, spans: Iterable[tuple[int, int]], last_done_mutation: int = -1) -> bool:
    """`spans` are the first and last block numbers of one replica's parts in the partition."""
    settled = last_done_mutation
    for first, last in sorted(spans):
        if first <= settled + 1:
            settled = max(settled, last)
    return settled >= offset
