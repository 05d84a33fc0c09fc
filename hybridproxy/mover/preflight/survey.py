"""Which of a database's tables are worth tiering, and why the others cannot be."""

from __future__ import annotations

from dataclasses import dataclass, field

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import brief
from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.clickhouse.topology import topology_of
from hybridproxy.errors import HybridError
from hybridproxy.model import TableName
from hybridproxy.mover.hot_table import describe
from hybridproxy.sql.engines import is_merge_tree
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.types import parse_type
from hybridproxy.tables import scaffold
from hybridproxy.tables.sources import inspect

OLD_DAYS = 90


@dataclass
class Candidates:
    tables: list[tuple[int, scaffold.Scaffold]] = field(default_factory=list)  # and bytes freed
    left_out: dict[TableName, str] = field(default_factory=dict)


async def survey_database(clickhouse: ClickHouse, database: str) -> Candidates:
    """The tables come largest first, by the bytes of their rows that are older than OLD_DAYS."""
    listed = await clickhouse.rows(
        f"SELECT name, engine FROM system.tables WHERE database = {literal(database)} "
        "AND NOT position(create_table_query, ' COMMENT \\'hybridproxy ') ORDER BY name"
    )
    engines, found = {TableName(database, name): engine for name, engine in listed}, Candidates()
    for name in (name for name, engine in engines.items() if engine == "Distributed"):
        if (local := (await topology_of(clickhouse, name)).local) in engines:
            found.left_out[local] = f"it is tiered through {name}"
    for name, engine in engines.items():
        if not is_merge_tree(engine) and engine != "Distributed":
            found.left_out[name] = f"it is a {engine}"
        elif name.name.startswith(".inner"):
            found.left_out[name] = "it belongs to a materialized view"
        elif name not in found.left_out:
            try:
                found.tables.append(await _candidate(clickhouse, name))
            except HybridError as error:
                found.left_out[name] = brief(error)
    found.tables.sort(key=lambda each: -each[0])
    return found


async def _candidate(clickhouse: ClickHouse, name: TableName) -> tuple[int, scaffold.Scaffold]:
    entry = await scaffold.study(clickhouse, name, name, None)
    if parse_type(entry.key.type).core.is_integer:
        raise HybridError("it has no date or time column. To tier it by a number, run init on it")
    if entry.has_other_ttl:
        raise HybridError("it has a TTL that keep_total cannot match, so no row could move")
    old = f"{identifier(entry.key.name)} < toStartOfMonth(toDate32(today() - {OLD_DAYS}))"
    source = await describe(clickhouse, name, (await inspect(clickhouse, name)).columns, old)
    await source.check_predicate(clickhouse, old)
    rows = await clickhouse.value(f"SELECT count() FROM {name.sql} WHERE {old}", EXACT)
    return rows * source.stored_row_bytes, entry
