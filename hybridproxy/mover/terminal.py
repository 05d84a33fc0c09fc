"""Progress on a terminal: a bar while a step runs. In a log or a pipe, a line for each step."""

from __future__ import annotations

from typing import Self

from rich import progress as bars
from rich.console import Console

from hybridproxy.mover.progress import Progress, counted


class Terminal(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn("{task.completed:,.0f} of {task.total:,.0f} rows"),
            bars.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Connecting", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def step(self, text: str, rows: int = 0) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(text, total=rows or None)
        if self._bar.disable:
            self._console.print(counted(text, rows))

    def advance(self, rows: int) -> None:
        self._bar.advance(self._task, rows)

    def note(self, text: str) -> None:
        self._console.print(text)
