"""Histories of a table whose rows reach the lake while the hot table still serves them."""

import collections
import random

from tests.histories.history import DAYS, History, SilentDifferenceError, day
from tests.mover.mortal import ONLY_EXPORTS

STEPS = {
    **{"insert": 5, "move": 3, "trim": 3, "move_back": 1, "delete": 2, "maintain": 1, "alter": 2},
    **{"through_the_proxy": 3, "round_the_proxy": 2, "export_ahead": 3},
}


def draw_ahead(seed, length=4):
    pick = random.Random(seed)
    names = pick.choices(list(STEPS), list(STEPS.values()), k=length)
    names = ["move", "export_ahead", *names, "export_ahead"]
    return [(name, pick.getrandbits(32)) for name in names]


class HistoryAhead(History):
    partitions = ("toYYYYMM(day)", "(toYYYYMM(day), id % 2)")
    share_in_place = 1
    exported = 0  # the last day that a turn was to reach

    @property
    def _trimmed(self):
        """A partition leaves the disk only once all its rows are cold."""
        return f"day < toStartOfMonth(toDate('{day(self.mark)}'))"

    def export_ahead(self):
        """A turn of `export_after`, after which another engine sees what FINAL gives."""
        self.exported = min(max(self.exported, self.mark) + self.pick.choice([1, 20, 60]), DAYS)
        table, until = self.table, day(self.exported)
        if self._kill("move", "hot_from", until, ONLY_EXPORTS):
            self._check()
        self._carry()
        self.story.append(f"  until {until}")
        assert not table.export_ahead(until).conflicts
        names = ("day", "id", "v", "sign", "gone")
        rows = table.iceberg().scan(selected_fields=names).to_arrow().to_pylist()
        lake = collections.Counter(
            "\t".join(str(row[name]) for name in names) for row in rows if self._is_live(row)
        )
        select = f"SELECT {', '.join(names)} FROM {table.plain} WHERE day < '{until}'"
        plain = collections.Counter(table.sql(select, final="1").splitlines())
        if lake != plain:
            found = (lake - plain, plain - lake)
            raise SilentDifferenceError(f"only in the lake, only in the plain table: {found}")
        self.tally["lake equal"] += 1

    def _is_live(self, row):
        is_deleted = row["gone"] and "(v, gone)" in self.table.engine
        return row["sign"] > 0 and not is_deleted
