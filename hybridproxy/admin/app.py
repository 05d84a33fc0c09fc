"""The admin listener's routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest

from hybridproxy.metrics import Monitor


def create_app(
    registry: Any, monitor: Monitor, explain: Callable[[str], Awaitable[str]], token: str | None
) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if registry.ready:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="The views are not published yet.\n")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(monitor.collectors), content_type="text/plain")

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
    )
    return app
