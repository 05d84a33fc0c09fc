"""What is cheap enough to ask with each query, and shows whether the witnesses have news."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hybridproxy.clickhouse.question import Question, in_one_statement
from hybridproxy.model import TableName
from hybridproxy.sql.quote import literal
from hybridproxy.tables.table_states import TableState, states_in, states_question
from hybridproxy.tables.witness.record import Witnessed
from hybridproxy.tables.witness.testimony import MUTATION_SIGN, QUERY_LOG


class Signs(NamedTuple):
    uuids: set[str]
    mutations: list[str]  # tell apart those that the shards list
    log_sizes: list[int]  # the rows in each shard's query log


def tables_here(witnessed: Witnessed) -> set[TableName]:
    """Those whose states on the server that is asked are signs."""
    if witnessed.cluster:
        return {witnessed.table}
    return {witnessed.table, witnessed.stored_in, QUERY_LOG}


def signs_question(witnessed: Witnessed) -> Question:
    """For the other signs: the mutations, and the states of the shards' tables."""
    stored = witnessed.stored_in
    listed = f"FROM system.mutations WHERE {stored.condition('table')}"
    if not witnessed.cluster:
        return Question("mutation_id", listed)
    mutations = Question(MUTATION_SIGN, listed)  # each shard numbers its mutations alike
    on_a_shard = in_one_statement([states_question([stored, QUERY_LOG]), mutations])
    shards = f"cluster({literal(witnessed.cluster)}, view({on_a_shard}))"
    return Question("shards.answer", f"FROM {shards} AS shards")


def signs_in(
    witnessed: Witnessed, here: Mapping[TableName, TableState], answers: Sequence[str]
) -> Signs:
    """`answers` are to `signs_question`."""
    mutations = [answer for answer in answers if not answer.startswith("[")]
    states = states_in(answer for answer in answers if answer.startswith("["))
    states += [(name, here[name]) for name in tables_here(witnessed) if name in here]
    uuids, log_sizes = set(), []
    for name, state in states:
        if name == QUERY_LOG:
            log_sizes.append(state.rows)
        elif name in (witnessed.table, witnessed.stored_in):
            uuids.add(state.uuid)
    return Signs(uuids, sorted(mutations), sorted(log_sizes))
