"""The status page: one document that needs nothing from elsewhere."""

from __future__ import annotations

import base64
import hashlib
import time
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from hybridproxy import __version__
from hybridproxy.observability.admin.problems import problems
from hybridproxy.observability.admin.timeline import lay_out
from hybridproxy.observability.metrics import Monitor

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

_TEMPLATE, _STYLE, _SCRIPT = (
    resources.files("hybridproxy.observability.admin").joinpath(f"page.{kind}").read_text("utf-8")
    for kind in ("html", "css", "js")
)


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_allowed(_STYLE)}; script-src {_allowed(_SCRIPT)}; "
        "img-src data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def _ago(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


class Page:
    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry, self._monitor = registry, monitor
        # Not compiled until someone looks, so that it adds nothing to the proxy's start.
        self._templates = jinja2.Environment(
            loader=jinja2.DictLoader({"page": _TEMPLATE}),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {
            "grouped": "{:,}".format,
            "duration": _duration,
            "ago": _ago,
            "clock": lambda moment: time.strftime("%H:%M:%S", time.gmtime(moment)),
        }

    def render(self, sql: str = "", plan: str = "", refused: bool = False) -> bytes:
        registry, monitor, now = self._registry, self._monitor, time.time()
        html = self._templates.get_template("page").render(
            style=_STYLE,
            script=_SCRIPT,
            version=__version__,
            now=now,
            monitor=monitor,
            load=monitor.load(),
            movers=monitor.mover(),
            problems=problems(registry, monitor),
            tables=[(table, lay_out(table)) for table in registry.status.values()],
            sql=sql,
            plan=plan,
            refused=refused,
        )
        return html.encode(errors="replace")  # a caller's statement need not be UTF-8
