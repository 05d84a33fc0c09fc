"""Time contenders in turns, so that the machine's moods fall on all alike, and report ratios."""

import importlib.metadata
import math
import os
import platform
import random
import statistics
import time


def race(contenders, rounds=7, check=None, warm_up=1):
    """Median seconds by name. A contender is called with the round's number.

    `check(name, round, result)` sees every result, off the clock, and raises at a wrong one.
    """
    seconds = {name: [] for name in contenders}
    # Whoever follows a heavy query pays for its clean-up, so nobody has a fixed place.
    order = random.Random(0)
    for number in range(warm_up + rounds):
        for name in order.sample(list(contenders), len(contenders)):
            started = time.perf_counter()
            result = contenders[name](number)
            seconds[name].append(time.perf_counter() - started)
            if check:
                check(name, number, result)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def speed_up(results, of, over):
    """The geometric mean, over several races, of how many times as fast `of` was as `over`."""
    return statistics.geometric_mean(result[over] / result[of] for result in results)


def require_same(expected, actual, who):
    """Compare TabSeparated answers. Floats may differ in their last digits, as sums reorder."""

    def same(left, right):
        try:
            return left == right or ("." in left + right and _close(float(left), float(right)))
        except ValueError:
            return False

    wanted, got = ([line.split("\t") for line in text.splitlines()] for text in (expected, actual))
    if len(wanted) != len(got):
        raise SystemExit(f"{who} answers wrongly: {len(got)} rows, not {len(wanted)}")
    for left, right in zip(wanted, got, strict=True):
        if len(left) != len(right) or not all(map(same, left, right)):
            raise SystemExit(f"{who} answers wrongly: {right}, not {left}")


def checker(expected):
    """A `check` for `race`."""
    return lambda who, _, answer: require_same(expected, answer, who)


def _close(left, right):
    return math.isclose(left, right, rel_tol=1e-12)


def print_table(header, rows):
    """As Markdown, ready for the docs."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    for first, *rest in cells:
        padded = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        print(f"| {' | '.join([first.ljust(widths[0]), *padded])} |")


def machine():
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"ClickHouse from chdb-core {importlib.metadata.version('chdb-core')}"
    )
