"""What one look at system.tables tells of some tables. It is asked beside each query."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from hybridproxy.clickhouse.question import Question
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, literal

# The first of the two keys in a comment of ours.
_NOTED = '"(?:serial|rows)":([0-9]+)'


class TableState(NamedTuple):
    uuid: str
    rows: int
    noted: int | None  # a hybrid view's serial, or the rows that a derived table was built with

    @property
    def is_whole(self) -> bool:
        """Of a derived table. An earlier release noted no rows."""
        return self.noted in (None, self.rows)


def states_question(tables: Collection[TableName]) -> Question:
    """The server looks tables up by these two lists, so it may find some more."""
    databases = among("database", sorted({table.database for table in tables}))
    names = among("name", sorted({table.name for table in tables}))
    return Question(
        f"toJSONString((database, name, uuid, total_rows, extract(comment, {literal(_NOTED)})))",
        f"FROM system.tables WHERE {databases} AND {names}",
    )


def states_in(answers: Iterable[str]) -> list[tuple[TableName, TableState]]:
    """Read the answers to `states_question`. A name comes once for each server that was asked."""
    found = []
    for answer in answers:
        database, name, uuid, rows, noted = json.loads(answer)
        state = TableState(uuid, int(rows or 0), int(noted) if noted else None)
        found.append((TableName(database, name), state))
    return found
