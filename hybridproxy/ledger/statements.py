"""The record of a statement that reaches cold rows, from before it is sent until well after.

SENDING --------> ALTERING --------> SETTLING --------> DONE
   |        the lake's files     rows on both sides
   '--> (no record): ClickHouse did not run it
"""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

Stage = Literal["sending", "altering", "settling", "done"]


class Statement(BaseModel):
    """Its text may name a person, so that lies in a file, which goes when the lake has had it."""

    model_config = ConfigDict(frozen=True)

    id: str
    kind: str  # in ClickHouse's words, such as "ALTER UPDATE"
    at: float
    stage: Stage = "sending"
    file: str = ""
    rows: int = 0  # of the lake, that it may change
    error: str = ""  # why it does not get on
    is_given_up: bool = False
    is_async: bool = False  # its caller has had the answer, or there is none
    # True of the rows that must not be seen half changed, in terms that name no value but a time.
    closed: str = ""

    # By these the witnesses know it.
    query_id: str = ""  # a digest
    answered_at: float = 0
    unmarked: tuple[str, ...] = ()  # as `ColdChange` has them
    events: tuple[str, ...] = ()  # of one that went round the proxy, and is followed

    # The ranges in handover that it may change. There, the hot rows decide what it has done.
    ranges: tuple[str, ...] = ()
    is_repeatable: bool = True
    hot_parts: str = ""  # a digest of those that it would drop, as they were

    # For an undo: the snapshots on either side of it, and the serial of the fields.
    snapshots: tuple[int, int] | None = None
    fields_serial: int = 0

    @property
    def is_pending(self) -> bool:
        return self.stage != "done"

    @property
    def is_half_done(self) -> bool:
        """Whether some cold rows may have yet to get it."""
        return self.stage in ("sending", "altering")
