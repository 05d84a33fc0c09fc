"""One turn of `keep_hot`, in a process that the scheduler starts.

It receives its orders, and sends events back.
"""

from __future__ import annotations

import asyncio
import os
import threading

from hybridproxy import ipc
from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.move.run import move
from hybridproxy.mover.progress import Progress
from hybridproxy.mover.schedule.policy import due_value
from hybridproxy.mover.trim.run import grace_left, published, trim
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher


class _Events(Progress):
    def step(self, text: str, rows: int = 0) -> None:
        _tell(step=text, rows=rows)

    def advance(self, rows: int) -> None:
        _tell(advance=rows)

    def note(self, text: str) -> None:
        _tell(note=text)


def _tell(**event: object) -> None:
    ipc.inherited_socket().sendall(ipc.frame(event))


async def _turn(config: Config, name: TableName, trim_only: bool) -> dict[str, object]:
    table, events, problems = config.hybrid_tables[name], _Events(), []
    [watermark], period = table.lake_watermarks, table.hot_period
    assert period
    async with Deployment(config) as deployment:
        if not trim_only:
            await Publisher(deployment).ensure(name)
            now = await deployment.clickhouse.clock()
            moved = await move(
                deployment,
                name,
                watermark,
                lambda definition: due_value(definition, watermark, period, now),
                events,
                wait=False,
            )
            if moved.value != moved.former or moved.late_rows:
                events.note(moved.summary(name, watermark))
            problems += [moved.complaint] if moved.refused else []
        if grace := await grace_left(deployment, await published(deployment, name)):
            ending: dict[str, object] = {"grace": grace}
        else:
            ending = {}
            trimmed = await trim(deployment, name, events, wait=False)
            if trimmed.partitions or trimmed.kept:
                events.note(trimmed.summary(name))
    return {**ending, "error": "\n".join(problems)} if problems else {**ending, "done": True}


def main() -> None:
    orders = ipc.read_blocking(ipc.inherited_socket())

    def leave_with_parent() -> None:
        try:
            ipc.inherited_socket().recv(1)
        finally:
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    os.nice(5)
    try:
        _tell(ended=asyncio.run(_turn(*orders)))
    except BusyError:
        _tell(ended={})  # another proxy is at it
    except HybridError as error:
        _tell(ended={"error": str(error)})


if __name__ == "__main__":
    main()
