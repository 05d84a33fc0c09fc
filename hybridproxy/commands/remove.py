"""`hybridproxy remove`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.config.load import load
from hybridproxy.mover.remove import remove


@click.command("remove")
@click.argument("table")
@click.option("--dry-run", is_flag=True, help="Say what would be dropped, and drop nothing.")
@config_option
def command(table: str, dry_run: bool, config_path: Path) -> None:
    """Drop the views that were published for TABLE. Your own tables and the lake stay.

    It is refused while any row lies in the lake alone: move the watermark back first. The
    table's entry may be gone from the file, as long as its catalog is there.
    """
    name, objects = run_mover(config_path, table, remove, needs_entry=False, dry_run=dry_run)
    click.echo(f"{name}: {'would drop' if dry_run else 'dropped'} {', '.join(map(str, objects))}.")
    if not dry_run and name in load(config_path).hybrid_tables:
        click.echo(f"Take its entry out of {config_path}, or `serve` publishes it again.")
