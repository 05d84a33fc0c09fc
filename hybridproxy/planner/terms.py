"""The terms of a locator: what the mover stores for each row, and what a query looks for.

A locator stands in for a skip index of the hot table. It says which runs of the lake's rows have
a term, and between which values of the sorting key each run lies.
"""

from __future__ import annotations

from hybridproxy.model import Terms

TERM_BITS = 24  # of a hash. A run of 20,000 terms is read in vain for one search in 800.
BOUNDS = 2**TERM_BITS  # in place of a term, in the row that has a run's bounds


def term_of(text: str) -> str:
    return f"toUInt32(bitAnd(cityHash64({text}), {BOUNDS - 1}))"


def terms_of(expression: str, terms: Terms) -> str:
    """An array of the terms that a row has."""
    if terms == "value":
        return f"[{term_of(_as_text(expression))}]"
    items = f"tokens({_as_text(expression)})" if terms == "tokens" else expression
    return f"arrayMap(_hp_item -> {term_of(_as_text('_hp_item'))}, {items})"


def _as_text(value: str) -> str:
    return f"ifNull(toString({value}), '')"
