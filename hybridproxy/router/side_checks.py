"""Ask a replica several small questions in one statement, as the proxy's own account."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence

from cachetools import LRUCache

from hybridproxy.clickhouse.client import ClickHouse
from hybridproxy.clickhouse.errors import ClickHouseError
from hybridproxy.clickhouse.question import Question, in_one_statement
from hybridproxy.clickhouse.settings import EXACT, QUIET
from hybridproxy.readings import Reading

_SETTINGS = {**EXACT, **QUIET, "output_format_json_named_tuples_as_objects": "0"}
_DISTINCT_LISTS = 4096

Answers = dict[Question, list[str]]  # a question that failed is not in it


class SideChecks:
    """Queries that arrive together with the same questions share one statement."""

    def __init__(self, server: ClickHouse) -> None:
        self._server = server
        self._readings: LRUCache[tuple[Question, ...], Reading[Answers]] = LRUCache(_DISTINCT_LISTS)

    async def ask(self, questions: Sequence[Question]) -> Answers:
        key = tuple(dict.fromkeys(questions))
        if key not in self._readings:
            self._readings[key] = Reading(functools.partial(self._fetch, key), {})
        return await self._readings[key].read()

    async def _fetch(self, questions: Sequence[Question]) -> Answers:
        settings = _SETTINGS
        if all(question.reads_system_table for question in questions):
            settings = {**settings, "max_threads": "1"}  # starting more costs more than the reads
        try:
            rows = await self._server.rows(in_one_statement(questions), settings)
        except ClickHouseError:
            if len(questions) == 1:
                return {}
            apart = await asyncio.gather(*(self._fetch([each]) for each in questions))
            return {question: answer for found in apart for question, answer in found.items()}
        answers: Answers = {question: [] for question in questions}
        for position, answer in rows:
            answers[questions[position]].append(answer)
        return answers
