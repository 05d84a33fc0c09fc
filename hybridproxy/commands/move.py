"""`hybridproxy move`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.config.edit import set_watermark
from hybridproxy.config.load import load
from hybridproxy.errors import HybridError
from hybridproxy.mover.move.run import force, move
from hybridproxy.tables.errors import ready_to_paste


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

    Late rows go along; to carry only those over, give the present value. An earlier value brings
    trimmed rows back. It is safe to interrupt, and running it again finishes the job.
    """
    if dry_run and forced:
        raise click.UsageError("--dry-run and --force exclude each other.")
    if forced:
        name, outcome = run_mover(config_path, table, force, watermark, value)
    else:
        name, outcome = run_mover(
            config_path, table, move, watermark, lambda _: value, dry_run=dry_run
        )
    config = load(config_path)
    click.echo(outcome.forecast(name, watermark) if dry_run else outcome.summary(name, watermark))
    if not dry_run and config.hybrid_tables[name].watermarks.get(watermark) != outcome.value:
        try:
            set_watermark(config_path, config.key_of(name), watermark, outcome.value)
        except HybridError as error:  # the move is published, and proxies follow that
            click.echo(error, err=True)
    if outcome.conflicts:
        raise HybridError(ready_to_paste(outcome.complaint, config_path))
