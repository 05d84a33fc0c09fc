"""The first file for an existing table, with every row still hot."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.config.server import Upstream
from hybridproxy.errors import HybridError
from hybridproxy.model import Column, TableName
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import readable
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.sources import inspect

PASSWORD_VARIABLE = "CLICKHOUSE_PASSWORD"
_USUAL_USER_FILES = "/var/lib/clickhouse/user_files/"
# No row can lie below these, not even one that is inserted later.
_FLOORS = {"Date": "1970-01-01", "DateTime": "1970-01-01 00:00:00Z", "Date32": "1900-01-01"}

_HEAD = """\
version: 1
listen: 127.0.0.1:8124        # point clients here
admin_listen: 127.0.0.1:8125  # status page, /metrics, /readyz
upstream:
  url: {url}
  user: {user}  # publishes the views; callers keep their own accounts
  password: ${{{variable}:-}}
"""
_CATALOG = """\
lake:  # PyIceberg's own catalog properties. For REST: type: rest, uri: https://...
  type: sql
  uri: {uri}
  # Both ClickHouse and hybridproxy must reach it. If they run on different machines, use
  # s3://bucket/path, with s3.endpoint, s3.access-key-id and s3.secret-access-key.
  warehouse: {warehouse}
"""
_ENTRY = """\
{name}:  # the name to query
  watermarks:
    # Every row is still hot. To export those before {example} and serve them from Iceberg:
    #   hybridproxy move {name} hot_from {example}
    hot_from: {floor}
  segments:
    - name: hot  # the first segment gives the columns and takes inserts
      source: {source}
      where: {hot}
    - name: cold  # the first move creates this table
      iceberg:
        catalog: {catalog}
        table: {lake_table}
      where: {cold}
"""


@dataclass(frozen=True)
class Scaffold:
    source: TableName
    name: TableName
    key: Column
    example: str  # a value of the key that some rows lie below

    def entry(self, catalog: str) -> str:
        """What goes under `tables`."""
        key, kind = readable(self.key.name), parse_type(self.key.type)
        core = kind.core
        least = -(2 ** (int(core.name[3:]) - 1)) if core.name.startswith("Int") else 0
        text = _ENTRY.format(
            name=_yaml(_dotted(self.name)),
            example=self.example,
            floor=least if core.is_integer else _FLOORS.get(core.name, "1900-01-01 00:00:00Z"),
            source=_yaml(_dotted(self.source)),
            hot=_yaml(f"{key} >= {{hot_from}}" + f" OR {key} IS NULL" * kind.nullable),
            cold=_yaml(f"{key} < {{hot_from}}"),
            catalog=_yaml(catalog),
            lake_table=".".join(re.sub(r"\W", "_", part, flags=re.ASCII) for part in self.name),
        )
        policy = "  # keep_hot: 90 days  # makes serve move and trim by itself\n"
        return text + policy * (not core.is_integer)


def head(upstream: Upstream) -> str:
    return _HEAD.format(
        url=_yaml(upstream.url), user=_yaml(upstream.user), variable=PASSWORD_VARIABLE
    )


def catalog(database_file: str, warehouse: str) -> str:
    return _CATALOG.format(uri=_yaml(f"sqlite:///{database_file}"), warehouse=_yaml(warehouse))


async def study(
    clickhouse: ClickHouse, source: TableName, name: TableName | None, column: str | None
) -> Scaffold:
    try:
        found = await inspect(clickhouse, source)
    except ClickHouseError as error:
        if error.code in GONE:
            raise HybridError(f"{source} does not exist on {clickhouse.url}.") from None
        raise
    if found.engine and not is_merge_tree(found.engine):
        raise HybridError(f"{source} is a {found.engine}. Give a MergeTree or Distributed table.")
    key = _choose_key(source, found.columns, await _key_names(clickhouse, source), column)
    name = name or await _choose_name(clickhouse, source)
    if await clickhouse.value(f"EXISTS TABLE {name.sql}"):
        raise HybridError(f"{name} exists already. Give the hybrid table another with --name.")
    newest = f"max({readable(key.name)})"
    if not parse_type(key.type).core.is_integer:
        newest = f"toStartOfMonth({newest})"
    example = await clickhouse.value(f"SELECT toString({newest}) FROM {source.sql}")
    return Scaffold(source, name, key, example or "VALUE")


async def local_warehouse(clickhouse: ClickHouse) -> str:
    """A folder that ClickHouse may read, which it names when a file is not there."""
    folder = _USUAL_USER_FILES
    try:
        await clickhouse.execute("SELECT 1 FROM file('hybridproxy-absent', 'CSV', 'a UInt8')")
    except ClickHouseError as error:
        if found := re.search(r"(/[^\"']*?/)(?:\./)?hybridproxy-absent", str(error)):
            folder = found[1]
    return f"file://{folder}warehouse"


async def _key_names(clickhouse: ClickHouse, source: TableName) -> list[str]:
    """The words of the partition key, then those of the sorting key."""
    found = await (await topology_of(clickhouse, source)).engine(clickhouse)
    return [unquote(each.text) for each in tokens_of(f"{found.partition_key} {found.sorting_key}")]


def _choose_key(
    source: TableName, columns: tuple[Column, ...], keyed: list[str], wanted: str | None
) -> Column:
    kinds = {c: parse_type(c.type).core for c in columns if c.default_kind != "ALIAS"}
    moments = [column for column, kind in kinds.items() if kind.is_date or kind.is_time]
    numbers = [column for column, kind in kinds.items() if "Int" in kind.name and kind.is_integer]
    if wanted is None:
        ranked = sorted(moments, key=lambda c: [*keyed, c.name].index(c.name))
        ranked += sorted((c for c in numbers if c.name in keyed), key=lambda c: keyed.index(c.name))
    else:
        ranked = [column for column in (*moments, *numbers) if column.name == wanted]
    if not ranked:
        which = f"column {wanted}" if wanted else "column to tier by. Name one with --column"
        raise HybridError(f"{source} has no date, time or integer {which}.")
    return ranked[0]


async def _choose_name(clickhouse: ClickHouse, source: TableName) -> TableName:
    short = source._replace(name=source.name.removesuffix("_hot"))
    taken = await clickhouse.value(f"EXISTS TABLE {short.sql}")
    return source._replace(name=f"{short.name}_hybrid") if taken else short


def _dotted(name: TableName) -> str:
    return ".".join(map(readable, name))


def _yaml(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][\w ./<>={}-]*|\w+://[\w./:-]+\w", text, re.ASCII)
    return text if plain else json.dumps(text.replace("${", "$${"), ensure_ascii=False)
