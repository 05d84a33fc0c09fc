"""`hybridproxy serve`: puts the parts together, and runs them until told to stop."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
from pathlib import Path

import click
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from hybridproxy.commands.options import config_option
from hybridproxy.config.load import load, locate
from hybridproxy.mover.report import report
from hybridproxy.mover.schedule.scheduler import Scheduler
from hybridproxy.mover.statements.finisher import Finisher
from hybridproxy.observability import logs
from hybridproxy.observability.admin.app import create_app
from hybridproxy.observability.metrics import Monitor
from hybridproxy.observability.telemetry import Load, QueryRecord
from hybridproxy.proxy import sockets
from hybridproxy.proxy.process.messages import Report, SessionMoved, StandbysFound
from hybridproxy.proxy.process.supervisor import Supervisor
from hybridproxy.proxy.process.worker import Worker
from hybridproxy.proxy.records import Records
from hybridproxy.tables.runtime.registry import Registry

log = logging.getLogger("hybridproxy.server")


@click.command("serve")
@config_option
@click.option(
    "--force", is_flag=True, help="Publish the file as it is at start, even if it is held or stale."
)
def command(config_path: Path, force: bool) -> None:
    """Run the proxy.

    SIGHUP reads the file again. SIGTERM lets the running queries finish, then exits.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    config = load(config_path)
    sockets.allow_many_files()

    def bind(key: str, count: int = 1) -> list[socket.socket]:
        return sockets.bind(getattr(config, key), f"{locate(config_path, key)}: {key}", count)

    by_protocol = [bind("listen", config.workers)]
    if config.native_listen:
        by_protocol.append(bind("native_listen", config.workers))
    listening = [sockets.Listening(*each) for each in zip(*by_protocol, strict=True)]
    (admin,) = bind("admin_listen")
    logs.configure()

    async def main() -> None:
        registry = Registry(config_path, config, force=force, moves=report)
        await _Service(registry, Supervisor(config_path, listening[1:])).run(listening[0], admin)

    uvloop.run(main())


class _Service:
    """The main process: a worker like the others, and all that there is only one of."""

    def __init__(self, registry: Registry, supervisor: Supervisor) -> None:
        self._registry, self._supervisor = registry, supervisor
        self._scheduler = Scheduler(registry, lambda: supervisor.counters.queued > 0)
        self._monitor = Monitor(registry, self._load, lambda: self._scheduler.states)
        self._records = Records(self._record)
        self._worker = Worker(
            registry,
            supervisor.counters,
            self._records.add,
            lambda session, url: supervisor.tell(SessionMoved(session, url)),
        )
        deployment = registry.deployment
        deployment.on_standbys.append(
            lambda: supervisor.tell_of_standbys(
                StandbysFound(deployment.config.upstream, deployment.standbys)
            )
        )

    async def run(self, listening: sockets.Listening, admin_socket: socket.socket) -> None:
        config, loop = self._registry.config, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._reload)

        token = config.admin_token.get_secret_value() if config.admin_token else None
        scrape = config.metrics_token.get_secret_value() if config.metrics_token else None
        app = create_app(
            self._registry,
            self._monitor,
            self._worker.router.explain,
            token or None,
            scrape or None,
        )
        app.middlewares.append(self._up_to_date)
        admin = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await admin.setup()
        await web.SockSite(admin, admin_socket).start()
        scheme = "https" if config.tls else "http"
        log.info(
            "Listening on %s://%s. The status page is at http://%s.",
            *(scheme, config.listen, config.admin_listen),
        )
        if config.native_listen:
            log.info("Native clients connect to %s.", config.native_listen)
        workers = asyncio.create_task(
            self._supervisor.run(lambda: self._registry.config, self._on_worker_message)
        )
        try:
            finisher = Finisher(self._registry, self._worker.router.launcher)
            await self._worker.run(listening, self._scheduler.run(), finisher.run())
            await workers
        finally:
            workers.cancel()
            await asyncio.gather(workers, return_exceptions=True)
            self._records.flush()
            await admin.cleanup()

    def _stop(self) -> None:
        log.info("Stopping. Queries still running: %d.", self._supervisor.counters.running)
        self._worker.stop()
        self._supervisor.stop()

    def _reload(self) -> None:
        self._registry.reload()
        self._supervisor.tell("reload")

    def _on_worker_message(self, message: Report | SessionMoved) -> None:
        if isinstance(message, SessionMoved):
            self._worker.balancer.pin(*message)
            self._supervisor.tell(message)
        else:
            self._record(message.records)

    def _record(self, batch: list[QueryRecord]) -> None:
        for record in batch:
            self._monitor.record(record)

    @web.middleware
    async def _up_to_date(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._records.flush()
        return await handler(request)

    def _load(self) -> Load:
        worker, others = self._worker, self._supervisor.reports.values()
        return Load(
            running=self._supervisor.counters.running,
            queued=self._supervisor.counters.queued,
            cache_bytes=worker.router.cache_bytes + sum(each.cache_bytes for each in others),
            cache_entries=worker.router.cache_entries + sum(each.cache_entries for each in others),
            healthy={replica.url: replica.healthy for replica in worker.balancer.replicas},
            draining=worker.stopping.is_set(),
        )
