"""The proxy's own statements may take any time, unless their server is frozen."""

import asyncio
import signal

import pytest

from hybridproxy.clickhouse import watchdog
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import UnreachableError


@pytest.fixture(autouse=True)
def _suspicious(monkeypatch):
    monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 0.02)


def test_a_silent_statement_goes_on_while_its_server_answers_others(pair):
    async def ask():
        async with ClickHouse(pair[0].url) as server:
            return await server.value("SELECT sleep(0.3) + 7")

    assert asyncio.run(ask()) == 7


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_statement_on_a_frozen_server_is_given_up(pair, monkeypatch, has_begun):
    node = pair[0]

    def freeze():
        monkeypatch.setattr(watchdog, "PROBE_SECONDS", 0.1)
        node.process.send_signal(signal.SIGSTOP)

    async def ask():
        if not has_begun:
            freeze()
        async with ClickHouse(node.url) as server, server.stream("SELECT * FROM numbers()") as rows:
            async for _ in rows:
                freeze()

    try:
        with pytest.raises(UnreachableError, match=f"{node.url} does not answer: timed out"):
            asyncio.run(ask())
    finally:
        node.process.send_signal(signal.SIGCONT)
