"""How a planner without I/O learns what only ClickHouse knows.

A rule asks a question, which is a small SELECT. While the answer is not there it takes the cautious
path. The caller then runs the open questions and plans again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Rows = list[list[Any]]

# A verdict that involves the clock holds for any start time within this many seconds.
CLOCK_MARGIN = 60


class Probes:
    def __init__(self, recall: Callable[[str], Rows | None]) -> None:
        """`recall` gives an earlier answer, or raises KeyError."""
        self._recall = recall
        self.answers: dict[str, Rows | None] = {}  # None: ClickHouse refused the question
        self.open: dict[str, bool] = {}  # question -> whether its answer depends on the clock

    def ask(self, question: str, clock: bool = False) -> Rows | None:
        """The answer's rows. None if there are none, or none yet: the question is then open."""
        if question not in self.answers:
            try:
                self.answers[question] = self._recall(question)
            except KeyError:
                self.open[question] = clock
        return self.answers.get(question) or None
