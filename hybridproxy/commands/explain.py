"""`hybridproxy explain SQL`."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path

import click

from hybridproxy.commands.options import config_option
from hybridproxy.config.load import load
from hybridproxy.errors import HybridError
from hybridproxy.router.router import Router
from hybridproxy.tables.runtime.registry import Registry


@click.command("explain")
@click.argument("sql")
@click.option("--database", "-d", default="", help="The database of unqualified names.")
@config_option
def command(sql: str, database: str, config_path: Path) -> None:
    """Show how a statement would be planned, without running it.

    Give - for SQL to read it from standard input.
    """
    text = sys.stdin.read() if sql == "-" else sql
    click.echo(asyncio.run(_explain(text, database, config_path)))


async def _explain(sql: str, database: str, path: Path) -> str:
    registry = Registry(path, load(path), publish=False)
    router = Router(registry)
    try:
        await registry.refresh()
        for name in registry.config.hybrid_tables.keys() - registry.tables.keys():
            if name.name in sql:
                await registry.deployment.read(name)  # raises if ClickHouse does not answer
                raise HybridError(f"{name} is not published yet. Start `hybridproxy serve` first.")
        await registry.refresh()  # opening a catalog takes so long that the first look is stale
        return await router.explain(sql, database)
    finally:
        await router.close()
        await registry.close()
