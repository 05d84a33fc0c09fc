"""A publisher that has lost its lock without noticing cannot put an older view back."""

import pytest

from hybridproxy.clickhouse.lock import Lock
from hybridproxy.tables.ddl.objects import ReplicaObjects
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import OvertakenError
from hybridproxy.tables.publish.publisher import Publisher


@pytest.mark.parametrize("paused_before", ["_refuse_newer", "_change"])
def test_a_publisher_that_was_overtaken_replaces_no_view(lab, monkeypatch, paused_before):
    lab.overlapping()
    original = getattr(ReplicaObjects, paused_before)

    async def work(publisher):
        async def after_a_rival(*arguments):
            monkeypatch.setattr(ReplicaObjects, paused_before, original)
            lab.sql("KILL QUERY WHERE match(query_id, '^hybridproxy-(objects|watermarks)') SYNC")
            async with Deployment(publisher.deployment.config) as elsewhere:
                await Publisher(elsewhere).set_watermark(lab.name, "w", "2025-07-20")
            return await original(*arguments)

        await publisher.ensure(lab.name)
        monkeypatch.setattr(Lock, "check", lambda _: None)
        monkeypatch.setattr(ReplicaObjects, paused_before, after_a_rival)
        with pytest.raises(OvertakenError):
            await publisher.set_watermark(lab.name, "w", "2025-06-01")
        return await publisher.deployment.read(lab.name)

    assert lab.with_publisher(lab.config(), work).watermarks["w"].value == "2025-07-20"
