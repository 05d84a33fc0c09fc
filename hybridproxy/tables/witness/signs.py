"""What is cheap enough to ask with each query, and shows whether the witnesses have news."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.question import Question, in_one_statement
from hybridproxy.model import TableName
from hybridproxy.sql.quote import literal
from hybridproxy.tables.table_states import TableState, states_in, states_question
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.testimony import MUTATION_ID, QUERY_LOG, mutations_since


class Signs(NamedTuple):
    ids: set[str]  # the table's UUIDs, and the ids of its mutations
    log_sizes: list[int]  # the rows in each shard's query log


def tables_here(witnessed: Witnessed) -> set[TableName]:
    """Those whose states on the server that is asked are signs."""
    if witnessed.cluster:
        return {witnessed.table}
    return {witnessed.table, witnessed.stored_in, QUERY_LOG}


def signs_question(witnessed: Witnessed) -> Question:
    """For the other signs: the mutations, and the states of the shards' tables."""
    stored = witnessed.stored_in
    mutations = Question(MUTATION_ID, mutations_since(stored, witnessed.since))
    if not witnessed.cluster:
        return mutations
    on_a_shard = in_one_statement([states_question([stored, QUERY_LOG]), mutations])
    shards = f"cluster({literal(witnessed.cluster)}, view({on_a_shard}))"
    return Question("shards.answer", f"FROM {shards} AS shards")


def signs_in(
    witnessed: Witnessed, here: Mapping[TableName, TableState], answers: Sequence[str]
) -> Signs:
    """`answers` are to `signs_question`."""
    ids = {answer for answer in answers if answer.isalnum()}
    states = states_in(answer for answer in answers if not answer.isalnum())
    states += [(name, here[name]) for name in tables_here(witnessed) if name in here]
    log_sizes = []
    for name, state in states:
        if name == QUERY_LOG:
            log_sizes.append(state.rows)
        elif name in (witnessed.table, witnessed.stored_in):
            ids.add(state.uuid)
    return Signs(ids, sorted(log_sizes))
