"""A rewritten query ends with the caller's own text, as a comment.

So system.processes and the query log show what was asked, and `trial` can ask it again.
"""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.router.route import Attempt
from hybridproxy.sql.quote import literal
from hybridproxy.sql.text import encoded

# Nothing but a line break ends such a comment, so no text can get out of it.
_LINE = "\n-- "
_START, _END = f"\n--- hybridproxy was asked:{_LINE}", "\n--- end"
_LOGGED_BYTES = 100_000  # ClickHouse's default log_queries_cut_to_length

_AFTER_START = f"position(query, {literal(_START)}) + {len(_START)}"
# Of an entry in the query log. It is empty if the entry has none, or has been cut short.
ORIGINAL_IN_LOG = (
    f"if(endsWith(query, {literal(_END)}) AND position(query, {literal(_START)}) > 0, "
    f"replaceAll(substring(query, {_AFTER_START}, -{len(_END)}), {literal(_LINE)}, '\\n'), '')"
)


def with_original(
    attempts: tuple[Attempt, ...], text: str, settings: Mapping[str, str]
) -> tuple[Attempt, ...]:
    """Each statement gets the comment, unless that would make it too long."""
    comment = _START + text.replace("\n", _LINE) + _END
    limit = settings.get("max_query_size", "")
    room = min(int(limit), _LOGGED_BYTES) if limit.isdecimal() else _LOGGED_BYTES
    found = []
    for attempt in attempts:
        if attempt.statement and len(encoded(attempt.statement + comment)) < room:
            attempt = attempt._replace(statement=attempt.statement + comment)
        found.append(attempt)
    return tuple(found)
