"""`hybridproxy status`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import sys
from datetime import UTC, datetime
from pathlib import Path

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from hybridproxy.commands.options import config_option, each_table
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.report import report
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import located, ready_to_paste
from hybridproxy.tables.publish.desired import DesiredState
from hybridproxy.tables.status.local import local_tables_of
from hybridproxy.tables.status.model import TableStatus
from hybridproxy.tables.status.problems import problems_of
from hybridproxy.tables.status.sizes import Sizes, measure, table_status
from hybridproxy.tables.validate.check import hold_on
from hybridproxy.tables.witness.conflicts import witnessed_now

_PIPED_WIDTH = 200


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(config_path: Path, as_json: bool) -> None:
    """Show each table's watermarks, holds, segment sizes, late rows and last move.

    It asks ClickHouse and the catalogs, so no proxy needs to be running. Problems come
    first. It fails if a segment cannot be read, or a conflict concerns a whole table.
    """
    tables = asyncio.run(_gather(config_path, load(config_path)))
    found = {table.name: list(problems_of(table, config_path)) for table in tables}
    if as_json:
        listed = [dataclasses.asdict(table) | {"name": str(table.name)} for table in tables]
        click.echo(json.dumps({"version": 1, "tables": listed}, indent=2))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = _PIPED_WIDTH
        problems = [problem for each in found.values() for problem in each]
        for problem in sorted(problems, key=lambda problem: problem.tone != "bad"):
            colour = "red" if problem.tone == "bad" else "yellow"
            console.print(f"{problem.text}\n", style=colour, soft_wrap=True)
        for table in sorted(tables, key=lambda table: not found[table.name]):
            _show(console, table)
        if not tables:
            console.print(f"{config_path} has no tables. Add one with: hybridproxy init TABLE")
    lost = (c for table in tables for c in table.conflicts if not c.range)
    if any(lost) or any(segment.missing for table in tables for segment in table.segments):
        sys.exit(1)


async def _gather(path: Path, config: Config) -> list[TableStatus]:
    async with Deployment(config) as deployment:
        await deployment.survey_listed()
        return await each_table(config, lambda name: _status(deployment, path, name))


async def _status(deployment: Deployment, path: Path, name: TableName) -> TableStatus:
    desired = DesiredState(name, deployment.config.hybrid_tables[name], path)
    published = await deployment.read(name)
    if published is None:
        return table_status(
            desired,
            None,
            Sizes(),
            ready_to_paste(f"{name} is not published yet. Run: hybridproxy serve", path),
        )
    desired.change(published)
    with contextlib.suppress(HybridError):  # then a segment cannot be read, which shows below
        published = await witnessed_now(deployment, published)
    if hold := await hold_on(deployment, desired, published):
        desired.hold = located(hold, path, deployment.config)
    lagging = ", ".join(await deployment.lagging(name))
    error = f"{name}: these replicas are down or behind: {lagging}" if lagging else ""
    sizes = await measure(deployment, published, report)
    return table_status(desired, published, sizes, error)


def _show(console: Console, table: TableStatus) -> None:
    console.print(str(table.name), style="bold")
    watermarks = _grid("Watermark", "Published", "Desired", "State")
    for each in table.watermarks:
        watermarks.add_row(each.name, each.published or "-", each.wished or "-", each.state)
    segments = _grid("Segment", "Source", "Rows served", "Rows stored", "Bytes", "Stored range")
    for segment in table.segments:
        segments.add_row(
            segment.name,
            segment.source,
            _count(segment.served_rows),
            _count(segment.rows),
            "-" if segment.bytes is None else decimal(segment.bytes),
            f"{segment.first} to {segment.last}" if segment.first else "-",
        )
    for grid in (watermarks, segments):
        if grid.row_count:
            console.print(grid)
    if table.late_rows is not None:
        console.print(f"  Late rows: {table.late_rows:,}")
    if move := table.last_move:
        when = _when(move.at)
        rows = f"{move.rows:,} rows"
        if move.restored_rows:
            rows = f"{move.restored_rows:,} rows brought back"
        console.print(f"  Last move: {move.watermark} to {move.value}, {rows}, {when}")
    if export := table.export:
        hours = export.lag_seconds / 3600
        console.print(f"  The lake has the rows before {export.value}. It lags {hours:,.1f} hours.")
    if table.freed_bytes:
        console.print(f"  Freed: {decimal(table.freed_bytes)}")
    for line in local_tables_of(table):
        console.print(f"  {line}", soft_wrap=True)
    if table.last_upkeep:
        console.print(f"  Last upkeep: {_when(table.last_upkeep)}")
    for mark in (w for w in table.watermarks if w.reason and w.state == "published"):
        console.print(f"  {mark.name}: {mark.reason}", soft_wrap=True)
    console.print()


def _when(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _grid(*headings: str) -> Table:
    grid = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for heading in headings:
        is_number = heading.startswith(("Rows", "Bytes"))
        grid.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    return grid


def _count(rows: int | None) -> str:
    return "-" if rows is None else f"{rows:,}"
