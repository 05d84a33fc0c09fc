"""How far the witnesses of a hot table have been heard. It is part of the definition.

No statement's text is kept, since a predicate may name a person.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from hybridproxy.errors import command_line
from hybridproxy.model import TableName

# The table was swapped; a statement deleted or updated rows; or nothing tells what happened.
BypassKind = Literal["replaced", "deleted", "updated", "unexplained"]


class Bypass(BaseModel):
    """A change that reached the hot table and not the lake. It is a conflict until resolved."""

    model_config = ConfigDict(frozen=True)

    kind: BypassKind
    event: str = ""  # the id of the statement's `Event`
    at: int = 0  # when it ran
    rows: int = 0  # of the lake, that it would have reached
    where: str = "1"  # true of those rows, and of others near them in time
    can_follow: bool = False  # the lake can be made to agree with the hot table
    # Of a mutation that can be replayed: a digest of its commands, and the `store` that had it.
    replay: str = ""
    store: str = ""
    is_plain: bool = False  # it can mean only one thing, so nobody need choose

    @property
    def cause(self) -> str:
        if self.kind == "replaced":
            return "its name no longer stands for the table whose rows were moved to the lake"
        when = f"{datetime.fromtimestamp(self.at, UTC):%Y-%m-%d %H:%M:%S} UTC"
        if self.kind == "unexplained":
            return f"it was changed without the proxy at {when}, in a way that cannot be followed"
        return f"rows were {self.kind} without the proxy at {when}, but not those in the lake"

    def message(self, table: TableName) -> str:
        """For the queries that fail."""
        command = command_line("resolve", table)
        return f"{table} has a conflict: {self.cause}. See: {command}\nNo answer is given"


class Witnessed(BaseModel):
    model_config = ConfigDict(frozen=True)

    table: TableName  # the first segment's
    stored_in: TableName  # the table that stores the hot rows on each server
    cluster: str = ""  # of those servers, if the table is Distributed
    uuids: tuple[str, ...] = ()  # of `stored_in`, one for each server
    front_uuids: tuple[str, ...] = ()  # of the Distributed table, which holds no row
    stores: int = 1  # how many of those tables get their mutations apart, as shards do
    since: int = 0  # every earlier event is accounted for
    events: dict[str, int] = {}  # the later ones that are, and their times
    has_log: bool = True
    attached_at: int = 0  # when parts were last attached or restored; it grows with each time
    attachment: str = ""  # the id of that event
    optimized_at: int = 0  # when an OPTIMIZE last ended
    mutated_at: int = 0  # the last mutation of any kind. It is kept only where there is no log.
    bypasses: tuple[Bypass, ...] = ()

    @property
    def is_replaced(self) -> bool:
        return any(bypass.kind == "replaced" for bypass in self.bypasses)

    @property
    def oldest(self) -> list[Bypass]:
        """The first bypass, and the same mutation on each other shard where it is the first."""
        first = self.bypasses[0]
        if not first.replay:
            return [first]
        heads = {each.store: each for each in reversed(self.bypasses) if each.store}
        return [each for each in heads.values() if each.replay == first.replay] or [first]

    @property
    def can_be_followed(self) -> bool:
        """Whether a mover will carry the oldest out on the lake without being told."""
        if not self.bypasses or not self.bypasses[0].is_plain:
            return False
        return len(self.oldest) >= self.stores
