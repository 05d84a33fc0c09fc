"""Periods, budgets and times of day, as operators write them."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from pydantic import TypeAdapter

from hybridproxy.config.base import Bytes

_PERIOD = re.compile(r"\s*([1-9]\d*)\s*(?:(h|d|w|y)|(hour|day|week|month|year)s?)\s*")
_UNITS = {"h": "hour", "d": "day", "w": "week", "y": "year"}


class Period(NamedTuple):
    count: int  # type: ignore[assignment]
    unit: str  # hour, day, week, month or year

    @property
    def hours(self) -> float:
        """Its length in hours, with months and years at their average."""
        hours_per_unit = {"hour": 1, "day": 24, "week": 168, "month": 730.5, "year": 8766}
        return self.count * hours_per_unit[self.unit]

    @property
    def simplest(self) -> Period:
        """One spelling for equal periods: 48 hours are 2 days, and 12 months are 1 year."""
        if self.unit == "hour" and self.count % 24 == 0:
            return Period(self.count // 24, "day")
        if self.unit == "week":
            return Period(self.count * 7, "day")
        if self.unit == "month" and self.count % 12 == 0:
            return Period(self.count // 12, "year")
        return self

    def __str__(self) -> str:
        return f"1 {self.unit}" if self.count == 1 else f"{self.count} {self.unit}s"


def parse_period(text: str) -> Period:
    found = _PERIOD.fullmatch(text.lower())
    if not found:
        raise ValueError("write it like 36 hours, 90 days, 6 weeks, 3 months or 1 year")
    return Period(int(found[1]), found[3] or _UNITS[found[2]])


class Budget(NamedTuple):
    """Either a share of some disk space, or a number of bytes."""

    share: float = 0
    size: int = 0

    @property
    def is_zero(self) -> bool:
        return not self.share and not self.size

    def of(self, space: float) -> float:
        return self.share * space + self.size


def parse_budget(text: str) -> Budget:
    if found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", text):
        return Budget(share=float(found[1]) / 100)
    # A bare 10 is more likely a share without its sign than ten bytes.
    if text.strip() == "0" or text.strip().lower().endswith("b"):
        with contextlib.suppress(ValueError):
            return Budget(size=TypeAdapter(Bytes).validate_python(text))
    raise ValueError("write it like 10%, 50GB or 0")


def parse_window(text: str) -> tuple[int, int]:
    """Its start and its end, in minutes of the day."""
    clock = r"\s*([01]?\d|2[0-4]):([0-5]\d)\s*"
    if not (found := re.fullmatch(f"{clock}[-\u2013]{clock}", text)):
        raise ValueError("write it like 22:00-06:00")
    return int(found[1]) * 60 + int(found[2]), int(found[3]) * 60 + int(found[4])
