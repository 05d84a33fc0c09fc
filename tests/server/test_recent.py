"""What is remembered of callers is never older than its limit, and busy ones never wait for it."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from hybridproxy import readings
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.router import recent


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(readings, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def answers_at(clock, moments, *, fails=(), **options):
    """Each fetch gives the next number."""
    numbers, known = itertools.count(), recent.Recent(5)

    async def fetch():
        if (number := next(numbers)) in fails:
            raise ClickHouseError(516, "no")
        return number

    async def ask():
        found = []
        for clock.now in moments:
            found.append(await known.get("key", fetch, **options))
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return found

    return asyncio.run(ask())


def test_an_answer_in_use_is_renewed_ahead(clock):
    assert answers_at(clock, [0, 1, 3, 4, 6, 7, 20]) == [0, 0, 0, 1, 1, 2, 3]


def test_without_renewal_it_expires(clock):
    assert answers_at(clock, [0, 3, 4, 5], renew=False) == [0, 0, 0, 1]


def test_a_failed_renewal_does_not_extend_it(clock):
    assert answers_at(clock, [0, 3, 5], fails=[1]) == [0, 0, 2]


def test_what_was_being_fetched_is_forgotten_too():
    known, numbers = recent.Recent(5), itertools.count()

    async def fetch():
        known.forget()
        return next(numbers)

    assert [asyncio.run(known.get("key", fetch)) for _ in range(2)] == [0, 1]
