"""What it means for two answers to be the same."""

import math
import re

FRACTION = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?)")
NAMES_AND_TYPES = {"default_format": "TSVWithNamesAndTypes"}


def difference(expected, actual, ordered=True):
    """None if the replies agree in names, types and values, or fail with the same code."""
    if expected.status != 200 or actual.status != 200:
        codes = [reply.headers.get("x-clickhouse-exception-code") for reply in (expected, actual)]
        if codes[0] == codes[1]:
            return None
        return f"expected {expected.text[:300]!r}, got {actual.text[:500]!r}"
    wanted, found = (r.body.decode("latin-1").split("\n") for r in (expected, actual))
    if not ordered:
        wanted[2:], found[2:] = sorted(wanted[2:]), sorted(found[2:])
    for number, (want, got) in enumerate(zip(wanted, found, strict=False), 1):
        if want != got and not _same_but_for_last_digits(want, got):
            return f"line {number}: expected {want[:400]!r}, got {got[:400]!r}"
    if len(wanted) != len(found):
        return f"expected {len(wanted) - 1} lines, got {len(found) - 1}"
    return None


def _same_but_for_last_digits(want, got):
    wanted, found = FRACTION.split(want), FRACTION.split(got)
    return wanted[::2] == found[::2] and all(
        a == b or (max(len(a), len(b)) > 12 and math.isclose(float(a), float(b), rel_tol=1e-11))
        for a, b in zip(wanted[1::2], found[1::2], strict=True)
    )


def same_answer(oracle, proxy, sql, *, ordered=True, headers=None, **params):
    """Assert that the proxy answers as the oracle does, without an error. Gives its reply."""
    expected, actual = (e.request(sql, NAMES_AND_TYPES | params, headers) for e in (oracle, proxy))
    assert expected.status == 200, expected.text
    assert difference(expected, actual, ordered) is None
    return actual


def route(reply):
    return reply.headers["x-hybrid-plan"], reply.headers.get("x-hybrid-segments", "")
