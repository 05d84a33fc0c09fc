"""What is cheap enough to ask with each query, and shows whether the witnesses have news."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from hybridproxy.clickhouse.question import Question, in_one_statement
from hybridproxy.model import TableName
from hybridproxy.sql.quote import among, literal
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.testimony import MUTATION_ID, QUERY_LOG, mutations_since


class Signs(NamedTuple):
    ids: set[str]  # the table's UUIDs, and the ids of its mutations
    log_sizes: list[int]  # the rows in each shard's query log


def sign_questions(witnessed: Witnessed) -> list[Question]:
    stored = witnessed.stored_in
    mutations = Question(f"toJSONString({MUTATION_ID})", mutations_since(stored, witnessed.since))
    questions = [_tables(stored, QUERY_LOG), mutations]
    if witnessed.cluster:
        shards = f"cluster({literal(witnessed.cluster)}, view({in_one_statement(questions)}))"
        questions = [Question("shards.answer", f"FROM {shards} AS shards")]
    if stored != witnessed.table:
        questions.append(_tables(witnessed.table))
    return questions


def signs_in(witnessed: Witnessed, answers: Iterable[str]) -> Signs:
    """Read the answers to `sign_questions`."""
    ids, log_sizes = set(), []
    for answer in answers:
        match json.loads(answer):
            case str(mutation_id):
                ids.add(mutation_id)
            case [database, name, uuid, rows]:
                table = TableName(database, name)
                if table == QUERY_LOG:
                    log_sizes.append(int(rows or 0))
                elif table in (witnessed.table, witnessed.stored_in):
                    ids.add(uuid)
    return Signs(ids, sorted(log_sizes))


def _tables(*tables: TableName) -> Question:
    """The server looks tables up by these two lists, so it may find some more."""
    databases = among("database", sorted({table.database for table in tables}))
    names = among("name", sorted({table.name for table in tables}))
    return Question(
        "toJSONString((database, name, uuid, total_rows))",
        f"FROM system.tables WHERE {databases} AND {names}",
    )
