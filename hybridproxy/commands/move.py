"""`hybridproxy move`."""

from __future__ import annotations

import asyncio
from pathlib import Path

import click

from hybridproxy.commands.options import config_option
from hybridproxy.config.edit import set_watermark
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.move.run import MoveOutcome, force, move
from hybridproxy.mover.terminal import Terminal
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.errors import TableError, located


@click.command("move", context_settings={"ignore_unknown_options": True})  # VALUE may be negative
@click.argument("table")
@click.argument("watermark")
@click.argument("value")
@click.option("--dry-run", is_flag=True, help="Say what would be exported, and change nothing.")
@click.option(
    "--force",
    "forced",
    is_flag=True,
    help="Publish the value with no export and no verification. Answers may change.",
)
@config_option
def command(
    table: str, watermark: str, value: str, dry_run: bool, forced: bool, config_path: Path
) -> None:
    """Export the rows that WATERMARK will pass, verify them, and publish it at VALUE.

    Late rows go along; to carry only those over, give the present value. It is safe to
    interrupt, and running it again finishes the job.
    """
    if dry_run and forced:
        raise click.UsageError("--dry-run and --force exclude each other.")
    config = load(config_path)
    name = config.find_table(table)
    try:
        outcome = asyncio.run(_move(config, name, watermark, value, dry_run, forced))
    except TableError as error:
        raise HybridError(located(error, config_path, config)) from None
    click.echo(outcome.forecast(name, watermark) if dry_run else outcome.summary(name, watermark))
    if not dry_run and config.hybrid_tables[name].watermarks.get(watermark) != outcome.value:
        try:
            set_watermark(config_path, config.key_of(name), watermark, outcome.value)
        except HybridError as error:  # the move is published, and proxies follow that
            click.echo(error, err=True)
    if outcome.refused:
        raise HybridError(outcome.complaint)


async def _move(
    config: Config, name: TableName, watermark: str, value: str, dry_run: bool, forced: bool
) -> MoveOutcome:
    with Terminal() as progress:
        async with Deployment(config) as deployment:
            if forced:
                return await force(deployment, name, watermark, value, progress)
            return await move(
                deployment, name, watermark, lambda _: value, progress, dry_run=dry_run
            )
