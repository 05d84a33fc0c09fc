"""Run the planner's probes on ClickHouse, and remember their results for a while."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.planner.probes import CLOCK_MARGIN, Probes, Rows

T = TypeVar("T")

LIFETIME = 600
_LIFETIME_BY_THE_CLOCK = CLOCK_MARGIN / 3
_LIFETIME_OF_AN_ERROR = 5
_MAX_CHARACTERS = 8 * 2**20


class _ProbeResult(NamedTuple):
    rows: Rows | None
    expires: float
    size: int


def used_params(sql: str, params: Mapping[str, str]) -> Hashable:
    return tuple(sorted(item for item in params.items() if item[0] in sql)) if "{" in sql else ()


class ProbeCache:
    def __init__(self) -> None:
        self._known: LRUCache[Hashable, _ProbeResult] = LRUCache(_MAX_CHARACTERS, lambda a: a.size)

    async def settle(
        self,
        work: Callable[[Probes], Awaitable[T]],
        run: Callable[[str], Awaitable[Rows]],
        scope: Hashable,
        params: Mapping[str, str],
    ) -> tuple[T, float]:
        """Repeat `work` until it needs no further probe. Also gives when its result expires."""
        expires = time.monotonic() + LIFETIME

        def recall(question: str) -> Rows | None:
            nonlocal expires
            known = self._known[scope, question, used_params(question, params)]
            if known.expires < started:
                raise KeyError(question)
            expires = min(expires, known.expires)
            return known.rows

        async def learn(question: str, by_the_clock: bool) -> None:
            nonlocal expires
            until = time.monotonic() + (_LIFETIME_BY_THE_CLOCK if by_the_clock else LIFETIME)
            try:
                rows: Rows | None = await run(question)
            except (ClickHouseError, OverflowError):
                rows, until = None, time.monotonic() + _LIFETIME_OF_AN_ERROR
            probes.answers[question], expires = rows, min(expires, until)
            if (size := 500 + len(question) + len(str(rows))) <= _MAX_CHARACTERS:
                key = (scope, question, used_params(question, params))
                self._known[key] = _ProbeResult(rows, until, size)

        started, probes = time.monotonic(), Probes(recall)
        while True:
            result = await work(probes)
            if not probes.open:
                return result, expires
            questions, probes.open = probes.open, {}
            await asyncio.gather(*(learn(*question) for question in questions.items()))
