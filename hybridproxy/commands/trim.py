"""`hybridproxy trim`."""

from __future__ import annotations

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
@config_option
def command(table: str, dry_run: bool, force: bool, config_path: Path) -> None:
    """Free the hot rows that are verified to be in Iceberg.

    It first waits out trim_grace and the queries that began earlier. It fails if rows below the
    watermark have to stay, as late rows do.
    """
    name, outcome = run_mover(config_path, table, trim, dry_run=dry_run, force=force)
    summary = ready_to_paste(
        outcome.summary(name, "would free" if dry_run else "freed"), config_path
    )
    if outcome.kept or (outcome.readers and not dry_run):
        raise HybridError(summary)
    click.echo(summary)
