"""The proxy's own connections to the upstream replicas, and which of them answer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.clickhouse.errors import UnreachableError
from hybridproxy.clickhouse.settings import ANSWER_SECONDS
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError

T = TypeVar("T")


class Replicas:
    def __init__(self, upstream: Upstream) -> None:
        self._connect(upstream)

    def _connect(self, upstream: Upstream) -> None:
        self.upstream = upstream
        # Sorted, so that every process takes its locks in one order.
        self.urls = sorted(upstream.urls)
        self.all = [connect(upstream, url) for url in self.urls]
        self.answering = self.all[0]
        self._hanging: set[ClickHouse] = set()

    @property
    def awake(self) -> list[ClickHouse]:
        """Without those that left the last question unanswered, and would make each step wait."""
        return [replica for replica in self.all if not self.hangs(replica)] or self.all

    def hangs(self, replica: ClickHouse) -> bool:
        return replica in self._hanging

    @property
    def is_slow(self) -> bool:
        """Whether one left the last question unanswered, as under load, without refusing it."""
        return bool(self._hanging)

    async def reconfigure(self, upstream: Upstream) -> None:
        if upstream != self.upstream:
            old = self.all
            self._connect(upstream)
            for replica in old:
                await replica.close()

    async def close(self) -> None:
        for replica in self.all:
            await replica.close()

    async def ask_all(self, question: Callable[[ClickHouse], Awaitable[T]]) -> dict[str, T]:
        """By URL, of those that answer. Raises if none does."""
        replicas = self.all
        found = await asyncio.gather(*(self.ask(replica, question) for replica in replicas))
        answers = {
            replica: answer
            for replica, answer in zip(replicas, found, strict=True)
            if not isinstance(answer, HybridError)
        }
        if not answers:
            raise next(each for each in found if isinstance(each, HybridError))
        self.answering = next(iter(answers))
        return {replica.url: answer for replica, answer in answers.items()}

    async def ask(
        self, replica: ClickHouse, question: Callable[[ClickHouse], Awaitable[T]]
    ) -> T | HybridError:
        try:
            answer = await asyncio.wait_for(question(replica), ANSWER_SECONDS)
        except TimeoutError:
            self._hanging.add(replica)
            if self.answering is replica:
                self.answering = self.awake[0]
            return UnreachableError(f"ClickHouse at {replica.url} does not answer: timed out")
        except HybridError as error:
            self._hanging.discard(replica)
            return error
        self._hanging.discard(replica)
        return answer
