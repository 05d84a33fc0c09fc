"""What a server is and what it can do, asked once for each connection."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import QUIET

_QUESTION = (
    "SELECT serverTimezone(), count() > 0 FROM system.columns "
    "WHERE database = 'system' AND table = 'functions' AND name = 'deterministic'"
)
_known: weakref.WeakKeyDictionary[ClickHouse, Capabilities] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Capabilities:
    timezone: str
    tells_determinism: bool  # system.functions says which functions are deterministic


async def capabilities_of(clickhouse: ClickHouse) -> Capabilities:
    if clickhouse not in _known:
        [row] = await clickhouse.rows(_QUESTION, QUIET)
        _known[clickhouse] = Capabilities(*row)
    return _known[clickhouse]


async def has_grant(clickhouse: ClickHouse, grant: str) -> bool:
    """Not remembered, since grants change."""
    return bool(int(await clickhouse.execute(f"CHECK GRANT {grant}", QUIET)))
