"""One process's share of the serving: a listener, a router and the connections upstream."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from hybridproxy.errors import HybridError
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.proxy.admission import Admission, Counters
from hybridproxy.proxy.core import Core
from hybridproxy.proxy.http.exchange import HttpFrontEnd
from hybridproxy.proxy.listener import Listener
from hybridproxy.proxy.native.connection import NativeFrontEnd
from hybridproxy.proxy.sockets import Listening
from hybridproxy.proxy.upstream.balancer import Balancer
from hybridproxy.router.router import Router
from hybridproxy.router.standby import StandbyGate
from hybridproxy.tables.runtime.registry import Registry

log = logging.getLogger(__name__)

_WARM_UP_SECONDS = 3
_FOLLOW_SECONDS = 0.25
_ROOM_FOR_BUFFERS = 2**23


def _keep_freed_buffers() -> None:
    """glibc gives freed memory back at once, until it has seen a larger block freed.

    Fetching those pages again for each piece of an upload costs as much as relaying it.
    """
    bytes(_ROOM_FOR_BUFFERS)


class Worker:
    def __init__(
        self,
        registry: Registry,
        counters: Counters,
        record: Callable[[QueryRecord], None],
        session_moved: Callable[[bytes, str], None],
    ) -> None:
        self._registry = registry
        self._config = config = registry.config
        self.router = Router(registry, counters.workers)
        self.balancer = Balancer(config.upstream, registry.serves, session_moved)
        self._admission = Admission(config.limits, counters)
        self._standby_gate = StandbyGate(registry)
        registry.deployment.on_standbys.append(self._follow_upstream)
        core = Core(self.router, self.balancer, self._admission, record, self._standby_gate)
        self._http, self._native = HttpFrontEnd(core), NativeFrontEnd(core)
        self._listener = Listener(config)
        self.stopping, self._hurry = asyncio.Event(), asyncio.Event()

    def stop(self) -> None:
        """Drain. Asked a second time, wait no longer."""
        if self.stopping.is_set():
            self._hurry.set()
        self.stopping.set()

    async def run(self, listening: Listening, *duties: Coroutine[Any, Any, None]) -> None:
        """Serve until stopped. The duties run alongside, and one that fails ends it all."""
        _keep_freed_buffers()
        jobs = [
            self._serve(listening),  # the first, whose end ends the others
            self._registry.run(),
            self.balancer.watch(),
            self.balancer.bring_in(self._standby_gate.has_caught_up),
            self._admission.watch(),
            self._listener.watch(),
            self._follow_config(),
            *duties,
        ]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            pending = set(tasks)
            while not tasks[0].done():
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self.balancer.close()
            await self.router.close()
            await self._registry.close()

    async def _serve(self, listening: Listening) -> None:
        # Until the tables are known, an INSERT into one would fail. Clients wait in the backlog.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WARM_UP_SECONDS):
                while self._is_warming_up:
                    await asyncio.sleep(0.01)
        await self._listener.open(listening.http, self._http.connect)
        if listening.native:
            await self._listener.open(listening.native, self._native.connect)
        await self.stopping.wait()
        await self._listener.drain(self._config.drain_timeout, self._hurry)

    @property
    def _is_warming_up(self) -> bool:
        listed = [r for r in self.balancer.replicas if r.healthy and not r.is_standby]
        are_all_behind = len(listed) > 1 and all(replica.is_behind for replica in listed)
        return bool(listed) and (are_all_behind or not self._registry.ready)

    def _follow_upstream(self) -> None:
        deployment = self._registry.deployment
        try:
            self.balancer.apply(deployment.config.upstream, deployment.standbys)
        except HybridError as error:
            log.error("%s Queries go to the same servers as before.", error)

    async def _follow_config(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            before, config = self._config, self._registry.config
            if config is before:
                continue
            self._config = config
            self._admission.limits = config.limits
            self._listener.apply(config.limits)
            self._follow_upstream()
            for key in config.restart_keys(before):
                log.warning("The change to `%s` takes effect after a restart.", key)
