"""What a server is and what it can do, asked once for each connection."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.errors import HybridError
from hybridproxy.sql.quote import among

OLDEST = (25, 8)
_NEWER_SETTINGS = ("iceberg_delete_data_on_drop",)  # that we send, and the oldest lacks
_QUESTION = (
    "SELECT version(), serverTimezone(), (SELECT count() > 0 FROM system.columns "
    "WHERE database = 'system' AND table = 'functions' AND name = 'deterministic'), "
    f"(SELECT groupArray(name) FROM system.settings WHERE {among('name', _NEWER_SETTINGS)})"
)
_known: weakref.WeakKeyDictionary[ClickHouse, Capabilities] = weakref.WeakKeyDictionary()


class TooOldError(HybridError):
    """The server is of a release that hybridproxy does not work with."""


@dataclass(frozen=True)
class Capabilities:
    version: tuple[int, ...]
    timezone: str
    tells_determinism: bool  # system.functions says which functions are deterministic
    lacking_settings: frozenset[str]

    @property
    def misprunes_times(self) -> bool:
        """It skips Iceberg files that it needs, where a filter has a bound before 1970."""
        return self.version < (26, 3)

    @property
    def breaks_prewhere(self) -> bool:
        """Its Parquet reader loses a cast that both a filter and the result need."""
        return (25, 8) < self.version < (26, 11)

    def supported(self, settings: Mapping[str, str]) -> dict[str, str]:
        return {name: each for name, each in settings.items() if name not in self.lacking_settings}


async def capabilities_of(clickhouse: ClickHouse) -> Capabilities:
    if clickhouse not in _known:
        [[text, zone, determinism, settings]] = await clickhouse.rows(_QUESTION, QUIET)
        if (version := tuple(map(int, text.split(".")[:2]))) < OLDEST:
            raise TooOldError(
                f"ClickHouse at {clickhouse.url} is {text}, and hybridproxy needs "
                f"{'.'.join(map(str, OLDEST))} or newer."
            )
        lacking = frozenset(_NEWER_SETTINGS) - set(settings)
        _known[clickhouse] = Capabilities(version, zone, bool(determinism), lacking)
    return _known[clickhouse]


async def has_grant(clickhouse: ClickHouse, grant: str) -> bool:
    """Not remembered, since grants change."""
    return bool(int(await clickhouse.execute(f"CHECK GRANT {grant}", QUIET)))
