"""A mutation's subqueries that read a tiered table. ClickHouse runs them as they stand.

    DELETE FROM events WHERE id IN (SELECT id FROM events WHERE bad)
    DELETE FROM events WHERE id IN (<the rows of: SELECT id FROM events__all AS events WHERE bad>)

The hot table and the lake get the mutation at different times, so one on the table itself is
evaluated first. Another table is read through its view. A mutation of a hot table means all
rows, so in its subqueries that name does too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.changes.cold_rows import ColdRows
from hybridproxy.planner.changes.refusals import RefusedError, refusal
from hybridproxy.planner.context import Context
from hybridproxy.planner.plan import Evaluated
from hybridproxy.planner.probes import Probes
from hybridproxy.sql.commands import Command
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Name, Node, Source, Subquery, walk
from hybridproxy.statements.effects import resolved
from hybridproxy.statements.portable import tables_read
from hybridproxy.statements.work import expressions_of


def restatement(
    text: str, commands: Sequence[Command], context: Context, probes: Probes
) -> tuple[str | Evaluated, ...]:
    """Empty if there is no such subquery. Raises RefusedError."""
    edits, evaluated = Edits(text), []
    for command in commands:
        if not command.where or not command.table:
            continue
        subject = resolved(command.table, context.database)
        for subquery in _subqueries(command):
            _refuse_one_shards_rows(command, subquery, subject, context)
            read = _through_views(subquery, subject, context, edits)
            if own := next((t for t in read if subject in (t.name, *t.hot_tables)), None):
                cold = ColdRows(own, context, probes, command.settings)
                if cold.hidden_by:
                    why = f"its subquery reads the rows of {own.name}, and {cold.hidden_by}"
                    raise RefusedError(refusal(command, why, "List the values instead"))
                rows = str(edits.splice(subquery.start, subquery.end))
                evaluated.append((subquery, Evaluated(cold.seeing_all(_question(rows)))))
    if not edits and not evaluated:
        return ()
    pieces: list[str | Evaluated] = []
    position = 0
    for subquery, value in evaluated:
        pieces += [str(edits.splice(position, subquery.start)), value]
        position = subquery.end
    return (*pieces, str(edits.splice(position)))


def as_subquery(type_name: str, state: str) -> str:
    """For the answer to an `Evaluated`. An aggregate's state keeps every value exactly."""
    rows = f"finalizeAggregation(CAST(unhex({literal(state)}), {literal(type_name)}))"
    return f"(SELECT untuple(arrayJoin({rows})))"


def _question(subquery: str) -> str:
    state = (
        f"SELECT groupArrayState(tuple(*)) AS _hp_state FROM (SELECT DISTINCT * FROM {subquery})"
    )
    return f"SELECT toTypeName(_hp_state), hex(_hp_state) FROM ({state})"


def _subqueries(command: Command) -> Iterator[Node]:
    for root in expressions_of(command):
        yield from (node for node in walk(root, into_queries=False) if isinstance(node, Subquery))


def _tiered(subject: TableName, context: Context) -> Iterator[HybridTable]:
    """The table whose cold rows a mutation of this name reaches, if there is one."""
    for table in context.tables.values():
        is_meant = subject in (table.name, *table.hot_tables)
        if is_meant and table.has_cold_rows and table.takes_statements:
            yield table


def _refuse_one_shards_rows(
    command: Command, subquery: Node, subject: TableName, context: Context
) -> None:
    read = {resolved(name, subject.database) for name in tables_read(subquery, ())}
    for table in _tiered(subject, context):
        if local := next((name for name in table.hot_tables[1:] if name in read), None):
            why = f"its subquery reads {local}, and the lake does not know a row's shard"
            raise RefusedError(refusal(command, why, f"Read {table.name} in it"))


def _through_views(
    subquery: Node, subject: TableName, context: Context, edits: Edits
) -> list[HybridTable]:
    """Make it read each table in place through its view. Gives the tiered tables that it reads."""
    database = subject.database
    by_name: dict[TableName, HybridTable] = {
        name: table
        for table in context.tables.values()
        if table.has_cold_rows
        for name in (table.name, table.view)
    }
    by_name |= {table.hot_tables[0]: table for table in _tiered(subject, context)}
    names, found = list(tables_read(subquery, ())), []
    for source in walk(subquery):
        if not isinstance(source, Source) or not isinstance(name := source.table, Name):
            continue
        if name not in names or not (table := by_name.get(resolved(name, database))):
            continue
        if source.sample:  # which a view would ignore
            continue
        found.append(table)
        if resolved(name, database) != table.view:
            alias = "" if source.alias else f" AS {identifier(name.parts[-1])}"
            edits.replace(name.start, name.end, table.view.sql + alias)
    return found
