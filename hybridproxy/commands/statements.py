"""`hybridproxy statements`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.mover.statements import commands


@click.command("statements")
@click.argument("table")
@click.option("--finish", is_flag=True, help="Carry out on the lake those that are under way.")
@click.option("--give-up", is_flag=True, help="Leave the cold rows that they have not reached.")
@click.option("--undo", is_flag=True, help="Put back the cold rows that the last one rewrote.")
@click.option("--dry-run", is_flag=True, help="With --undo: say which, and change nothing.")
@config_option
def command(
    table: str, finish: bool, give_up: bool, undo: bool, dry_run: bool, config_path: Path
) -> None:
    """List the recent statements that have reached cold rows of TABLE."""
    if [finish, give_up, undo].count(True) > 1:
        raise click.UsageError("Give only one of --finish, --give-up and --undo.")
    if dry_run and not undo:
        raise click.UsageError("--dry-run goes with --undo.")
    if undo:
        name, lines = run_mover(
            config_path, table, commands.undo, needs_entry=False, dry_run=dry_run
        )
    else:
        work = commands.finish if finish else commands.give_up if give_up else commands.listing
        name, lines = run_mover(config_path, table, work, needs_entry=False)
    for line in lines:
        click.echo(f"{name}: {line}")
