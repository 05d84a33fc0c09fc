"""A further worker's process. It follows what is published, and reports to the main process."""

from __future__ import annotations

import signal
import socket

import uvloop

from hybridproxy.ipc import IpcConnection, inherited_socket
from hybridproxy.observability import logs
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.proxy.admission import Counters
from hybridproxy.proxy.process.messages import Report, SessionMoved, StandbysFound, Start
from hybridproxy.proxy.process.worker import Worker
from hybridproxy.proxy.records import Records
from hybridproxy.proxy.sockets import Listening
from hybridproxy.tables.runtime.registry import Registry


async def _work(end: socket.socket) -> None:
    ipc = await IpcConnection.over(end)
    messages = ipc.messages()
    start = await anext(messages, None)
    if not isinstance(start, Start):
        return

    def report(batch: list[QueryRecord]) -> None:
        ipc.send(Report(batch, worker.router.cache_bytes, worker.router.cache_entries))

    records = Records(report)
    registry = Registry(start.config_path, start.config, publish=False)
    worker = Worker(
        registry,
        Counters(start.workers, start.number, start.counters),
        records.add,
        lambda session, url: ipc.send(SessionMoved(session, url)),
    )

    async def obey() -> None:
        async for message in messages:
            if isinstance(message, SessionMoved):
                worker.balancer.pin(*message)
            elif isinstance(message, StandbysFound):
                registry.deployment.hear_of_standbys(*message)
            elif message == "reload":
                registry.reload()
            elif message == "stop":
                worker.stop()
        worker.stopping.set()  # the main process is gone

    listening = Listening(*(socket.socket(fileno=each) for each in start.listening))
    await worker.run(listening, obey())
    records.flush()
    await ipc.aclose()


if __name__ == "__main__":
    # A service manager may signal every process. Only the main one acts on it, or each worker
    # would be told twice.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logs.configure()
    uvloop.run(_work(inherited_socket()))
