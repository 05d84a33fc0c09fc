"""Two movers that share no server, as on the two sides of a partition, or behind a balancer."""

import asyncio
import copy
import signal

import pytest

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.config.load import load
from hybridproxy.embedded.node import EmbeddedNode, running, wait_until
from hybridproxy.iceberg import turn
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.ledger.encoding import decode
from hybridproxy.mover import lock
from hybridproxy.mover.progress import Progress
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import OvertakenError
from hybridproxy.tables.publish import publisher
from tests.mover.mortal import Mortal
from tests.mover.tiering import KEEPER
from tests.support.proxy import write_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def initiator(nodes):
    """A further server in front of the shards. Its folder contains the first one's warehouse."""
    first = nodes[0]
    node = EmbeddedNode(
        folder=first.folder.parent, clusters=first.clusters, timezone=first.timezone, users=KEEPER
    )
    with running([node]):
        node.sql("CREATE DATABASE db")
        yield node


@pytest.fixture
def other(table, initiator):
    """The same table, by a file that names that server."""
    other = copy.copy(table)
    engine = f"Distributed(main, db, {table.stem}_local)"
    initiator.sql(f"CREATE TABLE {table.hot} ({table.columns}) ENGINE = {engine}")
    config = table.config()
    config["upstream"]["url"] = initiator.url
    other.path = write_config(config, table.folder)
    return other


def with_deployment(table, work):
    async def run():
        config = load(table.path)
        async with Deployment(config) as deployment:
            await work(deployment, config.find_table(table.name))

    asyncio.run(run())


async def take_the_turn(deployment, name):
    async with lock.mover_lock(deployment, name, Progress(), wait=False):
        pass


def holder(table):
    return decode(table.iceberg().properties, "lake").holder


def test_a_living_mover_keeps_its_turn_until_it_ends(table, other, monkeypatch):
    preview, refusals = IcebergTable.preview, []
    monkeypatch.setattr(turn, "PULSE_SECONDS", 0.1)

    def after_a_rivals_try(*arguments):
        with pytest.raises(BusyError) as refusal:
            with_deployment(other, take_the_turn)
        refusals.append(refusal)
        return preview(*arguments)

    monkeypatch.setattr(IcebergTable, "preview", after_a_rivals_try)
    table.move("2025-02-01")
    assert refusals
    assert holder(table) is None
    assert sorted(table.stored_files()) == sorted(table.data_files())
    table.assert_right()


def test_a_dead_mover_is_waited_for_only_from_another_server(table, other, monkeypatch):
    assert Mortal(table, "move", "hot_from", "2025-02-01", at="_close").wait() < 0
    assert holder(table)
    assert "Waiting for a mover on" not in table.move("2025-02-01")
    assert Mortal(table, "move", "hot_from", "2025-03-01", at="_close").wait() < 0
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    assert "Waiting for a mover on" in other.move("2025-03-01")
    table.publish()
    table.assert_right()
    assert sorted(table.stored_files()) == sorted(table.data_files())


def test_a_silent_mover_that_wakes_commits_nothing(table, other, monkeypatch):
    sleeper = Mortal(table, "move", "hot_from", "2025-02-01", at="_close", sign=signal.SIGSTOP)
    wait_until(lambda: sleeper.signalled, "the pause")
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    other.move("2025-03-01")
    committed = table.iceberg().metadata_location
    assert sleeper.resume() == 1, sleeper.output
    assert table.iceberg().metadata_location == committed
    # The first server's view still reads those rows from the hot table.
    assert "serves an older definition" in other.trim(fails=True)
    table.publish()
    other.trim()
    table.assert_right()


def test_no_watermark_is_published_once_another_mover_has_committed(table, monkeypatch):
    verify = publisher.verify

    async def while_a_rival_begins(*arguments):
        await verify(*arguments)
        with turn.holding("lake", f"lake.{table.stem}", turn.Turn(["elsewhere"])):
            rival = IcebergTable(table.iceberg())
            rival.begin()
            rival.end()

    async def edit(deployment, name):
        await publisher.Publisher(deployment).set_watermark(name, "hot_from", "2025-01-01")

    table.move("2025-02-01")
    monkeypatch.setattr(publisher, "verify", while_a_rival_begins)
    assert "Another mover has taken over" in table.move("2025-03-01", fails=True)
    with pytest.raises(OvertakenError):
        with_deployment(table, edit)
    monkeypatch.undo()
    assert "moved from 2025-02-01" in table.move("2025-03-01")
    table.assert_right()
