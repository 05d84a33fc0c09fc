"""What a proxy would know of the tables, learnt without publishing anything."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from hybridproxy.config.schema import Config
from hybridproxy.model import TableName
from hybridproxy.tables.runtime.registry import Registry
from hybridproxy.tables.witness.conflicts import witnessed_now
from hybridproxy.tables.witness.record import Witnessed


class ReadOnlyRegistry(Registry):
    def __init__(self, config_path: Path, config: Config) -> None:
        super().__init__(config_path, config, publish=False)
        self._heard: dict[TableName, Witnessed] = {}

    async def follow(self, name: TableName) -> None:
        """A proxy would publish that a change did not reach the lake. This only remembers it."""
        await self.look()
        definition, _ = self.published(name)
        heard = await witnessed_now(self.deployment, definition)
        if heard.witnessed and not heard.bypasses:
            self._heard[name] = heard.witnessed

    def witnessed(self, name: TableName) -> Witnessed | None:
        return self._heard.get(name) or super().witnessed(name)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Within it, the definitions and snapshots are as fresh as a running proxy's."""
        await self.refresh()
        watcher = asyncio.create_task(self.run())
        try:
            await self.refresh()  # opening a catalog takes so long that the first look is stale
            yield
        finally:
            watcher.cancel()
            await asyncio.gather(watcher, return_exceptions=True)
