"""Which keys have late rows, in a table that merges rows. They are found anew when parts change."""

from __future__ import annotations

import contextlib
import math
import time

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.settings import EXACT, PROMPT
from hybridproxy.model import Form
from hybridproxy.readings import Reading, from_now
from hybridproxy.tables.forms import MAX_LATE_KEYS, KeyedForm, LateKeys

_SETTINGS = {**EXACT, **PROMPT}
_UNSTEADY_SECONDS = 2  # after a change, for which another is expected
_REST = 10  # times as long as a search that came to nothing, before the next


class KnownKeys:
    """Of one definition of a table, on one replica."""

    def __init__(self, server: ClickHouse, blank: KeyedForm) -> None:
        self._blank = blank
        self.form: KeyedForm | None = blank  # None while only the late view will do
        self._parts: list[str] | None = None  # as they were when that was found
        self._server = server
        self._search: Reading[None] = Reading(self._find_anew, None)
        self._unsteady_until = math.inf
        self._resting_until = 0.0

    def is_of(self, form: Form) -> bool:
        return form.table.revision == self._blank.table.revision

    @property
    def is_due(self) -> bool:
        """Whether to look before a statement is sent, since a check beside it would likely fail."""
        if not self.form:
            return time.monotonic() > self._resting_until
        return time.monotonic() < self._unsteady_until

    def note_change(self) -> None:
        self._unsteady_until = math.inf

    async def renew(self) -> None:
        """Afterwards `form` shows every late row that had been inserted by now."""
        await self._search.read()

    async def _find_anew(self) -> None:
        started, form, parts = time.monotonic(), None, None
        with contextlib.suppress(ClickHouseError):
            listed = sorted(
                name for [name] in await self._server.rows(self._blank.parts, _SETTINGS)
            )
            form = self.form if listed == self._parts else await self._find(listed)
            parts = listed
        if parts != self._parts or self._unsteady_until == math.inf:
            self._unsteady_until = from_now(_UNSTEADY_SECONDS)
        self._resting_until = from_now(max(1, _REST * (time.monotonic() - started)))
        self.form, self._parts = form, parts

    async def _find(self, parts: list[str]) -> KeyedForm | None:
        blank, rows = self._blank, self._server.rows
        late = await rows(blank.late_keys, _SETTINGS)
        if len(late) > MAX_LATE_KEYS:
            return None
        if blank.unless and await rows(f"SELECT 1 FROM ({blank.unless}) LIMIT 1", _SETTINGS):
            return None
        changed = await rows(blank.keyed.changed, _SETTINGS) if blank.keyed.changed else []
        hashes, periods = [each for each, _ in late], sorted({each for _, each in late})
        found = await rows(blank.look_up(hashes, periods), _SETTINGS) if late else []
        new, shared = [], []
        for hashed, keys, is_in_lake, is_newest in sorted(found):
            if keys > 1:
                return None
            if not is_in_lake:
                new.append(hashed)
            elif is_newest or blank.merging.adds:
                shared.append(hashed)
        return blank.with_keys(LateKeys(new, shared, dict(sorted(changed))), periods, parts)
