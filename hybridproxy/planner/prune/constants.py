"""The few constants that mean the same under any setting, so that ClickHouse need not be asked."""

from __future__ import annotations

import contextlib
import re
from datetime import date

from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.prune.domain import OrderedDomain
from hybridproxy.sql.tree import Literal

_DAY = re.compile(r"'(19[7-9]\d|20\d\d)-(\d\d)-(\d\d)'", re.ASCII)
_WHOLE_NUMBER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)
_EPOCH = date(1970, 1, 1)


def plain_ordinal(constant: ResolvedExpr, domain: OrderedDomain) -> int | None:
    """The ordinal of a constant like `'2025-07-01'`, `toDate('2025-07-01')` or `42`, else None."""
    of_days = domain.type in ("Date", "Date32")
    if of_days and constant.name == "toDate" and len(constant.args) == 1:
        constant = constant.args[0]
    text = constant.node.text if isinstance(constant.node, Literal) else ""
    if of_days and (day := _DAY.fullmatch(text)):
        with contextlib.suppress(ValueError):  # ClickHouse has its own view of 30 February
            return (date(*map(int, day.groups())) - _EPOCH).days
    if domain.discrete and not domain.temporal and _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    return None
