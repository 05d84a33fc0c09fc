"""Tells whether the start of a long statement is all of it that the router must see."""

from __future__ import annotations

from hybridproxy.proxy.core import HEAD_SIZE, kind_of
from hybridproxy.sql.statements import awaits_data, without_data
from hybridproxy.sql.text import decoded


def rest_is_rows(text: bytes) -> bool:
    """Whether it is an INSERT with nothing but its rows past `HEAD_SIZE`.

    The rest of an INSERT ... SELECT may name a table.
    """
    if len(text) <= HEAD_SIZE or kind_of(text) != "insert":
        return False
    return awaits_data(without_data(decoded(text[:HEAD_SIZE]), {}))
