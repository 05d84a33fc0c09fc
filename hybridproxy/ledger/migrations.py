"""Open the ledgers that earlier releases stored. One function leads from a version to the next.

Version 1 had no records of ranges, and those cannot be made without reading rows. So `version`
stays as stored until the next commit, and `catch_up.py` makes them from `trimmed`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_Stored = dict[str, Any]


def _from_version_1(stored: _Stored) -> _Stored:
    """It knew of the watermarks only by the last move."""
    if not (move := stored.get("last_move")):
        return stored
    return {**stored, "watermarks": {move["watermark"]: move["value"]}, "watermarks_at": move["at"]}


def _from_version_2(stored: _Stored) -> _Stored:
    """One flag stood for any delete that was cut short, and its predicate was kept nowhere."""
    if not stored.get("deleting"):
        return stored
    return {**stored, "deletions": [{"kind": "delete", "by_hand": True}]}


_STEPS: dict[int, Callable[[_Stored], _Stored]] = {1: _from_version_1, 2: _from_version_2}


def migrated(stored: _Stored) -> _Stored:
    """The ledger's JSON with today's keys. A table that no mover has written has an empty one."""
    if "version" not in stored:
        return stored
    for version, step in _STEPS.items():
        if stored["version"] <= version:
            stored = step(stored)
    return stored
