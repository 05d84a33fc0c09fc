"""Give the lake a change that went round the proxy."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from hybridproxy.errors import HybridError, command_line
from hybridproxy.mover.run import MoverRun
from hybridproxy.mover.statements.observe import new_statement
from hybridproxy.mover.statements.record import Record
from hybridproxy.mover.statements.stages import alter_lake
from hybridproxy.statements.effects import joined
from hybridproxy.statements.work import Alteration, ColdChange
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.publish.publisher import Publisher
from hybridproxy.tables.witness.account import Hearing
from hybridproxy.tables.witness.reach import as_of, lakes_of, row_effects
from hybridproxy.tables.witness.record import Bypass
from hybridproxy.tables.witness.replay import commands_of, is_overtaken, replay_of
from hybridproxy.tables.witness.testimony import Event


async def follow(run: MoverRun, bypasses: Sequence[Bypass]) -> None:
    """They are one statement, on one shard or several. No row has moved since.

    If it cannot be carried out after all, it is left as a conflict, and this raises.
    """
    pair, first = run.pairs[0], bypasses[0]
    hearing = await Hearing.hold(pair.replicas.awake, run.definition, since=first.at - 1)
    try:
        change = _change(run.definition, first, hearing.testimony.events)
        statement = await new_statement(pair, change, secrets.token_hex(8))
    except _CannotFollowError as error:
        name = run.definition.name
        amended = await Publisher(run.deployment).amend(name, lambda d: _for_operator(d, bypasses))
        run.published(amended)
        raise HybridError(
            f"{name} was changed without the proxy, and the lake cannot follow: {error}. "
            f"See: {command_line('resolve', name)}"
        ) from None
    begun = {"stage": "altering", "answered_at": statement.at, "closed": ""}
    events = tuple(bypass.event for bypass in bypasses)
    record = Record(run, statement.model_copy(update={**begun, "events": events}))
    await record.begin(change)
    await alter_lake(record)


class _CannotFollowError(Exception):
    pass


def _change(definition: Definition, bypass: Bypass, events: Sequence[Event]) -> ColdChange:
    event = next((each for each in events if each.id == bypass.event), None)
    if not event:
        raise _CannotFollowError("ClickHouse no longer has the statement, as when it was killed")
    if is_overtaken(definition, event, events):
        raise _CannotFollowError("a column that it names has changed since")
    effects = row_effects(definition, event)
    kind = ", ".join(dict.fromkeys(command.kind for command in commands_of(event)))
    reach = f"({joined('OR', [effect.predicate for effect in effects])})"
    if bypass.replay and (alteration := replay_of(definition, event)):
        return ColdChange(definition.name, kind, reach, (alteration,))
    if bypass.kind == "updated":  # the hot table has all its rows, which replace their copies
        return ColdChange(definition.name, kind, reach, is_repeatable=False)
    then = as_of(definition, event.at)
    served = joined("OR", [then.predicates()[each.name] for each in lakes_of(then)])
    removed = f"(({joined('OR', [effect.removes for effect in effects])}) AND ({served}))"
    return ColdChange(definition.name, kind, reach, (Alteration.deleting(removed),))


def _for_operator(definition: Definition, bypasses: Sequence[Bypass]) -> Definition:
    if not (witnessed := definition.witnessed):
        return definition
    given_up = {"is_plain": False, "can_follow": False, "replay": ""}
    kept = (b.model_copy(update=given_up) if b in bypasses else b for b in witnessed.bypasses)
    return definition.but(witnessed=witnessed.model_copy(update={"bypasses": tuple(kept)}))
