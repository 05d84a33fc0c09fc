"""A duty of `serve`: see that no statement stays half done, whoever began it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridproxy.model import TableName
from hybridproxy.mover.schedule.policy import is_past_keeping
from hybridproxy.mover.statements.launcher import Launcher
from hybridproxy.mover.statements.messages import Finish
from hybridproxy.tables.definition import Definition

if TYPE_CHECKING:
    from hybridproxy.tables.runtime.registry import Registry

_TICK_SECONDS = 0.2
# As a rule, another worker or proxy is still at a statement that has just come into view.
_FIRST_PAUSE_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 60.0


@dataclass
class _Tries:
    work: object
    due_at: float
    pause: float = 1.0


class Finisher:
    def __init__(self, registry: Registry, launcher: Launcher) -> None:
        self._registry, self._launcher = registry, launcher
        self._tries: dict[TableName, _Tries] = {}
        self._seen: set[TableName] = set()

    async def run(self) -> None:
        """For ever; cancel to stop."""
        while True:
            for name, definition in self._registry.kept_up.items():
                if work := self._work_of(definition):
                    self._try(definition, work)
                else:
                    self._tries.pop(name, None)
                self._seen.add(name)
            await asyncio.sleep(_TICK_SECONDS)

    def _work_of(self, definition: Definition) -> list[object]:
        """While it stays the same, the tries come ever more seldom."""
        entry = self._registry.config.hybrid_tables.get(definition.name)
        work: list[object] = [(each.id, each.stage) for each in definition.pending]
        if definition.parting:
            work.append(definition.parting)
        if definition.is_catching_up:
            work.append(definition.bypasses[0])
        if definition.home and entry:
            work.append(entry)
        for former in definition.former:
            has_turned_up = any(uuid in self._registry.turned_up for uuid in former.uuids)
            if has_turned_up or (entry and is_past_keeping(entry, former, time.time())):
                work.append((former, has_turned_up))
        return work

    def _try(self, definition: Definition, work: object) -> None:
        name, now = definition.name, time.monotonic()
        tries = self._tries.get(name)
        if not tries or tries.work != work:
            has_a_mover = name in self._seen and bool(definition.pending or definition.parting)
            delay = _FIRST_PAUSE_SECONDS if has_a_mover else 0
            tries = self._tries[name] = _Tries(work, now + delay)
        if self._launcher.is_busy(name):
            tries.due_at = max(tries.due_at, now + tries.pause)
        elif now >= tries.due_at:
            self._launcher.start(Finish(name))
            tries.pause = min(tries.pause * 2, _LONGEST_PAUSE_SECONDS)
            tries.due_at = now + tries.pause
