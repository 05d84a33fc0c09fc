"""A change that went round the proxy, as a conflict with its choices."""

from __future__ import annotations

import functools

from hybridproxy.model import TableName
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.status.model import Choice, Conflict
from hybridproxy.tables.witness.account import Hearing, needs_witnesses
from hybridproxy.tables.witness.reach import lakes_of
from hybridproxy.tables.witness.record import Bypass


async def witnessed_now(deployment: Deployment, definition: Definition) -> Definition:
    """With the record that it would have if it were published again. Nothing is changed."""
    if not needs_witnesses(definition):
        return definition
    references = [segment.iceberg for segment in lakes_of(definition) if segment.iceberg]
    commits = [await deployment.commits.current(reference) for reference in references]
    hearing = await Hearing.hold(deployment.replicas_of(definition.name).awake, definition)
    ledgers = [commit.ledger for commit in commits if commit]
    return definition.but(witnessed=await hearing.outcome(definition, ledgers))


def conflict_of(name: TableName, bypass: Bypass) -> Conflict:
    choice = functools.partial(Choice.of, name, "")
    if bypass.kind == "replaced":
        choices = [
            choice("hot", "the table is whole as it stands, and the lake is emptied", bypass.rows),
            choice("both", "the lake's rows stay, and old rows that it lacks are added to it", 0),
        ]
    else:
        choices = [
            choice("cold", "the lake stays as it is, as if the change were not meant for it", 0)
        ]
    if bypass.can_follow and bypass.kind == "deleted":
        choices.insert(0, choice("hot", "the same rows are deleted from the lake", bypass.rows))
    elif bypass.replay:
        choices.insert(0, choice("hot", "the lake's rows get the same update", 0))
    elif bypass.can_follow and bypass.kind == "updated":
        choices.insert(
            0, choice("hot", "the hot rows replace their copies in the lake", bypass.rows)
        )
    return Conflict(bypass.kind, "", bypass.cause, 0, bypass.rows, tuple(choices))


def conflicts_of(definition: Definition) -> list[Conflict]:
    """One that each shard has had is listed once."""
    found = (conflict_of(definition.name, bypass) for bypass in definition.disputed_bypasses)
    return list(dict.fromkeys(found))
