"""A TTL must not delete or rewrite a row before the row is safe in the lake."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridproxy.clickhouse.settings import EXACT
from hybridproxy.mover.hot_table import HotTable
from hybridproxy.mover.pair import TierPair
from hybridproxy.sql.lexer import Token, tokens_of, unquote
from hybridproxy.sql.quote import identifier, literal, negated, readable
from hybridproxy.sql.types import parse_type, split_arguments

_DAY = 86_400
_NOTICE_DAYS = 7  # without keep_hot, nothing says when rows will move
_ACTIONS = ("DELETE", "WHERE", "GROUP", "TO", "RECOMPRESS", "SETTINGS", "PRIMARY", "COMMENT")


@dataclass(frozen=True)
class Ttl:
    expression: str
    column: str = ""  # whose values it resets
    groups: bool = False

    @property
    def expiry(self) -> str:
        return f"toInt64(toDateTime64({self.expression}, 0))"


def ttls_of(source: HotTable) -> Iterator[Ttl]:
    """Those that delete or rewrite rows. One that moves or recompresses parts does no harm."""
    text = source.engine.create_table_query
    for item in source.engine.elements:
        if rest := item[_outside_brackets(item[1:], ("TTL",)) + 2 :]:
            yield Ttl(_until_action(text, rest), unquote(item[0].text))
    text = source.engine.engine_full
    clauses = tokens_of(text)
    clauses = clauses[_outside_brackets(clauses, ("TTL",)) + 1 :]
    for item in split_arguments(clauses[: _outside_brackets(clauses, ("SETTINGS", "COMMENT"))]):
        action = [token.key for token in item[_outside_brackets(item, _ACTIONS) :]]
        if action[:1] not in (["TO"], ["RECOMPRESS"]):
            yield Ttl(_until_action(text, item), groups="GROUP" in action)
        if "GROUP" in action:  # the commas that follow are its own
            return


def _outside_brackets(tokens: Sequence[Token], keys: Sequence[str]) -> int:
    depth = 0
    for at, token in enumerate(tokens):
        if not depth and token.text in keys:
            return at
        depth += (token.key in ("(", "[")) - (token.key in (")", "]"))
    return len(tokens)


def _until_action(text: str, tokens: Sequence[Token]) -> str:
    return text[tokens[0].start : tokens[_outside_brackets(tokens, _ACTIONS) - 1].end]


async def ttl_faults(pair: TierPair) -> Iterator[tuple[bool, str]]:
    """For each TTL, whether it fails `check`, and what to say."""
    source, table = pair.source, pair.deployment.config.hybrid_tables[pair.definition.name]
    found = []
    for ttl in ttls_of(source):
        what = f"the TTL of column {ttl.column}" if ttl.column else "its TTL"
        effect = "rewrite" if ttl.column or ttl.groups else "delete"
        remedy = f"MODIFY COLUMN {readable(ttl.column)} REMOVE TTL" if ttl.column else "REMOVE TTL"
        cluster = f" ON CLUSTER {literal(name)}" if (name := source.topology.cluster) else ""
        alter = f"ALTER TABLE {'.'.join(map(readable, source.local))}{cluster} {remedy}"
        if await _comes_too_early(pair, ttl):
            why = "before keep_hot has moved them" if table.keep_hot else "that have not moved"
            text = f"{what} ({ttl.expression}) will {effect} rows {why}. Run: {alter}"
            found.append((True, f"In {source.local}, {text}"))
        elif effect == "rewrite" or not table.keep_total:
            advice = "" if effect == "rewrite" else " Set keep_total for that."
            text = f"{what} ({ttl.expression}) does not {effect} rows in the lake.{advice}"
            found.append((False, f"In {source.local}, {text}"))
    return iter(found)


async def _comes_too_early(pair: TierPair, ttl: Ttl) -> bool:
    source, config = pair.source, pair.deployment.config
    period = config.hybrid_tables[pair.definition.name].hot_period
    hot = f"FROM {source.table.sql} WHERE {negated(pair.cold_predicate)}"
    if not period or not source.time_column:
        soon = f"{ttl.expiry} BETWEEN 1 AND toInt64(now()) + {_NOTICE_DAYS * _DAY}"
        return bool(await pair.clickhouse.rows(f"SELECT 1 {hot} AND {soon} LIMIT 1", EXACT))
    # The watermark stands at the start of a day, and the trim comes later still.
    lag = (3600 if period.unit == "hour" else _DAY) + config.trim_grace + config.move_interval
    time = f"toDateTime64({identifier(source.time_column)}, 0)"
    early = f"{ttl.expiry} BETWEEN 1 AND toInt64({time} + INTERVAL {period.count} {period.unit})"
    # A made-up row of today stands in where the table is empty.
    today = ", ".join(
        f"CAST(now(), {literal(c.type)}) AS {identifier(c.name)}"
        if (kind := parse_type(c.type).core).is_date or kind.is_time
        else f"any({identifier(c.name)}) AS {identifier(c.name)}"
        for c in source.columns
    )
    table = source.table.sql
    for rows in (table, f"(SELECT {today} FROM (SELECT * FROM {table} LIMIT 1))"):
        query = f"SELECT 1 FROM {rows} WHERE {early} + {lag:.0f} LIMIT 1"
        if await pair.clickhouse.rows(
            query, {**EXACT, "asterisk_include_materialized_columns": "1"}
        ):
            return True
    return False
