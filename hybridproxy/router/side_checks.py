"""Ask a replica several small questions in one statement, as the proxy's own account."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.readings import Reading

_SETTINGS = {**EXACT, **QUIET, "output_format_json_named_tuples_as_objects": "0"}
_DISTINCT_LISTS = 4096


class SideChecks:
    """Queries that arrive together with the same questions share one statement."""

    def __init__(self, server: ClickHouse) -> None:
        self._server = server
        self._readings: LRUCache[tuple[str, ...], Reading[dict[str, Any]]] = LRUCache(
            _DISTINCT_LISTS
        )

    async def ask(self, questions: Sequence[str]) -> dict[str, Any]:
        """Each is a SELECT of one value. One that fails is answered with None."""
        key = tuple(questions)
        if key not in self._readings:
            self._readings[key] = Reading(functools.partial(self._fetch, key), {})
        return await self._readings[key].read()

    async def _fetch(self, questions: Sequence[str]) -> dict[str, Any]:
        items = ", ".join(f"({each}) AS answer{number}" for number, each in enumerate(questions))
        try:
            [row] = await self._server.rows(f"SELECT {items}", _SETTINGS)
        except ClickHouseError:
            if len(questions) == 1:
                return {questions[0]: None}
            apart = await asyncio.gather(*(self._fetch([each]) for each in questions))
            return {question: answer for found in apart for question, answer in found.items()}
        return dict(zip(questions, row, strict=True))
