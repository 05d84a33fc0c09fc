"""Take a result in with bounded memory, and say how two differ without telling a value."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

_KEPT_BYTES = 16 * 2**20  # of a longer result, only digests are kept
_NUMBER = re.compile(rb"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_LONG_FRACTION = re.compile(rb"(-?\d+\.\d{9,}(?:e[-+]?\d+)?)")  # a float that became a string
_HEADER_LINES = 2

_Cell = list[bytes]  # text, and at each odd position a float


class Answer:
    """Of a result in TSVWithNamesAndTypes."""

    def __init__(self) -> None:
        self.header: list[bytes] = []
        self.rows = 0
        self.lines: list[bytes] | None = []
        self.in_order = hashlib.blake2b()
        self.in_any_order = 0
        self._unfinished: list[bytes] = []
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self.in_order.update(chunk)
        self._size += len(chunk)
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        wanted = _HEADER_LINES - len(self.header)
        self.header += lines[:wanted]
        del lines[:wanted]
        self.rows += len(lines)
        self.in_any_order += sum(map(hash, lines))
        if self.lines is not None and self._size <= _KEPT_BYTES:
            self.lines += lines
        else:
            self.lines = None

    @property
    def types(self) -> list[bytes]:
        return self.header[-1].split(b"\t") if self.header else []

    @property
    def hides_rounding(self) -> bool:
        """Whether it has floats, and is too long to tell their last digits from a difference."""
        return self.lines is None and any(b"Float" in kind for kind in self.types)


def difference(real: Answer, other: Answer, is_ordered: bool) -> str:
    """Empty if they have the same names, types and rows, up to the last digits of floats."""
    if real.in_order.digest() == other.in_order.digest():
        return ""
    if real.header != other.header:
        return "its columns have other names or types"
    if real.rows != other.rows:
        return f"it has {other.rows:,} rows for the real table's {real.rows:,}"
    if real.in_any_order == other.in_any_order:
        return "its rows come in another order" if is_ordered else ""
    if real.lines is None or other.lines is None:
        return "its rows have other values"
    left, right = Counter(real.lines), Counter(other.lines)
    types = real.types
    pairs = zip(
        _aligned((left - right).elements(), types),
        _aligned((right - left).elements(), types),
        strict=True,
    )
    if unequal := sum(not _are_close(one, two, types) for one, two in pairs):
        return f"other values stand in {unequal:,} of {real.rows:,} rows"
    return ""


def _aligned(lines: Iterable[bytes], types: Sequence[bytes]) -> list[list[_Cell]]:
    """In an order that the last digits of floats do not change."""

    def order(row: list[_Cell]) -> tuple[list[list[bytes]], list[float]]:
        numbers = [float(f"{float(number):.6g}") for cell in row for number in cell[1::2]]
        return [cell[::2] for cell in row], numbers

    return sorted((_cells(line, types) for line in lines), key=order)


def _cells(line: bytes, types: Sequence[bytes]) -> list[_Cell]:
    values = line.split(b"\t")
    if len(values) != len(types):  # the empty line before the totals
        return [[line]]
    cells = []
    for value, kind in zip(values, types, strict=True):
        if b"Float" in kind:
            cells.append(_NUMBER.split(value))
        elif b"String" in kind:
            cells.append(_LONG_FRACTION.split(value))
        else:
            cells.append([value])
    return cells


def _are_close(one: list[_Cell], two: list[_Cell], types: Sequence[bytes]) -> bool:
    if [cell[::2] for cell in one] != [cell[::2] for cell in two]:
        return False
    for left, right, kind in zip(one, two, types, strict=False):
        tolerance = 1e-6 if b"Float32" in kind else 1e-9
        for a, b in zip(left[1::2], right[1::2], strict=True):
            # A tuple may hold integers beside its floats.
            if a != b and a.isdigit() and b.isdigit() and b"Int" in kind:
                return False
            if not math.isclose(float(a), float(b), rel_tol=tolerance, abs_tol=1e-9):
                return False
    return True
