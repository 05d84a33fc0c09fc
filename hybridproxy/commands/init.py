"""`hybridproxy init TABLE`."""

from __future__ import annotations

import asyncio
import os
import shlex
from pathlib import Path

import click
from pydantic import SecretStr, ValidationError
from rich.filesize import decimal

from hybridproxy.clickhouse.client import ClickHouse, connect
from hybridproxy.commands.options import config_option
from hybridproxy.config.edit import add_entries
from hybridproxy.config.fragments import parse_table_name
from hybridproxy.config.load import load
from hybridproxy.config.schema import Config
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.preflight.survey import OLD_DAYS, survey_database
from hybridproxy.sql.quote import literal
from hybridproxy.tables import scaffold
from hybridproxy.tables.errors import ready_to_paste


@click.command()
@click.argument("table")
@config_option
@click.option("--url", default=Upstream().url, show_default=True, help="ClickHouse's HTTP address.")
@click.option("--user", default="default", show_default=True, help="The proxy's own account.")
@click.option("--in-place", is_flag=True, help="Tier the table under the name that it has.")
@click.option("--name", metavar="DB.TABLE", help="The hybrid table's name, which must be free.")
@click.option("--column", help="The column to tier by. By default it comes from the table's keys.")
@click.option("--warehouse", metavar="URL", help="Where Iceberg data goes: file://... or s3://...")
def command(
    table: str,
    config_path: Path,
    url: str,
    user: str,
    in_place: bool,
    name: str | None,
    column: str | None,
    warehouse: str | None,
) -> None:
    """Write a configuration file for an existing MergeTree or Distributed TABLE.

    Every row stays hot, and nothing in ClickHouse changes. The password is read from
    CLICKHOUSE_PASSWORD. If the file exists, TABLE is added to it, under its own upstream.

    Given a database's name, it lists that database's tables and tiers those it can in place.
    """
    if in_place and name:
        raise click.UsageError("--in-place and --name exclude each other.")
    exists = config_path.exists() and config_path.stat().st_size > 0
    fresh = {"version": 1, "upstream": _upstream(url, user)}
    config = load(config_path) if exists else Config.model_validate(fresh)
    catalog = config.defaults.catalog or next(iter(config.catalogs), "lake")

    async def study() -> tuple[dict[str, str], str, str]:
        async with connect(config.upstream) as clickhouse:
            folder = warehouse or await scaffold.local_warehouse(clickhouse)
            if database := await _database(clickhouse, table):
                if name or column:
                    raise click.UsageError("--name and --column are for one table.")
                return *await _of_database(clickhouse, database, config, catalog), folder
            source = _table_name(table, "default")
            wanted = None
            if name:
                wanted = _table_name(name, source.database)
            elif in_place:
                wanted = source
            found = await scaffold.study(clickhouse, source, wanted, column)
            if found.name in config.hybrid_tables:
                raise HybridError(f"{config_path} has {found.name} already.")
            return {"tables": found.entry(catalog)}, _next_steps(found), folder

    entries, said, folder = asyncio.run(study())
    if not config.catalogs:
        database = config_path.absolute().with_name("catalog.db")
        entries = {"catalogs": scaffold.catalog(str(database), folder), **entries}
    add_entries(config_path, entries, None if exists else scaffold.head(config.upstream))
    click.echo(ready_to_paste(f"Wrote {config_path}: {said}", config_path))


def _next_steps(found: scaffold.Scaffold, what: str = "") -> str:
    served = (
        "is tiered in place," if found.name == found.source else f"serves {found.source}, tiered"
    )
    lines = [f"{found.name} {served} by {found.key.name}."]
    if found.derives:
        lines.append(f"{found.key.name} has a DEFAULT: see `derived` in the file.")
    if found.lifetime:
        period = found.lifetime.period
        lines.append(f"Its TTL deletes rows after {period}, so keep_total does that in the lake.")
    if found.has_other_ttl:
        lines.append("It has a TTL that keep_total cannot match. No row moves until that is gone.")
    what = what or "\n".join(lines)
    return (
        f"{what}\n"
        "Every row is still hot, and nothing in ClickHouse has changed. Next:\n"
        "  hybridproxy check\n  hybridproxy serve\n"
        f"  hybridproxy move {shlex.quote(str(found.name))} hot_from {found.example}"
    )


async def _database(clickhouse: ClickHouse, text: str) -> str:
    """The database that the text names. Empty if it names a table, as one in `default` may."""
    bare = text.removesuffix(".*")
    name = parse_table_name(bare, "default")
    if not name or parse_table_name(bare):
        return ""
    # EXISTS fails without a grant on the name. These lists hold what the account may see.
    is_table = await clickhouse.rows(f"SELECT 1 FROM system.tables WHERE {name.condition()}")
    if is_table and not text.endswith(".*"):
        return ""
    listed = f"SELECT 1 FROM system.databases WHERE name = {literal(name.name)}"
    return name.name if await clickhouse.rows(listed) else ""


async def _of_database(
    clickhouse: ClickHouse, database: str, config: Config, catalog: str
) -> tuple[dict[str, str], str]:
    found = await survey_database(clickhouse, database)
    known: set[TableName | None] = set()  # the file's tables, and their sources
    for name, table in config.hybrid_tables.items():
        known.add(name)
        for segment in table.segments:
            known.add(parse_table_name(segment.source or "", name.database))
    tables = [(size, entry) for size, entry in found.tables if entry.name not in known]
    reasons = found.left_out | {
        e.name: "the file has it" for _, e in found.tables if e.name in known
    }
    lines = []
    for size, entry in tables:
        ttl = f", with keep_total: {entry.lifetime.period} as its TTL" if entry.lifetime else ""
        lines.append(f"  {decimal(size):>10}  {entry.name}, by {entry.key.name}{ttl}")
    if reasons:
        lines += ["Left out:", *(f"  {name}: {why}" for name, why in reasons.items())]
    if not tables:
        raise HybridError("\n".join([f"{database} has no table to add.", *lines]))
    is_short = len(config.catalogs) < 2 or config.defaults.catalog
    texts = [each.short_entry(catalog) if is_short else each.entry(catalog) for _, each in tables]
    entries = {"tables": "".join(texts)}
    # Defaults would change the tables that the file has already.
    if not config.tables and "defaults" not in config.model_fields_set:
        entries = {"defaults": scaffold.DEFAULTS, **entries}
    head = (
        f"{len(tables)} tables in place, with the bytes of their rows older than {OLD_DAYS} days:"
    )
    return entries, _next_steps(tables[0][1], "\n".join([head, *lines]))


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
