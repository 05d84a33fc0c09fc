"""Run the planner's probes on ClickHouse, and remember their results for a while."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.planner.probes import CLOCK_MARGIN, Probes, Rows
from hybridproxy.readings import Expiring, from_now

T = TypeVar("T")

LIFETIME = 600
_LIFETIME_BY_THE_CLOCK = CLOCK_MARGIN / 3
_LIFETIME_OF_AN_ERROR = 5
_MAX_CHARACTERS = 8 * 2**20


class _ProbeResult(NamedTuple):
    rows: Expiring[Rows | None]  # None if ClickHouse refused the question
    size: int


def used_params(sql: str, params: Mapping[str, str]) -> Hashable:
    """The parameters that the SQL may use, as part of a cache's key."""
    if "{" not in sql:
        return ()
    return tuple(sorted((name, value) for name, value in params.items() if name in sql))


class ProbeCache:
    def __init__(self) -> None:
        self._known: LRUCache[Hashable, _ProbeResult] = LRUCache(_MAX_CHARACTERS, lambda a: a.size)

    async def answer_until_done(
        self,
        work: Callable[[Probes], Awaitable[T]],
        run: Callable[[str], Awaitable[Rows]],
        scope: Hashable,
        params: Mapping[str, str],
    ) -> Expiring[T]:
        """Repeat `work` until it needs no further probe. Its result expires with their answers."""
        started = time.monotonic()
        expiries = [from_now(LIFETIME)]

        def key_of(question: str) -> Hashable:
            return scope, question, used_params(question, params)

        def recall(question: str) -> Rows | None:
            known = self._known[key_of(question)].rows
            if known.expires_at < started:
                raise KeyError(question)
            expiries.append(known.expires_at)
            return known.value

        async def learn(question: str, by_the_clock: bool) -> None:
            expires_at = from_now(_LIFETIME_BY_THE_CLOCK if by_the_clock else LIFETIME)
            try:
                rows: Rows | None = await run(question)
            except (ClickHouseError, OverflowError):
                rows = None
                expires_at = from_now(_LIFETIME_OF_AN_ERROR)
            probes.answers[question] = rows
            expiries.append(expires_at)
            size = 500 + len(question) + len(str(rows))
            if size <= _MAX_CHARACTERS:
                self._known[key_of(question)] = _ProbeResult(Expiring(rows, expires_at), size)

        probes = Probes(recall)
        while True:
            result = await work(probes)
            if not probes.open:
                return Expiring(result, min(expiries))
            questions, probes.open = probes.open, {}
            await asyncio.gather(*(learn(*question) for question in questions.items()))
