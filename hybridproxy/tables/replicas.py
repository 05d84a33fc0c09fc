"""The proxy's own connections to the upstream replicas."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.tables.ddl.objects import Inventory, survey

_ANSWER_SECONDS = 10


class Replicas:
    def __init__(self, upstream: Upstream) -> None:
        self._connect(upstream)

    def _connect(self, upstream: Upstream) -> None:
        self._upstream = upstream
        # Sorted, so that every process takes its locks in one order.
        self.urls = sorted(upstream.urls)
        self.all = [connect(upstream, url) for url in self.urls]
        self.answering = self.all[0]
        self._hanging: set[ClickHouse] = set()

    @property
    def awake(self) -> list[ClickHouse]:
        """Without those that left the last question unanswered, and would make each step wait."""
        return [replica for replica in self.all if replica not in self._hanging] or self.all

    async def reconfigure(self, upstream: Upstream) -> None:
        if upstream != self._upstream:
            old = self.all
            self._connect(upstream)
            for replica in old:
                await replica.close()

    async def close(self) -> None:
        for replica in self.all:
            await replica.close()

    async def survey(self, names: Collection[TableName]) -> dict[str, Inventory]:
        """By URL, of those that answer. Raises if none does."""
        replicas = self.all
        asked = (self.ask(replica, names) for replica in replicas)
        found = dict(zip(replicas, await asyncio.gather(*asked), strict=True))
        answers = {key: value for key, value in found.items() if isinstance(value, dict)}
        if not answers:
            raise next(value for value in found.values() if isinstance(value, HybridError))
        self.answering = next(iter(answers))
        return {replica.url: inventory for replica, inventory in answers.items()}

    async def ask(
        self, replica: ClickHouse, names: Collection[TableName], others: Collection[TableName] = ()
    ) -> Inventory | HybridError:
        try:
            inventory = await asyncio.wait_for(survey(replica, names, others), _ANSWER_SECONDS)
        except TimeoutError:
            self._hanging.add(replica)
            return UnreachableError(f"ClickHouse at {replica.url} does not answer: timed out")
        except HybridError as error:
            return error
        self._hanging.discard(replica)
        return inventory
