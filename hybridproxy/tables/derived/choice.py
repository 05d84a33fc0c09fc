"""Which columns and locators to keep on the servers' disks, within a budget. It does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

MAX_COLUMNS = 100  # each takes files of its own in every part
_FEWEST_QUERIES = 10  # that tell anything
_WORTH_A_CHANGE = 0.1  # of the queries

Demand = Mapping[frozenset[str], int]  # how many recent queries have read each set of columns


class Candidate(NamedTuple):
    name: str
    row_bytes: float
    worth: float = 1  # beside an ordinary column of which nothing is known
    is_locator: bool = False


def choose(
    candidates: Sequence[Candidate], row_bytes: float, named: Sequence[str], demand: Demand
) -> list[Candidate]:
    """Those that fit into so many bytes for each row.

    First come the `named` columns, then those that complete the most queries for their bytes, and
    then whatever is narrowest for its worth.
    """
    if sum(demand.values()) < _FEWEST_QUERIES:
        demand = {}
    columns = {each.name: each for each in candidates if not each.is_locator}
    chosen: list[Candidate] = []

    def bytes_of(more: Collection[Candidate]) -> float:
        return sum(each.row_bytes for each in more if each not in chosen)

    def fits(more: Collection[Candidate]) -> bool:
        together = {*chosen, *more}
        is_few = sum(not each.is_locator for each in together) <= MAX_COLUMNS
        return is_few and sum(each.row_bytes for each in together) <= row_bytes

    def take(more: Collection[Candidate]) -> None:
        if fits(more):
            chosen.extend(each for each in more if each not in chosen)

    for name in named:
        if name in columns:
            take([columns[name]])
    wanted = [[columns[name] for name in sorted(read)] for read in demand if read <= columns.keys()]
    while wanted := [each for each in wanted if fits(each) and not set(each) <= set(chosen)]:
        so_far = {each.name for each in chosen}
        covered = _covered(so_far, demand)
        gains = [
            (_covered(so_far | {c.name for c in each}, demand) - covered) / bytes_of(each)
            for each in wanted
        ]
        take(wanted[gains.index(max(gains))])
    for each in sorted(candidates, key=lambda each: each.row_bytes / each.worth):
        take([each])
    return chosen


def share_covered(columns: Collection[str], demand: Demand) -> float | None:
    """Of the queries, those that read no other column. None if there were too few."""
    total = sum(demand.values())
    return _covered(set(columns), demand) / total if total >= _FEWEST_QUERIES else None


def is_worth_a_change(old: Collection[str], new: Collection[str], demand: Demand) -> bool:
    """A change reads the new columns of the whole lake, so it has to pay."""
    total = sum(demand.values())
    gain = _covered(set(new), demand) - _covered(set(old), demand)
    return total >= _FEWEST_QUERIES and gain >= _WORTH_A_CHANGE * total


def _covered(columns: set[str], demand: Demand) -> int:
    return sum(count for read, count in demand.items() if read <= columns)
