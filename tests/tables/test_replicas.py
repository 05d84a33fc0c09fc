"""Several upstream replicas, and servers that stop and start."""

import signal
import subprocess
import sys

import pytest

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.embedded.node import EmbeddedNode, running
from hybridproxy.model import digest
from hybridproxy.tables.publish.build import Build
from tests.tables.lab import DAYS, WHOLE


@pytest.fixture
def twin(lab):
    """A second replica with the same tables."""
    lab.overlapping()
    node = EmbeddedNode(folder=lab.folder / "twin", timezone="Europe/Berlin")
    with running([node]):
        node.sql(f"CREATE DATABASE {lab.database}")
        for table in ("hot", "cold"):
            node.sql(
                f"CREATE TABLE {lab.database}.{table} ENGINE = MergeTree ORDER BY id AS {DAYS}"
            )
        yield node


def both(lab, twin, **options):
    config = lab.config(**options)
    config["upstream"]["replicas"] = [twin.url]
    return config


def view_on(node, lab):
    return node.sql(f"SHOW CREATE {lab.name} FORMAT TSVRaw")


@pytest.mark.slow
def test_a_replica_that_comes_back_catches_up(lab, twin):
    served = lab.serve(both(lab, twin))
    served.until(lambda: served.registry.serves(twin.url))
    assert view_on(twin, lab) == view_on(lab.stack.initiator, lab)
    twin.stop()
    served.edit(w="2025-07-20")
    served.publishes(w="2025-07-20")
    served.until(lambda: served.registry.ready and not served.registry.serves(twin.url))
    assert lab.with_publisher(both(lab, twin), lambda p: p.deployment.lagging(lab.name)) == [
        twin.url
    ]
    twin.start()
    served.until(lambda: served.registry.serves(twin.url))
    assert "toDate('2025-07-20')" in view_on(twin, lab)
    assert twin.sql(f"SELECT count(), sum(id) FROM {lab.name}") == WHOLE


@pytest.mark.heavy  # it waits out a time limit
@pytest.mark.parametrize("while_publishing", [False, True])
def test_a_replica_that_hangs_does_not_stop_edits(lab, twin, while_publishing, monkeypatch):
    served = lab.serve(both(lab, twin))
    served.until(lambda: served.registry.serves(twin.url))
    switch = Build.switch

    async def hang_first(build, definition):
        monkeypatch.undo()
        twin.process.send_signal(signal.SIGSTOP)
        await switch(build, definition)

    if while_publishing:
        served.reconcile()
        monkeypatch.setattr(Build, "switch", hang_first)
    else:
        twin.process.send_signal(signal.SIGSTOP)
        served.until(lambda: not served.registry.serves(twin.url))
    served.edit(w="2025-07-20")
    served.publishes(w="2025-07-20")
    twin.process.send_signal(signal.SIGCONT)
    served.until(lambda: served.registry.serves(twin.url))
    assert "toDate('2025-07-20')" in view_on(twin, lab)


def test_a_replica_without_a_source_is_not_served(lab, twin):
    served = lab.serve(both(lab, twin))
    twin.sql(f"RENAME TABLE {lab.database}.cold TO {lab.database}.away")
    assert twin.url in served.refusal()
    served.until(lambda: served.registry.ready and not served.registry.serves(twin.url))
    assert not served.table.segments[1].missing
    twin.sql(f"RENAME TABLE {lab.database}.away TO {lab.database}.cold")
    served.until(lambda: served.registry.serves(twin.url))


def test_a_column_that_is_added_during_the_first_publication_is_followed(lab, monkeypatch):
    lab.overlapping()
    switch = Build.switch

    async def alter_first(build, definition):
        monkeypatch.undo()
        lab.sql("ALTER TABLE hot ADD COLUMN note String")
        await switch(build, definition)

    monkeypatch.setattr(Build, "switch", alter_first)
    served = lab.serve(lab.config())
    served.until(lambda: len(served.table.columns) == 3)


def test_a_column_counts_once_every_replica_has_it(lab, twin):
    lab.sql("ALTER TABLE hot ADD COLUMN note String")
    served = lab.serve(both(lab, twin))
    assert len(served.table.columns) == 2
    twin.sql(f"ALTER TABLE {lab.database}.hot ADD COLUMN note String")
    served.until(lambda: len(served.table.columns) == 3)


@pytest.mark.slow
def test_it_waits_for_clickhouse_and_recovers_after_a_restart(lab, twin):
    twin.stop()
    served = lab.start(lab.config() | {"upstream": {"url": twin.url}, "trim_grace": "4s"})
    assert "does not answer" in served.refusal()
    assert not served.registry.ready
    twin.start()
    served.ready().edit(w="2025-03-01")
    served.publishes(w="2025-03-01")
    twin.stop()
    served.until(lambda: not served.registry.ready and not served.registry.is_fresh(lab.name))
    twin.start()
    served.until(lambda: served.registry.ready and served.registry.is_fresh(lab.name))
    view = view_on(twin, lab)
    twin.sql(f"DROP VIEW {lab.name}")
    served.until(lambda: twin.sql(f"EXISTS {lab.name}") == "1\n")
    assert view_on(twin, lab) == view


HOLDER = """
import asyncio, sys
from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.lock import locked
async def hold():
    async with locked([ClickHouse(sys.argv[1])], sys.argv[2], "it", 0):
        print(flush=True)
        await asyncio.sleep(600)
asyncio.run(hold())
"""


def test_a_killed_holder_frees_the_lock(lab):
    command = [
        sys.executable,
        "-c",
        HOLDER,
        lab.stack.initiator.url,
        f"hybridproxy-x-{digest(lab.name)}",
    ]

    def take(wait):
        async def work(publisher):
            async with publisher.deployment.lock(lab.name, "x", wait) as lock:
                lock.check()

        lab.with_publisher(lab.config(), work)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(BusyError):
                take(0.3)
        finally:
            holder.kill()
    take(30)
