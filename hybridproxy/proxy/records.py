"""Hands query records on in batches: one by one they would cost a tenth of a small query."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from hybridproxy.observability.telemetry import QueryRecord

_BATCH_SECONDS = 0.05


class Records:
    def __init__(self, deliver: Callable[[list[QueryRecord]], None]) -> None:
        self._deliver = deliver
        self._batch: list[QueryRecord] = []

    def add(self, record: QueryRecord) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._batch.append(record)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        self._deliver(batch)
