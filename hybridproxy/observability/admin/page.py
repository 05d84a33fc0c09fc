"""The status page: one document that needs nothing from elsewhere."""

from __future__ import annotations

import base64
import hashlib
import re
import time
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from hybridproxy import __version__
from hybridproxy.model import digest
from hybridproxy.observability.admin.problems import problems
from hybridproxy.observability.admin.replicas import replicas
from hybridproxy.observability.admin.timeline import lay_out
from hybridproxy.observability.metrics import Monitor
from hybridproxy.observability.telemetry import QueryRecord
from hybridproxy.tables.status.local import local_tables_of
from hybridproxy.tables.status.model import Move
from hybridproxy.tables.status.problems import Problem, problems_of

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

_CARDS, _PROBLEMS = 6, 30  # further tables get a line each, and further problems a count
_CLIENT_LEFT = 499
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
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    digits = 1 if seconds < 0.01 else 0
    return f"{seconds * 1000:.{digits}f} ms"


def _span(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _rows(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [f"{count:,}", kind, "row" if count == 1 else "rows"]))


def _move(move: Move) -> str:
    if move.restored_rows:
        return f"Brought {_rows(move.restored_rows)} back"
    return f"Moved {_rows(move.rows)}" if move.rows else f"Moved {move.watermark} to {move.value}"


def _error(query: QueryRecord) -> str:
    if query.error:
        return query.error
    return "The client left" if query.status == _CLIENT_LEFT else f"Status {query.status}"


def _problem_key(problem: Problem) -> str:
    """It stays the same while only counts change, so that a command can be selected meanwhile."""
    return digest(re.sub(r"[\d,]+", "", problem.text), [each for _, each in problem.steps])


class Page:
    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry, self._monitor = registry, monitor
        config = registry.config  # as it was at the start, which is when the ports are bound
        self._listeners = {"HTTP": config.listen, "Native": config.native_listen or "off"}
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
            "ago": lambda moment: f"{_span(time.time() - moment)} ago",
            "until": lambda moment: _span(moment - time.time()),
            "key": digest,
            "problem_key": _problem_key,
            "rows": _rows,
            "move": _move,
            "local_tables": local_tables_of,
            "error": _error,
            "clock": lambda moment: time.strftime("%H:%M:%S", time.gmtime(moment)),
        }

    def render(
        self, sql: str = "", plan: str = "", refused: bool = False, search: str = ""
    ) -> bytes:
        registry, monitor, now = self._registry, self._monitor, time.time()
        found, every = problems(registry, monitor), registry.status
        troubled = {name for name, table in every.items() if any(problems_of(table, registry.path))}
        words = search.lower().split()
        tables = [t for name, t in every.items() if all(w in str(name).lower() for w in words)]
        tables.sort(key=lambda table: table.name not in troubled)
        html = self._templates.get_template("page").render(
            style=_STYLE,
            script=_SCRIPT,
            version=__version__,
            listeners=self._listeners,
            now=now,
            monitor=monitor,
            load=monitor.load(),
            movers=monitor.mover(),
            replicas=replicas(registry, monitor.load()),
            problems=found,
            max_problems=_PROBLEMS,
            tables=[(table, lay_out(table)) for table in tables[:_CARDS]],
            others=tables[_CARDS:],
            troubled=troubled,
            total=len(every),
            search=search,
            sql=sql,
            plan=plan,
            refused=refused,
        )
        return html.encode(errors="replace")  # a caller's statement need not be UTF-8
