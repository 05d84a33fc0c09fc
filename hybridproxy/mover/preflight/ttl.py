"""A TTL does not reach the lake. So `keep_total` must do there what it does, or no row may move."""

from __future__ import annotations

from hybridproxy.config.amounts import Period
from hybridproxy.config.tables import TableConfig
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.quote import literal, negated, readable
from hybridproxy.sql.types import parse_type
from hybridproxy.tables.errors import TableError
from hybridproxy.tables.ttl import Lifetime, Ttl, counts_from, lifetime_of, ttls_of
from hybridproxy.tables.validate.coverage import can_match

_HOUR, _DAY = 3600, 86_400


async def check_ttls(pair: TierPair, cold_then: str = "") -> None:
    """Refuse to go on beside such a TTL, unless `cold_then`, the next predicate, is a move back."""
    if not (problems := await ttl_problems(pair)):
        return
    if cold_then and cold_then != pair.cold_predicate:
        gained = f"({cold_then}) AND {negated(pair.cold_predicate)}"
        if not await can_match(pair.clickhouse, pair.definition, gained):
            return
    raise TableError(pair.definition.name, "\n".join(problems), "keep_total")


async def ttl_problems(pair: TierPair) -> list[str]:
    """For each TTL under which cold rows would differ from a plain table's: why, and the remedy."""
    table = pair.deployment.config.hybrid_tables.get(pair.definition.name)
    if not table:
        return []
    problems = []
    for ttl in ttls_of(pair.source.engine):
        if problem := await _problem(pair, table, ttl):
            whose = f"column {ttl.column} of {pair.source.local}" if ttl.column else None
            subject = f"The TTL of {whose or pair.source.local} ({ttl.expression})"
            problems.append(f"{subject} {problem}: {_removal(pair, ttl)}")
    return problems


async def _problem(pair: TierPair, table: TableConfig, ttl: Ttl) -> str:
    """The rest of a sentence about the TTL, up to the statement that removes it."""
    if ttl.column or ttl.groups:
        return "rewrites old rows, and would leave those in the lake as they are. To tier them, run"
    lifetime = await _lifetime_by_the_key(pair, table, ttl)
    if not lifetime:
        return (
            "would leave rows in the lake that it should delete, and no keep_total deletes the "
            "same ones: that goes by the watermark's column alone. To tier the table, run"
        )
    period, total = lifetime.period, table.total_period
    if not total or total.simplest != period:
        lake = f"keep_total is {table.keep_total}" if total else "the lake would keep them"
        return (
            f"deletes rows after {period}, but {lake}. To delete them there too, write "
            f"`keep_total: {period}` in the table's entry. Or else run"
        )
    if table.hot_period and _moves_too_late(pair, table.hot_period, period):
        return (
            f"deletes rows before `keep_hot: {table.keep_hot}` has moved them. "
            "Shorten keep_hot, or else run"
        )
    return ""


async def _lifetime_by_the_key(pair: TierPair, table: TableConfig, ttl: Ttl) -> Lifetime | None:
    """The TTL's lifetime, if it counts from the time by which `keep_total` goes."""
    source, watermarks = pair.source, list(table.lake_watermarks)
    watermark = pair.definition.watermarks.get(watermarks[0]) if len(watermarks) == 1 else None
    if not watermark or not watermark.subject:
        return None
    if not (lifetime := await lifetime_of(pair.clickhouse, ttl, source.columns)):
        return None
    kind, time_unit = parse_type(watermark.type), None
    if kind.is_integer:
        time_unit = table.time_unit or lifetime.time_unit
    if not (kind.is_date or kind.is_time or time_unit):
        return None
    key, rows = watermark.subject, source.table.sql
    return lifetime if await counts_from(pair.clickhouse, lifetime, key, time_unit, rows) else None


def _moves_too_late(pair: TierPair, hot: Period, lifetime: Period) -> bool:
    # The watermark stands at the start of a day or an hour, and the trim comes later still.
    config = pair.deployment.config
    lag = (_HOUR if hot.unit == "hour" else _DAY) + config.trim_grace + config.move_interval
    return lifetime.hours * _HOUR <= hot.hours * _HOUR + lag


def _removal(pair: TierPair, ttl: Ttl) -> str:
    source = pair.source
    table = source.local.readable
    if cluster := source.topology.cluster:
        table += f" ON CLUSTER {literal(cluster)}"
    if ttl.column:
        return f"ALTER TABLE {table} MODIFY COLUMN {readable(ttl.column)} REMOVE TTL"
    return f"ALTER TABLE {table} REMOVE TTL"
