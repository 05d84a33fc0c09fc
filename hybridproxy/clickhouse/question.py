"""A small SELECT that can share a statement with others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Question(NamedTuple):
    """It gives any number of strings."""

    value: str  # an expression of type String
    source: str  # from FROM on

    @property
    def reads_system_table(self) -> bool:
        return self.source.startswith("FROM system.")


def in_one_statement(questions: Sequence[Question]) -> str:
    """A SELECT whose rows are a question's position and one of its strings.

    ClickHouse takes a millisecond to analyze each subquery, so there is none around them.
    """
    return " UNION ALL ".join(
        f"SELECT {position} AS asked, {question.value} AS answer {question.source}"
        for position, question in enumerate(questions)
    )
