"""`hybridproxy trial TABLE`."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path

import click
from pydantic import TypeAdapter, ValidationError

from hybridproxy.commands.options import config_option
from hybridproxy.config.base import Seconds
from hybridproxy.config.load import load
from hybridproxy.errors import HybridError
from hybridproxy.mover.terminal import Terminal
from hybridproxy.tables.errors import located, ready_to_paste
from hybridproxy.trial import report
from hybridproxy.trial.run import Limits, trial

_DIFFERENCE, _NO_TRIAL = 1, 2


def _seconds(_: click.Context, __: click.Parameter, text: str) -> float:
    try:
        seconds: float = TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise click.BadParameter("write it like 30s, 10m or 2h.") from None
    if not seconds:
        raise click.BadParameter("it must be more than 0.")
    return seconds


@click.command("trial", context_settings={"show_default": True})
@click.argument("table")
@click.option(
    "--time",
    "seconds",
    default="10m",
    callback=_seconds,
    metavar="PERIOD",
    help="Stop replaying after this long, and report what is known.",
)
@click.option(
    "--query-time",
    "query_seconds",
    default="1m",
    callback=_seconds,
    metavar="PERIOD",
    help="Give one run of a query up after this long.",
)
@click.option(
    "--threads",
    type=click.IntRange(1),
    help="The max_threads of each query. By default half of the server's.",
)
@click.option(
    "--shapes", type=click.IntRange(1), default=100, help="Replay at most this many queries."
)
@click.option(
    "--days",
    type=click.IntRange(0, 3650),
    default=7,
    help="Read the query log from this many days before the last move.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@config_option
def command(
    table: str,
    seconds: float,
    query_seconds: float,
    threads: int | None,
    shapes: int,
    days: int,
    as_json: bool,
    config_path: Path,
) -> None:
    """Replay the logged queries of TABLE on the real table and as the proxy would.

    Run it between a move and the trim. It changes nothing, and runs one query at a time. It exits
    with 1 if it finds a difference, and with 2 if no trial could be made.
    """
    limits = Limits(seconds, query_seconds, threads, shapes, days)
    try:
        config = load(config_path)
        try:
            with Terminal() as progress:
                name = config.find_table(table)
                found = asyncio.run(trial(config_path, config, name, limits, progress))
        except HybridError as error:
            raise HybridError(located(error, config_path, config)) from None
    except HybridError as error:
        click.echo(error, err=True)
        sys.exit(_NO_TRIAL)
    if as_json:
        click.echo(report.as_json(found))
    else:
        click.echo(ready_to_paste(report.as_text(found), config_path))
    if found.differs:
        sys.exit(_DIFFERENCE)
