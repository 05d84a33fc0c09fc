"""`hybridproxy init TABLE`."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path

import click
from pydantic import SecretStr, ValidationError

from hybridproxy.clickhouse.client import connect
from hybridproxy.commands.options import config_option
from hybridproxy.config.edit import add_entries
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.tables import scaffold


@click.command()
@click.argument("table")
@config_option
@click.option("--url", default=Upstream().url, show_default=True, help="ClickHouse's HTTP address.")
@click.option("--user", default="default", show_default=True, help="The proxy's own account.")
@click.option("--name", metavar="DB.TABLE", help="The hybrid table's name, which must be free.")
@click.option("--column", help="The column to tier by. By default it comes from the table's keys.")
@click.option("--warehouse", metavar="URL", help="Where Iceberg data goes: file://... or s3://...")
def command(
    table: str,
    config_path: Path,
    url: str,
    user: str,
    name: str | None,
    column: str | None,
    warehouse: str | None,
) -> None:
    """Write a configuration file for an existing MergeTree or Distributed TABLE.

    Every row stays hot, and nothing in ClickHouse changes. The password is read from
    CLICKHOUSE_PASSWORD. If the file exists, TABLE is added to it, under its own upstream.
    """
    source = _table_name(table, "default")
    wanted = _table_name(name, source.database) if name else None
    exists = config_path.exists() and config_path.stat().st_size > 0
    fresh = {"version": 1, "upstream": _upstream(url, user)}
    config = load(config_path) if exists else Config.model_validate(fresh)
    found, warehouse = asyncio.run(_study(config.upstream, source, wanted, column, warehouse))
    if found.name in config.hybrid_tables:
        raise HybridError(f"{config_path} has {found.name} already.")
    entries = {"tables": found.entry(next(iter(config.catalogs), "lake"))}
    if not config.catalogs:
        database = config_path.absolute().with_name("catalog.db")
        entries = {"catalogs": scaffold.catalog(str(database), warehouse), **entries}
    add_entries(config_path, entries, None if exists else scaffold.head(config.upstream))
    click.echo(
        f"Wrote {config_path}: {found.name} serves {source}, tiered by {found.key.name}.\n"
        f"Every row is still hot, and nothing in ClickHouse has changed. Next:\n"
        f"  hybridproxy check --config {config_path}\n"
        f"  hybridproxy serve --config {config_path}\n"
        f"  hybridproxy move {found.name} hot_from {found.example} --config {config_path}"
    )


def _table_name(text: str, database: str) -> TableName:
    name = parse_table_name(text, database)
    if name is None:
        raise HybridError(f"{text} is not a table's name. Write it like db.events.")
    return name


def _upstream(url: str, user: str) -> Upstream:
    password = SecretStr(os.environ.get(scaffold.PASSWORD_VARIABLE, ""))
    try:
        return Upstream(url=url, user=user, password=password)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise HybridError(f"--url: {problem}.") from None


async def _study(
    upstream: Upstream,
    source: TableName,
    name: TableName | None,
    column: str | None,
    warehouse: str | None,
) -> tuple[scaffold.Scaffold, str]:
    async with connect(upstream) as clickhouse:
        found = await scaffold.study(clickhouse, source, name, column)
        return found, warehouse or await scaffold.local_warehouse(clickhouse)
