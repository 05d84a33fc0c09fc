"""`hybridproxy maintain`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.mover.maintain.run import maintain


@click.command("maintain")
@click.argument("table")
@click.option("--dry-run", is_flag=True, help="Say what would be removed and compacted.")
@config_option
def command(table: str, dry_run: bool, config_path: Path) -> None:
    """Remove rows past keep_total, compact small files, and expire old snapshots.

    Snapshots are kept for keep_snapshots, by default 7 days. It is safe to interrupt.
    """
    name, done = run_mover(config_path, table, maintain, dry_run=dry_run)
    click.echo(done.summary(name, dry_run))
