"""A watermark's value: typed, spelled one way, and the same instant in every time zone."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict

from hybridproxy.config.dates import Moment, parse_moment
from hybridproxy.sql.quote import literal
from hybridproxy.sql.types import Type, parse_type

_INTEGER = re.compile(r"[-+]?\d+(?:_\d+)*", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d+(?:_\d+)*(?:\.\d+)?", re.ASCII)
_YEARS = {"Date": (1970, 2148), "DateTime": (1970, 2105)}
_WIDE_YEARS = (1900, 2261)
_REMEMBERED = 32


class Watermark(BaseModel):
    model_config = ConfigDict(frozen=True)

    value: str
    type: str
    zone: str = ""  # in which a time without an offset is meant
    subject: str = ""  # the expression that it is compared with, where that is plain to see
    former: tuple[str, ...] = ()  # the values published before it, oldest first
    set_at: float = 0
    by_move: bool = False

    @classmethod
    def of(cls, text: str, kind: Type | None, timezone: str, subject: str = "") -> Watermark:
        """Typed like `subject`, or else by its looks. Raises ValueError."""
        kind = kind.core if kind else _by_looks(text)
        if kind.is_time:
            name = f"DateTime64({kind.scale})" if kind.name == "DateTime64" else kind.name
        else:
            name = str(kind) if kind.is_date or kind.is_number else "String"
        zone = (kind.zone or timezone) if kind.is_time else ""
        return cls(value="", type=name, zone=zone, subject=subject).at(text)

    def at(self, text: str) -> Watermark:
        """The same watermark with another value. Raises ValueError."""
        return self.model_copy(update={"value": self._spell(text)})

    def following(self, old: Watermark, by_move: bool, now: float) -> Watermark:
        """With the history that it has once it is published in place of `old`."""
        if (old.type, old.zone) != (self.type, self.zone):
            return self
        if old.value == self.value:
            return old.model_copy(update={"subject": self.subject})
        former = (*(v for v in old.former if v != old.value), old.value)[-_REMEMBERED:]
        return self.model_copy(update={"former": former, "set_at": now, "by_move": by_move})

    def has_left(self, text: str) -> bool:
        """Whether it once stood at this value, or its last move went away from it."""
        other = self.at(text)
        if other.value == self.value:
            return False
        if self.by_move and (other.key < self.key) == (self.at(self.former[-1]).key < self.key):
            return True
        return other.value in self.former

    @property
    def key(self) -> Any:
        """In the order of the values: a date, Decimal seconds, a number or a string."""
        kind = parse_type(self.type)
        if kind.is_date:
            return date.fromisoformat(self.value)
        if kind.is_time:
            moment = self._moment(self.value)
            return int(moment.when.timestamp()) + Decimal(f"0.{moment.fraction}0")
        if kind.is_number:
            return int(self.value) if kind.is_integer else Decimal(self.value)
        return self.value

    @property
    def number(self) -> float | None:
        """For charts: seconds since the epoch, or the number itself."""
        key = self.key
        if isinstance(key, date):
            return datetime.combine(key, time(), UTC).timestamp()
        return None if isinstance(key, str) else float(key)

    @property
    def literal(self) -> str:
        kind = parse_type(self.type)
        if kind.is_date:
            return f"to{kind.name}('{self.value}')"
        if kind.is_time:
            moment = self._moment(self.value)
            text = _time_text(moment.when.astimezone(UTC), moment.fraction)
            scale = f"{kind.scale}, " if kind.name == "DateTime64" else ""
            return f"to{kind.name}('{text}', {scale}'UTC')"
        if kind.is_integer and -(2**63) <= self.key < 2**64:
            # Bare, a minus after the predicate's own would begin a comment.
            return f"({self.value})" if self.key < 0 else self.value
        if kind.is_number:
            return f"CAST('{self.value}', {literal(self.type)})"
        return literal(self.value)

    def _spell(self, text: str) -> str:
        kind = parse_type(self.type)
        if kind.is_date or kind.is_time:
            return self._spell_moment(text, kind)
        if not kind.is_number:
            return text
        if not (_INTEGER if kind.is_integer else _NUMBER).fullmatch(text.strip()):
            raise ValueError(f"{text} is not a number of type {self.type}")
        return str(int(text)) if kind.is_integer else f"{Decimal(text):f}"

    def _spell_moment(self, text: str, kind: Type) -> str:
        when, fraction, _ = self._moment(text)
        first, last = _YEARS.get(kind.name, _WIDE_YEARS)
        early = kind.name == "DateTime" and when.timestamp() < 0
        if early or not (first <= when.year <= last or when.timestamp() == 0):
            raise ValueError(f"{text} is outside the range of {self.type}")
        if kind.is_date:
            if when.time() != time() or fraction:
                raise ValueError(f"{text} has a time of day, but is compared with a {self.type}")
            return when.date().isoformat()
        if len(fraction) > kind.scale:
            raise ValueError(f"{text} is finer than {self.type}")
        local = when.astimezone(UTC).astimezone(ZoneInfo(self.zone))
        # The second 02:30 of the night when clocks go back needs its offset.
        return _time_text(local, fraction) + (f"{local:%z}" if local.fold else "")

    def _moment(self, text: str) -> Moment:
        if self.zone and re.fullmatch(r"\d{9,10}", text.strip()):
            return Moment(datetime.fromtimestamp(int(text), UTC), "", has_time=True)
        digits = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text.strip())
        moment = parse_moment("-".join(digits.groups()) if digits else text)
        if moment is None:
            example = "2025-07-01 00:00:00" if self.zone else "2025-07-01"
            raise ValueError(f"{text} is not a {self.type}. Write it like {example}")
        zone = moment.when.tzinfo or (ZoneInfo(self.zone) if self.zone else UTC)
        return moment._replace(when=moment.when.replace(tzinfo=zone))


def _time_text(when: datetime, fraction: str) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S}" + (f".{fraction}" if fraction else "")


def _by_looks(text: str) -> Type:
    moment = parse_moment(text)
    if moment is None:
        return Type("Int64" if _INTEGER.fullmatch(text.strip()) else "String")
    if moment.fraction:
        return parse_type(f"DateTime64({min(len(moment.fraction), 9)})")
    return Type("DateTime" if moment.has_time else "Date")
