"""`hybridproxy delete`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.mover.erase import delete


@click.command("delete")
@click.argument("table")
@click.option("--where", required=True, metavar="PREDICATE", help="Any ClickHouse predicate.")
@click.option("--erase", is_flag=True, help="Go on until no snapshot, file or part holds the rows.")
@click.option("--dry-run", is_flag=True, help="Count the rows, and change nothing.")
@config_option
def command(table: str, where: str, erase: bool, dry_run: bool, config_path: Path) -> None:
    """Delete the rows of TABLE that satisfy a predicate, from every segment.

    It is safe to interrupt, and running it again finishes the job.
    """
    name, done = run_mover(config_path, table, delete, where, dry_run=dry_run, erase=erase)
    segments = ", ".join(f"{rows:,} from {segment}" for segment, rows in done.rows.items())
    verbs = ("would delete", "rewrite") if dry_run else ("deleted", "rewrote")
    click.echo(
        f"{name}: {verbs[0]} {sum(done.rows.values()):,} rows ({segments}), and {verbs[1]} "
        f"{done.files:,} files."
    )
    for note in done.notes:
        click.echo(note)
