"""A limit on the work that one statement may cost, counted in steps and not in time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_steps_left: ContextVar[list[int] | None] = ContextVar("steps", default=None)


class OverBudgetError(Exception):
    """Whatever was being built is left half done."""


@contextlib.contextmanager
def budget(steps: int) -> Iterator[None]:
    token = _steps_left.set([steps])
    try:
        yield
    finally:
        _steps_left.reset(token)


def spend(steps: int = 1) -> None:
    if left := _steps_left.get():
        left[0] -= steps
        if left[0] < 0:
            raise OverBudgetError
