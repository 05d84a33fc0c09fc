"""The shape of every command that changes something: observe, plan, execute.

A function named `plan_...` only reads, and gives steps. `take` then carries them out, or in a dry
run prints them. So no step and no planner has to ask whether the run is dry.

The tables may change between the plan and a step. So a step says what it does to which rows, and
reads again whatever its safety rests on.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from hybridproxy.mover.progress import Progress, counted

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Step:
    text: str  # such as "Compacting 4 files of lake.events". It is logged, so it has no predicate.
    action: Callable[[], Awaitable[object]]
    rows: int = 0  # that it will get through, if it reports them with `Progress.advance`


@dataclass(frozen=True)
class Plan(Generic[Outcome]):
    steps: Sequence[Step]
    outcome: Outcome  # the steps add to it what only they can know
    # Adds to the outcome what the steps would. It only reads, and only a dry run pays for it.
    forecast: Callable[[], Awaitable[None]] | None = None


async def take(steps: Iterable[Step], progress: Progress, dry_run: bool) -> None:
    """Carry the steps out in order, or print them."""
    for step in steps:
        if dry_run:
            progress.note(f"Plan: {counted(step.text, step.rows)}")
        else:
            progress.step(step.text, step.rows)
            await step.action()
