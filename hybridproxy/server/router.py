"""Decides what ClickHouse runs for a call."""

from __future__ import annotations

from typing import Any

from hybridproxy.server.call import Call, Route


class Router:
    cache_bytes = 0
    cache_entries = 0

    def __init__(self, registry: Any, workers: int = 1) -> None:
        self._registry = registry

    def concerns(self, text: bytes) -> bool:
        """False means that the statement, with its param_* values, names no hybrid table."""
        return any(name.name.encode() in text for name in self._registry.tables)

    async def route(self, call: Call) -> Route:
        return Route("view")

    async def explain(self, sql: str, database: str = "") -> str:
        """What `hybridproxy explain` prints, under the proxy's own account. Runs no user SQL."""
        raise NotImplementedError

    async def close(self) -> None:
        pass
