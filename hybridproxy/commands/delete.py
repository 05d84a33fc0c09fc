"""`hybridproxy delete`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from hybridproxy.commands.movers import run_mover
from hybridproxy.commands.options import config_option
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.delete import run
from hybridproxy.tables.errors import ready_to_paste


@click.command("delete")
@click.argument("table")
@click.option("--where", metavar="PREDICATE", help="Any ClickHouse predicate.")
@click.option("--erase", is_flag=True, help="Go on until no snapshot, file or part holds the rows.")
@click.option("--dry-run", is_flag=True, help="Count the rows, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="On a terminal, do not ask first.")
@click.option("--finish", is_flag=True, help="Only finish the deletes that were cut short.")
@click.option("--give-up", is_flag=True, help="Forget those instead, and keep the rows they left.")
@config_option
def command(
    table: str,
    where: str | None,
    erase: bool,
    dry_run: bool,
    yes: bool,
    finish: bool,
    give_up: bool,
    config_path: Path,
) -> None:
    """Delete the rows of TABLE that satisfy a predicate, from every segment.

    On a terminal it counts them and asks first. It is safe to interrupt, and running it again
    finishes the job.
    """
    if [where is not None, finish, give_up].count(True) != 1:
        raise click.UsageError("Give --where PREDICATE, or else one of --finish and --give-up.")
    if where is None and (erase or dry_run):
        raise click.UsageError("--erase and --dry-run go with --where.")
    if finish:
        _finish(config_path, table)
    elif give_up:
        _give_up(config_path, table)
    else:
        if not (dry_run or yes) and sys.stdin and sys.stdin.isatty():
            name, found = run_mover(config_path, table, run.delete, where, dry_run=True)
            if rows := sum(found.rows.values()):
                click.echo(_summary(name, found, dry_run=True), err=True)
                click.confirm(f"Delete {rows:,} rows?", abort=True, err=True)
        name, done = run_mover(config_path, table, run.delete, where, dry_run=dry_run, erase=erase)
        click.echo("\n".join([_summary(name, done, dry_run), *done.notes]))


def _summary(name: TableName, outcome: run.DeleteOutcome, dry_run: bool) -> str:
    segments = ", ".join(f"{rows:,} from {segment}" for segment, rows in outcome.rows.items())
    delete, rewrite = ("would delete", "rewrite") if dry_run else ("deleted", "rewrote")
    rows = sum(outcome.rows.values())
    return f"{name}: {delete} {rows:,} rows ({segments}), and {rewrite} {outcome.files:,} files."


def _finish(config_path: Path, table: str) -> None:
    name, left = run_mover(config_path, table, run.finish)
    if left:
        raise HybridError(
            ready_to_paste("\n".join(f"{name}: {text}" for text in left), config_path)
        )
    click.echo(f"{name}: no delete is unfinished.")


def _give_up(config_path: Path, table: str) -> None:
    name, forgotten = run_mover(config_path, table, run.give_up)
    for text in forgotten:
        click.echo(f"{name}: {text} is given up. The rows that it had not reached stay.")
    if not forgotten:
        click.echo(f"{name}: no delete is unfinished.")
