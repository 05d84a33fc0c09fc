"""`hybridproxy resolve`."""

from __future__ import annotations

from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.errors import HybridError
from hybridproxy.mover.bypasses import resolve_all
from hybridproxy.mover.conflicts import complaint
from hybridproxy.tables.errors import ready_to_paste


@click.command("resolve")
@click.argument("table")
@click.option(
    "--keep",
    type=click.Choice(["hot", "cold", "both", "all", "verified", "current"]),
    help="The choice to carry out. Without it, the conflicts and their choices are listed.",
)
@click.option(
    "--partition", metavar="ID,...", help="Settle only the conflicts in these partitions."
)
@click.option(
    "--dry-run", is_flag=True, help="Say what the choice would discard and add, and change nothing."
)
@config_option
def command(
    table: str, keep: str | None, partition: str | None, dry_run: bool, config_path: Path
) -> None:
    """Show the conflicts of TABLE, or settle them.

    A conflict is a difference between the hot table and the lake that the ledger cannot explain,
    or a change that went round the proxy and did not reach the lake.
    """
    name, found = run_mover(config_path, table, resolve_all, keep, partition, dry_run=dry_run)
    for conflict, choice in found.settled:
        where = f"partition {conflict.range}" if conflict.range else "the table"
        verbs = ("would discard", "add") if dry_run else ("discarded", "added")
        click.echo(f"{name}, {where}: {choice.effect}. {choice.counts(*verbs)}")
    if found.open and found.settled:
        listed = ready_to_paste(complaint(found.open), config_path)
        raise HybridError(f"This is still open:\n{listed}")
    if found.open and keep:
        listed = ready_to_paste(complaint(found.open), config_path)
        raise HybridError(f"--keep {keep} is not a choice for:\n{listed}")
    if found.open:
        click.echo(ready_to_paste(complaint(found.open), config_path))
    elif not found.settled:
        within = f" in partition {partition}" if partition else ""
        click.echo(f"{name} has no conflict{within}.")
