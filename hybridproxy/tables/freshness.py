"""The one term between movers and proxies: how long a definition may be used unconfirmed.

A proxy plans only on a definition that it has seen published within that time. A mover deletes what
an earlier definition reads only once that time has passed. Each definition states the term, so it
holds though their files differ in `trim_grace`.
"""

from __future__ import annotations

from collections.abc import Iterable

from hybridproxy.config.schema import Config
from hybridproxy.tables.definition import Definition

_LONGEST_SECONDS = 30


def trust_seconds(config: Config, definitions: Iterable[Definition] = ()) -> float:
    """For how long after a look a process may use these definitions."""
    own = min(config.trim_grace / 2, _LONGEST_SECONDS)
    return min([own, *(each.trust_seconds for each in definitions if each.trust_seconds)])


def with_term(config: Config, old: Definition | None, new: Definition, renews: bool) -> Definition:
    """With the term that a publication states. Only one that `renews` it may lengthen it."""
    kept = [old] if old and not renews else []
    return new.but(trust_seconds=trust_seconds(config, kept))


def outlasting(old: Definition, new: Definition, now: float) -> float:
    """The `trusted_until` of `new`, which replaces `old` now."""
    if new.trust_seconds < old.trust_seconds:
        return max(old.trusted_until, now + old.trust_seconds + new.trust_seconds)
    return old.trusted_until


def seconds_until_followed(definition: Definition, now: float) -> float:
    """Until no proxy plans on an earlier definition. `now` is by ClickHouse's clock."""
    return max(definition.trust_seconds, definition.trusted_until - now)


def grace_ends_at(config: Config, definition: Definition) -> float:
    """When rows that have changed segments may leave their former one, by ClickHouse's clock."""
    grace = max(config.trim_grace, 2 * definition.trust_seconds)
    return max(definition.changed_at + grace, definition.trusted_until)


def unused_at(definition: Definition, retired_at: float) -> float:
    """When every query that names an object which was retired at that time has opened it."""
    return max(retired_at + 2 * definition.trust_seconds, definition.trusted_until)
