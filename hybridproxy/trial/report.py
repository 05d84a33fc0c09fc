"""A trial's findings, for people and as JSON."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.filesize import decimal

from hybridproxy.errors import command_line
from hybridproxy.trial.findings import Findings, QueryFinding

_QUERY_WIDTH = 300
_ROW = "{:>3}  {:>7}  {:<13}  {:>10}  {:>9}  {:>9}  {:>9}  {}"
_HEADINGS = ("#", "Runs", "Answers", "Real table", "Proxy", "Repeated", "Lake read", "Plan")
_INDENT = " " * 5


def as_json(found: Findings) -> str:
    document = {"version": 1, "differs": found.differs, **dataclasses.asdict(found)}
    return json.dumps(document, indent=2)


def as_text(found: Findings) -> str:
    lines = [*_queries(found), "", *_verdict(found)]
    return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Names and query ids are other people's text, and must not command the terminal."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _queries(found: Findings) -> Iterator[str]:
    since = f"{datetime.fromtimestamp(found.since, UTC):%Y-%m-%d %H:%M:%S} UTC"
    if not found.queries:
        yield f"{found.table}: the query log has no SELECT of it since {since}."
        return
    shapes = _counted(len(found.queries) + found.shapes_left_out, "shape")
    some = f" These are the {len(found.queries):,} most frequent." if found.shapes_left_out else ""
    yield f"{found.table}: {shapes} of SELECT since {since}.{some}"
    yield _ROW.format(*_HEADINGS)
    for number, each in enumerate(found.queries, 1):
        yield _ROW.format(
            number,
            f"{each.runs:,}",
            each.outcome.upper() if each.differs else each.outcome,
            _time(each.real_seconds),
            f">{_time(each.proxy_seconds)}" if each.timed_out else _time(each.proxy_seconds),
            _time(each.repeated_seconds),
            "-" if each.lake_bytes is None else decimal(each.lake_bytes),
            each.plan or "-",
        )
        is_long = len(each.query) > _QUERY_WIDTH
        yield _INDENT + (f"{each.query[:_QUERY_WIDTH]} ..." if is_long else each.query)
        if each.differs:
            yield f"{_INDENT}{each.note} Its query id is {each.query_id}."
        elif each.note:
            yield _INDENT + each.note


def _verdict(found: Findings) -> Iterator[str]:
    moved = found.moved_rows
    outcomes = Counter(each.outcome for each in found.queries)
    words = {"fails": "failing", "no one answer": "with no one answer"}
    counts = ", ".join(f"{count:,} {words.get(each, each)}" for each, count in outcomes.items())
    yield f"Answers: {counts or 'none were compared'}."
    if moved.outcome == "equal":
        yield f"Moved rows: all {moved.rows:,} read back from the lake as they were."
    else:
        first, *others = moved.note.splitlines()
        yield f"Moved rows: {'DIFFERENT' if moved.outcome == 'different' else 'not read'}. {first}"
        yield from others
    partitions = _counted(moved.partitions, "partition")
    yield f"Disk: a trim would free about {decimal(moved.bytes)} on each replica, in {partitions}."
    yield from _listed("Slower", list(_slower(found.queries)), "none by much")
    yield from _listed("Round the proxy", found.round_the_proxy, "nobody")
    yield from _listed("Losing access", found.losing_access, "nobody")
    for note in found.notes:
        yield f"Note: {note}"
    trim = command_line("trim", found.table)
    if found.differs:
        yield "Verdict: do not trim. The real table and the proxy do not agree."
    elif not outcomes["equal"] and moved.outcome != "equal":
        yield "Verdict: none, since nothing could be compared."
    elif found.round_the_proxy or found.losing_access:
        yield f"Verdict: all that was compared agrees. See to those above, and then run: {trim}"
    else:
        yield f"Verdict: all that was compared agrees. Free the disk with: {trim}"


def _slower(queries: Sequence[QueryFinding]) -> Iterator[str]:
    for number, each in enumerate(queries, 1):
        if each.is_slower and each.proxy_seconds and each.real_seconds:
            over = "over " if each.timed_out else ""
            times = each.proxy_seconds / each.real_seconds
            yield f"Query {number} takes {over}{times:,.1f} times as long."
            yield from (f"  {line}" for line in each.advice)


def _listed(heading: str, lines: Sequence[str], otherwise: str) -> Iterator[str]:
    yield f"{heading}:" if lines else f"{heading}: {otherwise}."
    yield from (f"  {line}" for line in lines)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
