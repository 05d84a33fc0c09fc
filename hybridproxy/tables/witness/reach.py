"""Which of the lake's rows a past statement would have reached."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import NOT_ABOUT_THE_STATEMENT, ClickHouseError
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.ledger.state import Ledger
from hybridproxy.model import digest
from hybridproxy.sql.parser import parse_expression
from hybridproxy.sql.tree import conjuncts
from hybridproxy.sql.types import parse_type
from hybridproxy.statements.effects import Effect, effects_of_mutation, effects_of_statement, joined
from hybridproxy.statements.past import at_time, stable_part
from hybridproxy.statements.verdicts import Reach
from hybridproxy.tables.definition import Definition, SegmentDefinition
from hybridproxy.tables.handover import mirrored
from hybridproxy.tables.predicates import columns_in
from hybridproxy.tables.watermarks import Watermark
from hybridproxy.tables.witness.record import Bypass
from hybridproxy.tables.witness.replay import replay_of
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
    clickhouse: ClickHouse,
    definition: Definition,
    ledgers: Sequence[Ledger],
    event: Event,
    is_behind: bool = False,
) -> Bypass | None:
    """None if it reached no row that the lake served. Raises if the lake cannot be read now.

    `is_behind` says that the lake has yet to get an earlier change of values.
    """
    if not (effects := row_effects(definition, event)):
        return None
    then = as_of(definition, event.at)
    predicate = joined("OR", [effect.predicate for effect in effects])
    if is_behind:
        predicate = joined("OR", [_over_keys(definition, effect.predicate) for effect in effects])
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
    changes: dict[str, object] = {
        "rows": reached.rows,
        "where": reached.where,
        "store": event.store,
    }
    if not effects or not all(effect.understood for effect in effects):
        return bypass.model_copy(update=changes)
    replay, mirror = replay_of(definition, event), _mirror(then, ledgers)
    if all(effect.removes or effect.reach is Reach.DELETES for effect in effects):
        changes |= {"kind": "deleted", "can_follow": all(effect.removes for effect in effects)}
    else:
        beyond = await reached_by(clickhouse, then, f"({predicate}) AND NOT {mirror}")
        changes |= {"kind": "updated", "can_follow": bool(replay) or not beyond.rows}
        if _may_change_axis(definition) and not replay:
            changes["where"] = "1"
    if replay and (event.is_mutation or not replay.removes):
        changes["replay"] = digest(replay.command)
    if replay and event.is_mutation and definition.takes_statements:
        deleted = [effect.removes for effect in effects if effect.removes]
        changes["is_plain"] = not await _empties_a_range(clickhouse, then, ledgers, deleted)
    return bypass.model_copy(update=changes)


def _over_keys(definition: Definition, predicate: str) -> str:
    """The conditions that no update can have made true. They hold for at least the same rows."""
    first = definition.segments[0]
    keys = columns_in(f"{first.sorting_key} {first.partition_key}")
    changeable = {column.name for column in definition.columns} - keys
    texts = (predicate[node.start : node.end] for node in conjuncts(parse_expression(predicate)))
    return joined("AND", [text for text in texts if not columns_in(text) & changeable])


async def _empties_a_range(
    clickhouse: ClickHouse, definition: Definition, ledgers: Sequence[Ledger], deleted: list[str]
) -> bool:
    """Whether it takes all of a range's exported rows, or all that the hot table had of them.

    That is also what a trim by hand does.
    """
    sources = (ledger.sources.get(str(definition.name)) for ledger in ledgers)
    source = next(filter(None, sources), None)
    if not deleted or not source:
        return bool(deleted)
    is_gone, mirror = f"ifNull({joined('OR', deleted)}, 0) != 0", _mirror(definition, ledgers)
    [segment] = lakes_of(definition)
    rows = (
        f"SELECT {source.partition_key} AS _hp_range, {is_gone} AS _hp_gone, "
        f"ifNull({mirror}, 0) AS _hp_mirror FROM {segment.relation.sql} "
        f"WHERE {definition.predicates()[segment.name]}"
    )
    emptied = (
        f"SELECT 1 FROM ({rows}) GROUP BY _hp_range HAVING min(_hp_gone) "
        "OR (max(_hp_mirror) AND NOT max(_hp_mirror AND NOT _hp_gone)) LIMIT 1"
    )
    return bool(await clickhouse.rows(emptied, _SETTINGS))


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
