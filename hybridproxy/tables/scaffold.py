"""The first file for an existing table, with every row still hot."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import GONE, ClickHouseError
from hybridproxy.clickhouse.topology import TableEngine, topology_of
from hybridproxy.config.server import Upstream
from hybridproxy.config.shorthand import lake_name
from hybridproxy.errors import HybridError
from hybridproxy.model import Column, TableName
from hybridproxy.sql.engines import is_merge_tree, merging_mode
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.quote import readable
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.sources import inspect
from hybridproxy.tables.ttl import Lifetime, Ttl, counts_from, lifetime_of, ttls_of

PASSWORD_VARIABLE = "CLICKHOUSE_PASSWORD"
_USUAL_USER_FILES = "/var/lib/clickhouse/user_files/"
# No row can lie below these, not even one that is inserted later.
_FLOORS = {"Date": "1970-01-01", "DateTime": "1970-01-01 00:00:00Z", "Date32": "1900-01-01"}

_HEAD = """\
version: 1
listen: 127.0.0.1:8124         # point HTTP clients here
native_listen: 127.0.0.1:9124  # and those of the native protocol here
admin_listen: 127.0.0.1:8125   # status page, /metrics, /readyz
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
  # Give ClickHouse its keys by clickhouse.named-collection, which keeps them out of backups.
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
_SHORT_ENTRY = """\
{name}:
  tier_by: {key}
  watermarks: {{hot_from: {floor}}}
"""
DEFAULTS = """\
# keep_hot: 90 days  # makes serve move, trim and maintain by itself
"""


@dataclass(frozen=True)
class Scaffold:
    source: TableName
    name: TableName
    key: Column
    example: str  # a value of the key that some rows lie below
    derives: bool = False  # in every row so far, the key equals its DEFAULT over another column
    lifetime: Lifetime | None = None  # of its TTL, if keep_total can do the same in the lake
    has_other_ttl: bool = False  # that keeps rows from moving

    @property
    def retention(self) -> str:
        """The keys that make the lake lose the rows that the table's TTL would delete."""
        if not self.lifetime:
            return ""
        text = f"  keep_total: {self.lifetime.period}  # as the table's TTL; the two must agree\n"
        if parse_type(self.key.type).core.is_integer:
            text += f"  time_unit: {self.lifetime.time_unit}\n"
        return text

    @property
    def floor(self) -> str:
        core = parse_type(self.key.type).core
        least = -(2 ** (int(core.name[3:]) - 1)) if core.name.startswith("Int") else 0
        return str(least) if core.is_integer else _FLOORS.get(core.name, "1900-01-01 00:00:00Z")

    def short_entry(self, catalog: str) -> str:
        """For a table in place, beside `defaults`."""
        if parse_type(self.key.type).nullable:
            return self.entry(catalog)
        name, key = _yaml(self.name.readable), _yaml(readable(self.key.name))
        return _SHORT_ENTRY.format(name=name, key=key, floor=_yaml(self.floor)) + self.retention

    def entry(self, catalog: str) -> str:
        """What goes under `tables`."""
        key, kind = readable(self.key.name), parse_type(self.key.type)
        hot = f"{key} >= {{hot_from}}"
        if kind.nullable:
            hot += f" OR {key} IS NULL"
        text = _ENTRY.format(
            name=_yaml(self.name.readable),
            example=self.example,
            floor=self.floor,
            source=_yaml(self.source.readable),
            hot=_yaml(hot),
            cold=_yaml(f"{key} < {{hot_from}}"),
            catalog=_yaml(catalog),
            lake_table=lake_name(self.name),
        )
        policy = "  # keep_hot: 90 days  # makes serve move, trim and maintain by itself\n"
        if kind.core.is_integer and not self.lifetime:
            policy += "  # time_unit: seconds  # keep_hot needs it, for a time since 1970\n"
        if self.derives:
            derived = f"{{{_yaml(self.key.name)}: {json.dumps(self.key.default_expression)}}}"
            policy += (
                "  # If no writer ever sets it otherwise, this lets filters on its source prune:\n"
                f"  # derived: {derived}\n"
            )
        return text + self.retention + policy


def published_entry(definition: Definition) -> str:
    """An entry under `tables` for what is published. A function's arguments are not."""
    lines = [f"  {_yaml(definition.name.readable)}:"]
    values = (f"{name}: {_yaml(each.value)}" for name, each in definition.watermarks.items())
    lines.append(f"    watermarks: {{{', '.join(values)}}}")
    for key in ("allow_gaps", "definer"):
        if getattr(definition, key):
            lines.append(f"    {key}: true")
    if definition.declared:
        lines.append(f"    derived: {json.dumps(definition.declared)}")
    lines.append("    segments:")
    for segment in definition.segments:
        lines += [f"      - name: {segment.name}", f"        where: {_yaml(segment.where)}"]
        if segment.iceberg:
            lines.append(f"        iceberg: {json.dumps(segment.iceberg.model_dump())}")
        elif segment.function:
            lines.append(f"        source:  # write the call of {segment.label} again")
        else:
            lines.append(f"        source: {_yaml(segment.table.readable)}")
        if segment.settings:
            lines.append(f"        settings: {json.dumps(segment.settings)}")
    return "\n".join(lines)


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
    engine = await (await topology_of(clickhouse, source)).engine(clickhouse)
    key = _choose_key(source, found.columns, _key_names(engine), column)
    name = name or await _choose_name(clickhouse, source)
    if name != source and await clickhouse.value(f"EXISTS TABLE {name.sql}"):
        raise HybridError(f"{name} exists already. Give the hybrid table another with --name.")
    newest = f"max({readable(key.name)})"
    if not parse_type(key.type).core.is_integer:
        newest = f"toStartOfMonth({newest})"
    example = await clickhouse.value(f"SELECT toString({newest}) FROM {source.sql}")
    others = {column.name for column in found.columns} & columns_in(key.default_expression)
    derives = key.default_kind == "DEFAULT" and bool(others)
    if derives:
        differs = f"{readable(key.name)} != ({key.default_expression})"
        try:
            derives = not await clickhouse.rows(
                f"SELECT 1 FROM {source.sql} WHERE {differs} LIMIT 1"
            )
        except ClickHouseError:  # it reads an EPHEMERAL column too
            derives = False
    ttls = list(ttls_of(engine))
    lifetime = await _lifetime(clickhouse, source, key, found.columns, ttls)
    has_other_ttl = len(ttls) > (1 if lifetime else 0)
    return Scaffold(source, name, key, example or "VALUE", derives, lifetime, has_other_ttl)


async def _lifetime(
    clickhouse: ClickHouse,
    source: TableName,
    key: Column,
    columns: Sequence[Column],
    ttls: Sequence[Ttl],
) -> Lifetime | None:
    """Of the TTL that deletes rows by the key's time, if there is one."""
    for ttl in ttls:
        if lifetime := await lifetime_of(clickhouse, ttl, columns):
            time_unit = None
            if parse_type(key.type).core.is_integer and not (time_unit := lifetime.time_unit):
                return None
            if await counts_from(clickhouse, lifetime, readable(key.name), time_unit, source.sql):
                return lifetime
    return None


async def local_warehouse(clickhouse: ClickHouse) -> str:
    """A folder that ClickHouse may read, which it names when a file is not there."""
    folder = _USUAL_USER_FILES
    try:
        await clickhouse.execute("SELECT 1 FROM file('hybridproxy-absent', 'CSV', 'a UInt8')")
    except ClickHouseError as error:
        if found := re.search(r"(/[^\"']*?/)(?:\./)?hybridproxy-absent", str(error)):
            folder = found[1]
    return f"file://{folder}warehouse"


def _key_names(engine: TableEngine) -> list[str]:
    """The words of the partition key, then those of the sorting key."""
    keys = [engine.partition_key, engine.sorting_key]
    if merging_mode(engine.engine):  # rows that merge must stay on one side
        keys.reverse()
    return [unquote(each.text) for each in tokens_of(" ".join(keys))]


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


def _yaml(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][\w ./<>={}-]*|\w+://[\w./:-]+\w", text, re.ASCII)
    return text if plain else json.dumps(text.replace("${", "$${"), ensure_ascii=False)
