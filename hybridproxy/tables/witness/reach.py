"""Which of the lake's rows a past statement would have reached."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.ledger.state import Ledger
from hybridproxy.sql.types import parse_type
from hybridproxy.statements.effects import Effect, effects_of_mutation, effects_of_statement
from hybridproxy.statements.past import at_time, stable_part
from hybridproxy.statements.verdicts import Reach
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.watermarks import Watermark
from hybridproxy.tables.witness.record import Bypass
from hybridproxy.tables.witness.testimony import Event

_SETTINGS = {**EXACT, **QUIET}


@dataclass(frozen=True)
class Reached:
    rows: int
    where: str  # true of them, in terms that name no value but a time


def row_effects(definition: Definition, event: Event) -> list[Effect]:
    """What the event did to rows, with its clock stopped. Columns and UUIDs are followed apart."""
    key = definition.segments[0].partition_key
    if event.text.lstrip().upper().startswith("RESTORE"):  # it only brings rows
        return []
    if event.is_mutation:
        effects = effects_of_mutation(event.text, key)
    else:
        effects = effects_of_statement(event.text, definition.hot_tables, key, event.database)
    return [_as_it_ran(effect, event.at) for effect in effects if _is_about_rows(effect)]


def _is_about_rows(effect: Effect) -> bool:
    if effect.reach is Reach.COLUMN:
        return "clock" in effect.depends_on  # it sets a TTL
    return effect.reach is not Reach.TABLE


def _as_it_ran(effect: Effect, at: int) -> Effect:
    if not effect.depends_on:
        return effect
    fixed = at_time(effect.predicate, at)
    if (stable := stable_part(fixed)) != fixed:
        return replace(effect, predicate=stable, removes="")
    return replace(effect, predicate=fixed, removes=effect.removes and at_time(effect.removes, at))


async def bypass_of(
    clickhouse: ClickHouse, definition: Definition, ledgers: Sequence[Ledger], event: Event
) -> Bypass | None:
    """None if it reached no row that the lake served. Raises if the lake cannot be read now."""
    if not (effects := row_effects(definition, event)):
        return None
    then = as_of(definition, event.at)
    predicate = " OR ".join(f"({effect.predicate})" for effect in effects)
    bypass = Bypass(kind="unexplained", event=event.id, at=event.started_at or event.at)
    try:
        reached = await reached_by(clickhouse, then, predicate)
    except ClickHouseError as error:
        if error.code in NOT_ABOUT_THE_STATEMENT:
            raise
        # It names a column that has gone since, or a virtual one.
        reached, effects = await reached_by(clickhouse, then, "1"), []
    if not reached.rows:
        return None
    bypass = bypass.model_copy(update={"rows": reached.rows, "where": reached.where})
    if not effects or not all(effect.understood for effect in effects):
        return bypass
    if all(effect.removes or effect.reach is Reach.DELETES for effect in effects):
        can_follow = all(effect.removes for effect in effects)
        return bypass.model_copy(update={"kind": "deleted", "can_follow": can_follow})
    beyond = await reached_by(clickhouse, then, f"({predicate}) AND NOT {_mirror(then, ledgers)}")
    changes = {"kind": "updated", "can_follow": not beyond.rows}
    if _may_change_axis(definition):
        changes["where"] = "1"
    return bypass.model_copy(update=changes)


def as_of(definition: Definition, at: int) -> Definition:
    """With the watermarks from before the last move, if that came later. The log shows late."""
    for name, watermark in definition.watermarks.items():
        if watermark.former and at < watermark.set_at - 1:
            earlier = watermark.at(watermark.former[-1])
            if earlier.key < watermark.key:
                definition = definition.moved(name, earlier.value)
    return definition


async def reached_by(clickhouse: ClickHouse, definition: Definition, predicate: str) -> Reached:
    total, spans = 0, []
    for segment in lakes_of(definition):
        served, axis = definition.predicates()[segment.name], _axis(definition)
        ends = "NULL, NULL"
        if axis:
            ends = ", ".join(_end(end, axis) for end in ("min", "max"))
        [[rows, first, last]] = await clickhouse.rows(
            f"SELECT count(), {ends} FROM {segment.relation.sql} "
            f"WHERE ({served}) AND ({predicate})",
            _SETTINGS,
        )
        if rows:
            total += rows
            spans.append(f"({served}){_between(axis, first, last)}")
    return Reached(total, " OR ".join(f"({span})" for span in spans))


def lakes_of(definition: Definition) -> list[SegmentDefinition]:
    return [segment for segment in definition.segments if segment.iceberg and segment.held_rows]


def _axis(definition: Definition) -> Watermark | None:
    return next((each for each in definition.watermarks.values() if each.subject), None)


def _end(function: str, axis: Watermark) -> str:
    value = f"{function}({axis.subject})"
    text = f"toString({value})"
    if parse_type(axis.type).is_time:
        text = f"concat(toString({value}, 'UTC'), 'Z')"
    return f"if(count({axis.subject}) = count(), {text}, NULL)"


def _between(axis: Watermark | None, first: str | None, last: str | None) -> str:
    """A further condition, or none if the span cannot be written or would show a key's value."""
    if axis and first and last and axis.type != "String":
        with contextlib.suppress(ValueError):
            low, high = axis.at(first).literal, axis.at(last).literal
            return f" AND {axis.subject} >= {low} AND {axis.subject} <= {high}"
    return ""


def _may_change_axis(definition: Definition) -> bool:
    """No update can change a key's column. A row whose time has changed may be anywhere."""
    first, axis = definition.segments[0], _axis(definition)
    keys = columns_in(f"{first.sorting_key} {first.partition_key}")
    columns = {column.name for column in definition.columns}
    return not axis or not columns_in(axis.subject) & columns <= keys


def _mirror(definition: Definition, ledgers: Sequence[Ledger]) -> str:
    """True of lake rows that the hot table holds too. Carried late rows are left out."""
    for ledger in ledgers:
        if source := ledger.sources.get(str(definition.name)):
            ranges = {n: each.model_copy(update={"files": []}) for n, each in source.ranges.items()}
            return mirrored(ranges, source.partition_key)
    return "0"
