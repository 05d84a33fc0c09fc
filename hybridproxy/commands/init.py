"""`hybridproxy init TABLE`."""

from __future__ import annotations

import asyncio
import os
import re
import textwrap
from pathlib import Path

import click
from pydantic import SecretStr, ValidationError

from hybridproxy.clickhouse.client import connect
from hybridproxy.commands.options import config_option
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
    text = config_path.read_bytes().decode() if exists else scaffold.head(config.upstream)
    if not config.catalogs:
        database = config_path.absolute().with_name("catalog.db")
        text = _with_entry(text, "catalogs", scaffold.catalog(str(database), warehouse))
    _save(
        config_path, _with_entry(text, "tables", found.entry(next(iter(config.catalogs), "lake")))
    )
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


def _with_entry(text: str, key: str, entry: str) -> str:
    """Put `entry` first under a top-level key, and change no other line."""
    newline = "\r\n" if "\r\n" in text else "\n"
    text += newline * (not text.endswith("\n"))
    section = re.compile(rf"^{key}: *(?:#.*)?\r?\n(?=(?:\s*#.*\n|\s*\n)*( *))", re.MULTILINE)
    if not section.search(text):
        text += f"{key}:{newline}"
    found = section.search(text)
    assert found
    indented = textwrap.indent(entry, found[1] or "  ").replace("\n", newline)
    return text[: found.end()] + indented + text[found.end() :]


def _save(path: Path, text: str) -> None:
    target = path.resolve()
    draft = target.with_name(f".{target.name}.new")
    try:
        draft.touch(target.stat().st_mode if target.exists() else 0o666)
        draft.write_bytes(text.encode())
        load(draft)
        draft.replace(target)
    except OSError as error:
        raise HybridError(f"{path}: cannot be written: {error.strerror}.") from None
    except HybridError:
        raise HybridError(
            f"{path}: its layout cannot be added to. Give --config a new file, and copy from it."
        ) from None
    finally:
        draft.unlink(missing_ok=True)
