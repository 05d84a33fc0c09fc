"""The admin listener's routes. None of them changes anything."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from hybridproxy.errors import HybridError
from hybridproxy.observability.admin.access import offers, require_access
from hybridproxy.observability.admin.page import HEADERS, Page
from hybridproxy.observability.metrics import Monitor

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

MAX_FORM_BYTES = 2**20
EXPLAIN_SECONDS = 30
_NEEDS_TWO_TOKENS = (
    "This box plans under the proxy's own account, so the token that scrapes must not open it. "
    "Give Prometheus a `metrics_token` of its own, or use `hybridproxy explain`."
)


def create_app(
    registry: Registry,
    monitor: Monitor,
    explain: Callable[[str], Awaitable[str]],
    token: str | None,
    metrics_token: str | None = None,
) -> web.Application:
    page = Page(registry, monitor)
    one_at_a_time = asyncio.Lock()

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if monitor.load().draining:
            return web.Response(status=503, text="The proxy is stopping.\n")
        if not registry.ready:
            return web.Response(status=503, text="The views are not published yet.\n")
        return web.Response(text="ok\n")

    async def metrics(request: web.Request) -> web.Response:
        if not metrics_token or not offers(request, metrics_token):
            require_access(request, token)
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(monitor.collectors), headers=headers)

    async def status(request: web.Request) -> web.Response:
        require_access(request, token)
        return _html(page.render(search=request.query.get("q", "")[:200]))

    async def status_with_plan(request: web.Request) -> web.Response:
        require_access(request, token)
        if token and not metrics_token:  # then whoever may scrape has this very token
            return _html(page.render("", _NEEDS_TWO_TOKENS, refused=True), 403)
        sql = await _pasted(request)
        try:
            async with asyncio.timeout(EXPLAIN_SECONDS), one_at_a_time:
                return _html(page.render(sql, await explain(sql)))
        except (HybridError, TimeoutError) as error:
            why = str(error) or f"ClickHouse did not answer within {EXPLAIN_SECONDS} s."
            return _html(page.render(sql, why, refused=True))

    app = web.Application(client_max_size=MAX_FORM_BYTES)
    app.add_routes(
        [
            web.get("/healthz", healthz),
            web.get("/readyz", readyz),
            web.get("/metrics", metrics),
            web.get("/", status),
            web.post("/", status_with_plan),
        ]
    )
    return app


async def _pasted(request: web.Request) -> str:
    try:
        sql = (await request.post()).get("sql")
    except (ValueError, LookupError):  # not text, or in an unknown charset
        sql = None
    if not isinstance(sql, str) or not sql.strip():
        raise web.HTTPBadRequest(
            text="Paste a query to explain. To run one, use the port that `listen` names.\n"
        )
    return sql


def _html(body: bytes, status: int = 200) -> web.Response:
    return web.Response(
        body=body, status=status, content_type="text/html", charset="utf-8", headers=HEADERS
    )
