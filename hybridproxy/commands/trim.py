"""`hybridproxy trim`."""

from __future__ import annotations

import functools
from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.errors import HybridError
from hybridproxy.mover.trim.run import trim
from hybridproxy.tables.errors import ready_to_paste


@click.command("trim")
@click.argument("table")
@click.option("--dry-run", is_flag=True, help="Verify and say what would be freed, but free none.")
@click.option("--force", is_flag=True, help="Go on though readers of the hot table lose history.")
@click.option(
    "--export-again",
    is_flag=True,
    help="First replace the lake's missing or damaged files by rows of the hot table.",
)
@click.option(
    "--accept-loss",
    type=click.IntRange(0),
    default=0,
    metavar="ROWS",
    help="With --export-again, give up this many rows that only the damaged files had.",
)
@config_option
def command(
    table: str, dry_run: bool, force: bool, export_again: bool, accept_loss: int, config_path: Path
) -> None:
    """Free the hot rows whose copy reads back from Iceberg.

    It first waits out trim_grace and the queries that began earlier. It fails if exported rows
    have to stay.
    """
    if dry_run and export_again:
        raise click.UsageError("--dry-run and --export-again exclude each other.")
    if accept_loss and not export_again:
        raise click.UsageError("--accept-loss needs --export-again.")
    work = functools.partial(trim, repair=export_again, accepted_loss=accept_loss)
    name, outcome = run_mover(config_path, table, work, dry_run=dry_run, force=force)
    summary = ready_to_paste(
        outcome.summary(name, "would free" if dry_run else "freed"), config_path
    )
    if outcome.kept or (outcome.readers and not dry_run):
        raise HybridError(summary)
    click.echo(summary)
