"""`hybridproxy trim`."""

from __future__ import annotations

import asyncio
from pathlib import Path

import click

from hybridproxy.commands.options import config_option
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.terminal import Terminal
from hybridproxy.mover.trim.run import TrimOutcome, trim
from hybridproxy.tables.deployment import Deployment


@click.command("trim")
@click.argument("table")
@click.option("--dry-run", is_flag=True, help="Verify and say what would be freed, but free none.")
@config_option
def command(table: str, dry_run: bool, config_path: Path) -> None:
    """Free the hot partitions whose every row is verified to be in Iceberg.

    It first waits out trim_grace and the queries that began earlier. It fails if a partition
    below the watermark has to stay, as one with late rows does.
    """
    config = load(config_path)
    name = config.find_table(table)
    outcome = asyncio.run(_trim(config, name, dry_run))
    summary = outcome.summary(name, "would free" if dry_run else "freed")
    if outcome.kept:
        raise HybridError(summary)
    click.echo(summary)


async def _trim(config: Config, name: TableName, dry_run: bool) -> TrimOutcome:
    with Terminal() as progress:
        async with Deployment(config) as deployment:
            return await trim(deployment, name, progress, dry_run=dry_run)
