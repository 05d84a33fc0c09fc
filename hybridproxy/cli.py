"""The `hybridproxy` command."""

from __future__ import annotations

import importlib
import sys

import click

from hybridproxy import __version__
from hybridproxy.errors import HybridError

# Listed here so that running one command, or --help, does not import what the others need.
_COMMANDS = {
    "demo": "Try it: two ClickHouse shards, an Iceberg table and the proxy.",
    "init": "Write a configuration file for an existing table.",
    "check": "Validate the file and the sources that it names.",
    "serve": "Run the proxy.",
    "explain": "Show how a query would be planned.",
    "status": "Show watermarks, holds and segment sizes.",
    "move": "Export rows to Iceberg, verify them, and advance a watermark.",
    "trial": "Replay a table's real queries on both sides, before its trim.",
    "trim": "Free the hot rows that Iceberg is verified to hold.",
    "resolve": "Show a table's conflicts, or settle them.",
    "statements": "Show the statements that reach cold rows, give one up, or undo it.",
    "delete": "Delete rows from every segment.",
    "maintain": "Compact the lake, and remove old rows and snapshots.",
    "remove": "Drop what was published for a table.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            raise click.NoSuchCommand(cmd_name, possibilities=list(_COMMANDS), ctx=ctx)
        command: click.Command = importlib.import_module(f"hybridproxy.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except HybridError as error:
            click.echo(error, err=True)
            sys.exit(1)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="hybridproxy")
def main() -> None:
    """One ClickHouse table over MergeTree and Iceberg, through an HTTP proxy."""
