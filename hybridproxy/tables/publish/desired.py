"""What the file still asks of one table.

Each value in the file is asked for once. When it has been published, or has been overtaken by a
later publication, it is settled, so proxies with differing files never undo each other's work.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from hybridproxy.config.tables import TableConfig
from hybridproxy.errors import command_line
from hybridproxy.model import TableName
from hybridproxy.tables.definition import Definition
from hybridproxy.tables.errors import ready_to_paste
from hybridproxy.tables.publish.publisher import Change
from hybridproxy.tables.status.model import WatermarkStatus
from hybridproxy.tables.watermarks import Watermark


class DesiredState:
    def __init__(
        self, name: TableName, table: TableConfig, path: Path, force: bool = False
    ) -> None:
        self.name, self.table, self.path, self.force = name, table, path, force
        self.hold = ""  # why the change cannot be made yet
        self._reshaped = True
        # The watermarks asked for, and when each was edited. At start that is not known.
        self._edited = dict.fromkeys(table.watermarks, -math.inf)

    def edit(self, table: TableConfig, at: float) -> None:
        before, self.table = self.table, table
        if table == before:
            return
        self.hold, self.force = "", False
        self._reshaped |= _shape(table) != _shape(before)
        edited = {n: at for n, text in table.watermarks.items() if before.watermarks.get(n) != text}
        self._edited = {n: t for n, t in self._edited.items() if n in table.watermarks} | edited

    def change(self, published: Definition | None) -> Change | None:
        """What is left to publish."""
        if published is None:
            return Change(self.table)
        for name in [name for name in self._edited if self._is_settled(name, published)]:
            del self._edited[name]
        if not self._reshaped and not self._edited:
            self.hold = ""
            return None
        values = {name: self.table.watermarks[name] for name in self._edited}
        return Change(self.table if self._reshaped else None, values)

    def asked_for(self, published: Definition) -> dict[str, str]:
        """The file's values of the published watermarks, but for those that keep_hot has passed."""
        return {
            name: text
            for name, text in self.table.watermarks.items()
            if (current := published.watermarks.get(name))
            and not self._is_scheduled(name, current, _typed(current, text) or current)
        }

    def published(self, change: Change) -> None:
        """`change` was published. The file may have changed again meanwhile."""
        self.hold = ""
        if change.table and _shape(change.table) == _shape(self.table):
            self._reshaped = self.force = False
        for name, text in change.watermarks.items():
            if self.table.watermarks.get(name) == text:
                self._edited.pop(name, None)

    def watermarks(self, published: Definition | None) -> tuple[WatermarkStatus, ...]:
        in_use = published.watermarks if published else {}
        names = dict.fromkeys([*self.table.watermarks, *in_use])
        return tuple(self._status(name, in_use.get(name)) for name in names)

    def _is_settled(self, name: str, published: Definition) -> bool:
        current = published.watermarks.get(name)
        desired = current and _typed(current, self.table.watermarks[name])
        if not current or not desired:
            return False
        if desired.value == current.value:
            return True
        overtaken = current.set_at > self._edited[name] and current.has_left(desired.value)
        return not self.force and (overtaken or self._is_scheduled(name, current, desired))

    def _is_scheduled(self, name: str, current: Watermark, desired: Watermark) -> bool:
        governed = bool(self.table.keep_hot) and name in self.table.lake_watermarks
        return governed and bool(desired.key < current.key)

    def _status(self, name: str, current: Watermark | None) -> WatermarkStatus:
        text = self.table.watermarks.get(name)
        status = WatermarkStatus(name, wished=text)
        if current:
            status = replace(
                status, type=current.type, published=current.value, published_number=current.number
            )
        if current and text is not None and (desired := _typed(current, text)):
            status = replace(status, wished=desired.value, wished_number=desired.number)
            if desired.value == current.value:
                return status
            if self._is_scheduled(name, current, desired):
                return replace(status, reason="keep_hot moves it, and does not write the file.")
            if name not in self._edited and not self.hold:
                advice = command_line("move", self.name, name, desired.value)
                reason = (
                    f"It was moved to {current.value} after this file was written. "
                    f"Write that into the file, or go back with: {advice}"
                )
                return replace(status, state="stale", reason=ready_to_paste(reason, self.path))
        return replace(status, state="held" if self.hold else "pending", reason=self.hold)


class NothingDesired(DesiredState):
    """Of a table that has been renamed, while the file has an entry only for its former name."""

    def __init__(self, name: TableName, home: TableConfig, path: Path) -> None:
        nothing: dict[str, object] = {"watermarks": {}, "keep_hot": None, "export_after": None}
        super().__init__(name, home.model_copy(update=nothing), path)

    def change(self, published: Definition | None) -> None:
        return None


def _typed(current: Watermark, text: str) -> Watermark | None:
    try:
        return current.at(text)
    except ValueError:
        return None


def _shape(table: TableConfig) -> TableConfig:
    """Without the watermarks' values."""
    return table.model_copy(update={"watermarks": dict.fromkeys(table.watermarks, "")})
