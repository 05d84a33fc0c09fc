"""After a change of grants or roles, queries wait until the objects over the lake have followed."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError, brief
from hybridproxy.clickhouse.settings import QUIET
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.tables.access import RIGHTS_CHANGED
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.runtime.registry import Registry

_PATIENCE_SECONDS = 30
_PAUSE_SECONDS = 0.2


def is_guarded(registry: Registry, name: TableName) -> bool:
    """Whether a plan that reads its lake fails while its objects lag behind the grants."""
    if name not in registry.tables:
        return False
    definition, _ = registry.published(name)
    return definition.has_policies or any(segment.access for segment in definition.segments)


async def is_closed(server: ClickHouse, definition: Definition) -> bool:
    """Whether its objects fail, since they were made for other grants or row policies."""
    fenced = [segment.relation for segment in definition.segments if segment.access]
    questions = [f"SELECT 1 FROM {relation.sql} LIMIT 1" for relation in fenced]
    if definition.guard:
        questions.append(f"SELECT open FROM {definition.guard.sql}")
    try:
        for question in questions:
            await server.execute(question, QUIET)
    except ClickHouseError as error:
        return brief(error).startswith(RIGHTS_CHANGED)
    return False


class KnownRights:
    """Of one replica: the digest of all grants under which each table was last found to open."""

    def __init__(self, server: ClickHouse) -> None:
        self._server = server
        self._digests: dict[TableName, str] = {}

    async def have_changed(
        self, registry: Registry, names: Collection[TableName], digest: str | None
    ) -> bool:
        """If so, it returns once the tables' objects have followed. Then plan again."""
        changed = False
        for name in names:
            known = self._digests.get(name)
            if digest is not None and known != digest:
                waited = await self._until_open(registry, name)
                changed = changed or waited or known is not None
                self._digests[name] = digest
        return changed

    async def _until_open(self, registry: Registry, name: TableName) -> bool:
        """Whether it had to wait. Past its patience, the caller gets the objects' own error."""
        deadline, waited = time.monotonic() + _PATIENCE_SECONDS, False
        while time.monotonic() < deadline and await self._is_closed(registry, name):
            waited = True
            with contextlib.suppress(HybridError, TimeoutError):
                await asyncio.wait_for(asyncio.shield(registry.follow(name)), _PATIENCE_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)
        if waited:
            await registry.look()
        return waited

    async def _is_closed(self, registry: Registry, name: TableName) -> bool:
        if not is_guarded(registry, name):
            return False
        definition, _ = registry.published(name)
        return await is_closed(self._server, definition)
