"""Decide whether a query gets the same answer from the real table and through the proxy.

A round asks the real table before and after the proxy, so that a change of rows cannot pass for a
difference, nor hide one. Unequal answers may have an innocent cause. Each such cause is removed
from the query, for both sides, and what outlasts them all twice is a difference.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from hybridproxy.model import TableName
from hybridproxy.planner.functions import Functions
from hybridproxy.sql.lexer import SqlError
from hybridproxy.trial import wording
from hybridproxy.trial.ambiguity import Ambiguity, ambiguity_of, determinate, is_ordered
from hybridproxy.trial.answers import difference
from hybridproxy.trial.findings import Outcome
from hybridproxy.trial.real_table import RealTable
from hybridproxy.trial.replay import TIMED_OUT, Query, Replay, Result
from hybridproxy.trial.shapes import Shape

_ROUNDS = 8
_VIEW_DEPTH = 16
_KEEPS_CHANGING = "The real table's own answer keeps changing"


@dataclass(frozen=True)
class Surroundings:
    """What else a query may name."""

    functions: Functions
    views: Mapping[TableName, str]  # the plain views over the table, each with its query
    others: Mapping[TableName, TableName]  # further tables in place, each with its view of all rows
    merging: Collection[TableName]  # the tiered tables whose engines merge rows, by every name


@dataclass(frozen=True)
class Narrowing:
    """The innocent causes that have been removed."""

    absent_rows: bool = False  # those that the real table no longer has
    changes: bool = False  # inserts, and the clock
    ambiguity: bool = False


@dataclass(frozen=True)
class Round:
    real: list[Result]  # before and after
    proxy: list[Result]  # a second if the first has used the cache
    is_ordered: bool

    @property
    def failure(self) -> Result | None:
        return next((each for each in (*self.real, *self.proxy) if each.error), None)

    @property
    def is_steady(self) -> bool:
        before, after = self.real
        return not difference(before.answer, after.answer, self.is_ordered)

    @property
    def mismatch(self) -> str:
        found = (difference(self.real[0].answer, p.answer, self.is_ordered) for p in self.proxy)
        return next(filter(None, found), "")


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    note: str
    timed: Round | None = None  # the first in which both sides were asked for the same rows


class Judge:
    """Of one shape. `text` is its example, ready for a replay."""

    def __init__(
        self, shape: Shape, text: str, real: RealTable, replay: Replay, around: Surroundings
    ) -> None:
        self._shape, self._text, self._real = shape, text, real
        self._replay, self._around = replay, around
        self._left_out_days = False
        self._inlined = ""  # with views replaced by their queries; empty if it cannot be parsed
        self._ambiguity = Ambiguity(["its syntax is not understood"], False, False)
        try:
            self._inlined = inlined = self._without_views(text)
        except SqlError:
            return
        self._ambiguity = ambiguity_of(
            inlined, shape.database, shape.settings, around.functions, around.merging
        )

    def _without_views(self, text: str) -> str:
        queries = {name: f"({select})" for name, select in self._around.views.items()}
        for _ in range(_VIEW_DEPTH):
            before, text = text, wording.retargeted(text, self._shape.database, queries)
            if text == before:
                break
        return text

    async def decide(self) -> Judgement:
        if not self._inlined and not self._real.pair.definition.in_place:
            return Judgement("not compared", "Its syntax is not understood.")
        first = await self._round(Narrowing())
        if first.proxy and first.proxy[-1].error not in ("", TIMED_OUT):
            first = await self._round(Narrowing())  # a busy server may have been the cause
        if first.failure:
            return _of_failure(first)
        narrowing, latest, timed, mismatches = Narrowing(), first, first, 0
        for _ in range(_ROUNDS):
            is_steady, mismatch = latest.is_steady, latest.mismatch
            if is_steady and not mismatch:
                return self._of_equal_answers(narrowing, timed)
            narrower = self._narrower(narrowing, is_steady)
            if narrower.absent_rows == narrowing.absent_rows and not self._ambiguity.is_curable:
                return Judgement("no one answer", self._causes(), timed)
            if narrower == narrowing and is_steady:
                mismatches += 1
                if mismatches == 2:
                    return _of_mismatch(latest, timed)
            if not self._inlined:
                return self._unsettled(narrower, timed)
            latest = await self._round(narrower)
            if latest.failure:
                return self._unsettled(narrower, timed)
            if narrower.absent_rows != narrowing.absent_rows:
                timed = latest
            narrowing = narrower
        return Judgement("not compared", f"{_KEEPS_CHANGING}.", timed)

    def _narrower(self, narrowing: Narrowing, is_steady: bool) -> Narrowing:
        if self._real.lacks_rows and not narrowing.absent_rows:
            return replace(narrowing, absent_rows=True)
        if not is_steady and not narrowing.changes:
            return replace(narrowing, changes=True)
        return replace(narrowing, ambiguity=bool(self._ambiguity.causes))

    def _causes(self) -> str:
        return f"The answers vary, since {', and '.join(self._ambiguity.causes)}."

    def _of_equal_answers(self, narrowing: Narrowing, timed: Round) -> Judgement:
        notes = []
        if narrowing.ambiguity:
            notes.append(f"{self._causes()} Apart from that they are equal.")
        if narrowing.absent_rows:
            notes.append("Only the rows that the real table still has were compared.")
        if self._left_out_days:
            notes.append("The days that got inserts meanwhile were left out.")
        return Judgement(
            "no one answer" if narrowing.ambiguity else "equal", " ".join(notes), timed
        )

    def _unsettled(self, tried: Narrowing, timed: Round) -> Judgement:
        """The narrower query cannot be had, or has failed."""
        if tried.ambiguity:
            return Judgement("no one answer", self._causes(), timed)
        if tried.changes:
            return Judgement("not compared", f"{_KEEPS_CHANGING}.", timed)
        if tried.absent_rows:
            return Judgement("not compared", "It needs rows that the real table no longer has.")
        return Judgement(
            "not compared", "Its answers were unequal once, and then it failed.", timed
        )

    async def _round(self, narrowing: Narrowing) -> Round:
        on_real, on_hybrid = await self._queries(narrowing)
        ordered = bool(self._inlined) and is_ordered(self._inlined)
        found = Round([await self._replay.directly(on_real)], [], ordered)
        if not found.failure:
            found.proxy.append(first := await self._replay.through_the_router(on_hybrid))
            if not first.error and first.attempt and first.attempt.cache != "off":
                found.proxy.append(await self._replay.through_the_router(on_hybrid))
        if not found.failure:
            found.real.append(await self._replay.directly(on_real))
        return found

    async def _queries(self, narrowing: Narrowing) -> tuple[Query, Query]:
        """For the real table, and for the hybrid one."""
        shape, real, definition = self._shape, self._real, self._real.pair.definition
        query = Query(self._text, shape.database, shape.settings)
        if not self._inlined:
            return query, query
        narrowed = await self._narrowed(replace(query, text=self._inlined), narrowing)
        to_real = dict.fromkeys(real.names - {real.name}, real.name.sql)
        to_real |= {name: view.sql for name, view in self._around.others.items()}
        on_real = replace(narrowed, text=wording.retargeted(narrowed.text, shape.database, to_real))
        if narrowing == Narrowing() and real.name == definition.name:
            is_retargeted = on_real.text != narrowed.text
            return on_real if is_retargeted else query, query
        to_hybrid = dict.fromkeys({real.name} - {definition.name}, definition.name.sql)
        text = wording.retargeted(narrowed.text, shape.database, to_hybrid)
        return on_real, replace(narrowed, text=text)

    async def _narrowed(self, query: Query, narrowing: Narrowing) -> Query:
        real, text, conditions = self._real, query.text, []
        if narrowing.ambiguity:
            text = determinate(text, self._around.functions)
            if self._ambiguity.lacks_final:
                query = replace(query, settings={**query.settings, "final": "1"})
        if narrowing.absent_rows:
            conditions.append(real.holds)
        if narrowing.changes:
            text = wording.at_time(text, int(await real.pair.clickhouse.clock()))
            as_of_now = await real.as_of_now()
            if not real.pair.source.merging.mode and as_of_now.keys().isdisjoint(query.settings):
                query = replace(query, unplanned_settings=as_of_now)
            elif untouched := await real.untouched_rows():
                conditions.append(untouched)
                self._left_out_days = True
        if conditions:
            hidden = [column.name for column in real.pair.definition.columns if column.hidden]
            condition = " AND ".join(f"({each})" for each in conditions)
            text = wording.restricted(text, query.database, real.names, condition, hidden)
        return replace(query, text=text)


def _of_failure(found: Round) -> Judgement:
    failure = found.failure
    assert failure
    if not failure.attempt:
        if failure.error == TIMED_OUT:
            return Judgement("not compared", "The real table takes longer than --query-time.")
        return Judgement("not compared", f"The real table now answers with {failure.error}.")
    if failure.error == TIMED_OUT:
        return Judgement("not compared", "The proxy takes longer than --query-time.", found)
    why = f": {failure.refusal}" if failure.refusal else ""
    return Judgement("fails", f"The proxy answers with {failure.error}{why}.")


def _of_mismatch(latest: Round, timed: Round) -> Judgement:
    real = latest.real[0].answer
    if real.hides_rounding and all(each.answer.rows == real.rows for each in latest.proxy):
        return Judgement("not compared", "It has too many floats to allow for rounding.", timed)
    return Judgement("different", f"Through the proxy, {latest.mismatch}.", timed)
