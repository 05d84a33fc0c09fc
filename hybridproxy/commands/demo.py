"""hybridproxy demo"""

from __future__ import annotations

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from rich.console import Console

from hybridproxy.embedded import sample
from hybridproxy.embedded.demo import DemoFolder, Ports, demo_folder, require_free, serving
from hybridproxy.embedded.node import (
    EmbeddedNode,
    Endpoint,
    free_port,
    require_engine,
    running,
    shards,
    wait_until,
)
from hybridproxy.errors import HybridError
from hybridproxy.tables.errors import with_program

ROWS = 1_000_000
WATERMARK = "2025-07-01"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_QUERIES = (
    "SELECT toYYYYMM(event_date) AS month, count(), sum(revenue) FROM db.events"
    " GROUP BY month ORDER BY month",
    "SELECT device, uniq(user_id), max(user_id) FROM db.events"
    " WHERE event_date < '2025-03-01' GROUP BY device",
    "SELECT event_time, country, url FROM db.events ORDER BY event_time DESC LIMIT 5",
)
_LATE_ROW = (
    "INSERT INTO db.events (event_date, event_time, url) SETTINGS distributed_foreground_insert = 1"
    " VALUES ('2025-02-03', '2025-02-03 12:00:00', '/late')"
)
_USUAL_PORT, _USUAL_NATIVE_PORT = 8124, 9124
_PORT = click.IntRange(1, 65535)


@click.command("demo")
@click.option("--port", type=_PORT, default=_USUAL_PORT, show_default=True, help="For HTTP.")
@click.option(
    "--native-port",
    type=_PORT,
    help=f"For the native protocol. By default {_USUAL_NATIVE_PORT}, or with --port any free one.",
)
@click.option(
    "--admin-port", type=_PORT, default=8125, show_default=True, help="For the status page."
)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the data and the file here between runs.",
)
def command(port: int, native_port: int | None, admin_port: int, data_dir: Path | None) -> None:
    """Start two ClickHouse shards, an Iceberg table and the proxy, with a million rows."""
    require_engine()
    if not native_port:  # a demo on another port may stand beside one on the usual ports
        native_port = _USUAL_NATIVE_PORT if port == _USUAL_PORT else free_port()
    ports = Ports(port, native_port, admin_port)
    if len(set(ports)) < len(ports):
        raise HybridError("--port, --native-port and --admin-port must differ.")
    require_free(port, "--port")
    require_free(native_port, "--native-port")
    require_free(admin_port, "--admin-port")
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    with demo_folder(data_dir) as folder, contextlib.ExitStack() as children:
        proxy, admin, nodes = Endpoint(port), Endpoint(admin_port), shards(folder.path)
        warehouse = nodes[0].folder / "warehouse"  # a node reads below its own folder only
        folder.write_config(warehouse, ports, nodes[0].url)
        with _step("Starting two ClickHouse shards"):
            children.enter_context(running(nodes))
        if not folder.loaded:
            _load(folder, nodes)
        with _step("Starting the proxy"):
            server = children.enter_context(serving(folder, _program()))
            wait_until(lambda: server.poll() is not None or admin.answers("/readyz"), "the proxy")
            _require_running(folder, server, nodes)
        _welcome(folder, proxy, native_port, admin, nodes[0])
        _follow(folder, server, nodes)


def _stop(*_: object) -> None:
    for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    sys.exit(0)


@contextlib.contextmanager
def _step(text: str) -> Iterator[None]:
    started = time.monotonic()
    with Console().status(text):
        yield
    click.echo(f"{text}: {time.monotonic() - started:.1f} s")


def _load(folder: DemoFolder, nodes: Sequence[EmbeddedNode]) -> None:
    from hybridproxy.commands.move import command as move

    with _step(f"Generating {ROWS:,} events of 2025"):
        for node in nodes:
            node.sql("CREATE DATABASE db")
        sample.load_sharded(nodes, "events", ROWS)
    arguments = ["db.events", "hot_from", WATERMARK, "--config", str(folder.config)]
    move.main(arguments, standalone_mode=False)
    folder.mark_loaded()


def _program() -> str:
    """The command to print. After `make demo`, it lies in an environment that is not active."""
    beside = str(Path(sys.executable).with_name("hybridproxy"))
    return "hybridproxy" if shutil.which("hybridproxy") == beside else shlex.quote(beside)


def _welcome(
    folder: DemoFolder, proxy: Endpoint, native_port: int, admin: Endpoint, node: EmbeddedNode
) -> None:
    def heading(text: str) -> str:
        return click.style(text, bold=True)

    program = _program()
    config = f"--config {shlex.quote(str(folder.config))}"
    queries = "\n".join(f'  curl -i {proxy.url} -d "{query}"' for query in _QUERIES)
    click.echo(f"""
{heading("Ready.")} db.events is tiered in place: old rows in Iceberg, recent ones on two shards.

  Query URL    {proxy.url}
  Native port  127.0.0.1:{native_port}  (clickhouse-client --port {native_port})
  SQL editor   {proxy.url}/play
  Status page  {admin.url}
  File to edit {folder.config}
  Query log    {folder.log}
  ClickHouse   {node.url}  (without the proxy)

{heading("Ask it something.")} The X-Hybrid headers tell the plan and the segments read.
{queries}

{heading("Insert a late row,")} into a month that has moved, and see it at once.
  curl {proxy.url} -d "{_LATE_ROW}"
  curl {proxy.url} -d "SELECT event_date, url FROM db.events WHERE url = '/late'"

{heading("Move two more months to Iceberg,")} try your queries on both sides, and free the shards.
  {program} move db.events hot_from 2025-09-01 {config}
  {program} trial db.events {config}
  {program} trim db.events {config}

Ctrl-C stops everything.
""")


def _follow(
    folder: DemoFolder, server: subprocess.Popen[bytes], nodes: Sequence[EmbeddedNode]
) -> None:
    """Show what the proxy says of edits to the file, for as long as everything runs."""
    with folder.log.open(errors="replace") as log:
        log.seek(0, 2)
        while True:
            _require_running(folder, server, nodes)
            for line in log.readlines():
                with contextlib.suppress(ValueError, KeyError):  # a query's line has no message
                    click.echo(with_program(json.loads(line)["message"], _program()))
            time.sleep(0.2)


def _require_running(
    folder: DemoFolder, server: subprocess.Popen[bytes], nodes: Sequence[EmbeddedNode]
) -> None:
    children = [("The proxy", server, folder.log)]
    children += [(f"ClickHouse's {n.folder.name}", n.process, n.log) for n in nodes if n.process]
    for name, process, log in children:
        if process.poll() is not None:
            raise HybridError(f"{name} has stopped.\n{log.read_text(errors='replace')[-2000:]}")
