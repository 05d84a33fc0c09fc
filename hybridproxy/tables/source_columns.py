"""How the columns of a `source:` segment stand to the hot table's, which has changed since."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from pydantic import BaseModel, ConfigDict

from hybridproxy.tables.column_history import ColumnHistory, ColumnMutation

_DROPS = ("DROP", "CLEAR")


class Drops(BaseModel):
    """DROP COLUMN and CLEAR COLUMN that have run on one of the two tables, and not on the other.

    People run them on both in either order, so each side's cancels the other's.
    """

    model_config = ConfigDict(frozen=True)

    heard: dict[str, int] = {}  # the last mutation that was counted, by its table's UUID
    in_hot_table: tuple[str, ...] = ()  # by the source's names
    in_source: tuple[str, ...] = ()

    def hides(self, column: str) -> bool:
        """Whether the source's column must not be read. Dropping `n` drops a Nested `n.a`."""
        return any(_is_within(column, name) for name in self.in_hot_table)

    def after(
        self,
        hot: ColumnHistory,
        source: ColumnHistory,
        stored: Collection[str],
        former_names: Mapping[str, str],
    ) -> Drops:
        """`stored` are the source's columns now, and `former_names` are from the last look."""
        balance = Counter(self.in_hot_table)
        balance.subtract(self.in_source)
        names = dict(former_names)
        for mutation in self._news(hot):
            if mutation.verb == "RENAME":
                names[mutation.new_name] = names.pop(mutation.column, mutation.column)
            elif mutation.verb in _DROPS:
                balance[names.pop(mutation.column, mutation.column)] += 1
        balance.subtract(each.column for each in self._news(source) if each.verb in _DROPS)

        heard = dict(self.heard)
        for history in (hot, source):
            if history.table_uuid:
                numbers = [each.number for each in history.mutations]
                before = heard.get(history.table_uuid) or history.before_first
                heard[history.table_uuid] = max([before, *numbers])
        still_stored = [name for name in +balance if any(_is_within(c, name) for c in stored)]
        return Drops(
            heard=heard, in_hot_table=tuple(sorted(still_stored)), in_source=tuple(sorted(-balance))
        )

    def _news(self, history: ColumnHistory) -> list[ColumnMutation]:
        """None at the first look: the source may have been filled after them."""
        last = self.heard.get(history.table_uuid)
        if last is None:
            return []
        return [each for each in history.mutations if each.number > last and not each.in_partition]


def former_names(
    hot: ColumnHistory, wanted: Collection[str], stored: Collection[str], known: Mapping[str, str]
) -> dict[str, str]:
    """Of the `wanted` columns that were renamed in the hot table, and not in the source.

    `known` is the last answer, which outlasts system.mutations.
    """
    found = {**{name: name for name in stored}, **known}
    for mutation in hot.mutations:
        if mutation.verb == "RENAME" and mutation.column in found:
            found[mutation.new_name] = found.pop(mutation.column)
        elif mutation.verb in _DROPS and not mutation.in_partition:
            found.pop(mutation.column, None)
    lacking = sorted(set(wanted) - set(stored))
    return {name: found[name] for name in lacking if found.get(name) in stored}


def _is_within(column: str, name: str) -> bool:
    return column == name or column.startswith(f"{name}.")
