"""Give each command of a statement its verdict, from the table in statements/verdicts.py."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hybridproxy.errors import command_line
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.changes.cold_rows import ColdRows
from hybridproxy.planner.changes.columns import ColumnChange
from hybridproxy.planner.changes.refusals import (
    RefusedError,
    cold_rows,
    move_back,
    refusal,
    stop_tiering,
)
from hybridproxy.planner.context import Context
from hybridproxy.planner.in_place import refuse_inner_queries
from hybridproxy.planner.plan import Check, Plan, QueryError
from hybridproxy.planner.probes import Probes
from hybridproxy.sql.commands import Command
from hybridproxy.sql.ddl import parse_commands
from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.statements import without_data
from hybridproxy.sql.tree import Name, Parameter, walk
from hybridproxy.statements.effects import effect_of, is_subject, resolved
from hybridproxy.statements.marks import ACCOUNTED
from hybridproxy.statements.verdicts import RULES, Reach, Rule, Verdict

_ON_DATABASES = re.compile(r"(?i)\b(DATABASE|TABLES|BACKUP|RESTORE)\b")
# These look for a temporary table of the name first.
_SEE_TEMPORARY_TABLES = ("ALTER", "DELETE", "UPDATE", "DROP", "TRUNCATE", "OPTIMIZE", "INSERT")
# ClickHouse refuses these where the name is taken.
_NEED_A_FREE_NAME = ("CREATE", "ATTACH", "UNDROP")


def plan_commands(
    text: str, context: Context, probes: Probes, whole: bool, query_at: int | None
) -> Plan:
    """`whole` is False if the text is only the start of the statement. `query_at` is where a
    query begins that the caller of this function sees to."""
    try:
        commands = parse_commands(text, context.params)
    except SqlError as error:
        return _not_understood(text, context, f"it has {error}", ask_why=whole)
    if not whole and commands[-1].kind not in ("SELECT", "INSERT", "CREATE TABLE AS SELECT"):
        return _not_understood(text, context, "it is too long")
    if unknown := next((each.kind for each in commands if each.kind not in RULES), ""):
        return _not_understood(text, context, f"it is a {unknown}")
    names = (name for command in commands for name in (command.table, command.other) if name)
    bare = frozenset(n.parts[0] for n in names if len(n.parts) == 1)
    judge = _Judge(text, context, probes)
    try:
        for command in commands:
            judge.consider(command)
    except RefusedError as refused:
        return Plan("view", error=refused.error, bare_names=bare, guarded=judge.guarded)
    if refused_read := refuse_inner_queries(text[:query_at], commands, context):
        return refused_read
    return Plan(
        "passthrough",
        str(judge.edits.splice()) if judge.edits else None,
        checks=tuple(judge.checks),
        guarded=judge.guarded,
        bare_names=bare if judge.guarded else frozenset(),
    )


class _Judge:
    def __init__(self, text: str, context: Context, probes: Probes) -> None:
        self._text, self._context, self._probes = text, context, probes
        self.checks: list[Check] = []
        self.edits = Edits(text)
        self.guarded = False

    def consider(self, command: Command) -> None:
        """Raises RefusedError."""
        rule = RULES[command.kind]
        is_of_schemas = command.settings.get("structure_only", "0").lower() in ("1", "true")
        if command.kind.startswith("BACKUP") and is_of_schemas:
            return
        for table in self._context.tables.values():
            self._spare_published(command, table)
            for reach in self._reaches(command, rule, table):
                self.guarded = True
                if table.has_cold_rows:
                    self._spare_cold_rows(command, rule, reach, table)
            if rule.verdict is Verdict.REFUSED and _occurs(table, self._text, self._context):
                why = f"it would not work on the {cold_rows(table)}"
                raise RefusedError(refusal(command, why, rule.instead))

    def _database(self, command: Command, table: TableName) -> str:
        """Where a bare name is looked up. If that is not known, it may be the table's."""
        known = self._context.database and "database" not in command.settings
        return self._context.database if known else table.database

    def _names(self, command: Command, name: Name | None, table: TableName) -> bool:
        if not name:
            return False
        is_temporary = len(name.parts) == 1 and name.parts[0] in self._context.shadows
        if is_temporary and command.kind.startswith(_SEE_TEMPORARY_TABLES):
            return False
        return resolved(name, self._database(command, table)) == table

    def _spare_published(self, command: Command, table: HybridTable) -> None:
        """Our own objects hold no rows of their own, and only hybridproxy may change them."""
        for name in _published(table):
            as_subject = self._names(command, command.table, name)
            if as_subject and command.kind == "INSERT" and name == table.name:
                continue  # it is sent on to the first segment
            changes = as_subject and not command.kind.startswith(_NEED_A_FREE_NAME)
            uses = self._names(command, command.other, name) and command.kind != "CREATE TABLE AS"
            if changes or uses:
                raise RefusedError(self._refusal_of_published(command, name, table))

    def _refusal_of_published(
        self, command: Command, name: TableName, table: HybridTable
    ) -> QueryError:
        rule, first = RULES[command.kind], table.segments[0]
        hot = table.hot_tables[-1] if table.hot_tables else first.source or first.relation
        what = "is a hybrid table" if name == table.name else f"belongs to {table.name}"
        why = f"{name} {what}, which hybridproxy publishes"
        if Reach.COPIES in (rule.reach, rule.other):
            instead = _filled_in(rule.instead, table)
        elif rule.reach is Reach.TABLE:
            instead = stop_tiering(table)
        elif rule.reach is Reach.DELETES and (line := self._delete_line(command, table)):
            instead = f"To delete from every segment, run: {line}"
        else:
            instead = f"Send it to {hot}, whose columns and rows {table.view} follows"
        return refusal(command, why, instead)

    def _reaches(self, command: Command, rule: Rule, table: HybridTable) -> Iterator[Reach]:
        for name in self._storing(table):
            if command.table:
                is_meant = self._names(command, command.table, name)
            else:
                is_meant = is_subject(command, name, self._database(command, name))
            roles = (
                (is_meant, rule.reach),
                (self._names(command, command.other, name), rule.other),
            )
            for named, reach in roles:
                # A hot table that has a name of its own promises no more than its own rows.
                copies_own_rows = reach is Reach.COPIES and command.table and not table.in_place
                if named and reach is not Reach.NOTHING and not copies_own_rows:
                    yield reach

    def _storing(self, table: HybridTable) -> set[TableName]:
        """The names under which a command reaches its hot rows."""
        names = {*table.hot_tables, table.name}
        for name, dependent in self._context.dependents.items():
            if dependent.table == table.name and dependent.kind.endswith("Alias table"):
                names.add(name)
        return names

    def _spare_cold_rows(
        self, command: Command, rule: Rule, reach: Reach, table: HybridTable
    ) -> None:
        cold = ColdRows(table, self._context, self._probes, command.settings)
        if reach is Reach.COLUMN:
            self.checks += ColumnChange(self._text, command, cold, self._context.functions).checks()
        elif reach is Reach.TABLE:
            why = f"it would leave behind the {cold_rows(table)}"
            raise RefusedError(refusal(command, why, rule.instead or stop_tiering(table)))
        elif reach is Reach.EXPIRY:
            if any(each.changes_rows for each in command.ttl):
                why = f"a TTL does not reach the {cold_rows(table)}"
                self.checks += cold.unless_there_are_none(refusal(command, why, rule.instead))
        else:
            self._require_hot_only(command, reach, cold, self._way_forward(command, reach, table))

    def _require_hot_only(
        self, command: Command, reach: Reach, cold: ColdRows, instead: str
    ) -> None:
        table, nature_of = cold.table, self._context.functions.nature
        partition_key = table.segments[0].partition_key
        predicate = effect_of(self._text, command, reach, partition_key, nature_of).steady
        if command.where:
            where = self._text[command.where.start : command.where.end]
            self.edits.replace(command.where.start, command.where.end, f"({where}) AND {ACCOUNTED}")
        if not cold.may_meet(predicate):
            return
        if hidden := cold.hidden_by or (command.run_as and "it runs as another account"):
            why = f"it may reach {cold_rows(table)}, and {hidden}"
            raise RefusedError(refusal(command, why, instead))
        error = refusal(command, f"it concerns {cold_rows(table)}", instead)
        self.checks += cold.checks(
            predicate, error, command.table.parts[-1] if command.where and command.table else ""
        )

    def _way_forward(self, command: Command, reach: Reach, table: HybridTable) -> str:
        if reach in (Reach.COPIES, Reach.DETACHED):
            return _filled_in(RULES[command.kind].instead, table)
        narrow = f"Narrow it to rows with {table.segments[0].where}"
        if reach is Reach.DELETES and (line := self._delete_line(command, table)):
            return f"{narrow}, or to delete from every segment, run: {line}"
        return f"{narrow}, or {move_back(table)}"

    def _delete_line(self, command: Command, table: HybridTable) -> str:
        """Empty unless the command, run at a shell, deletes just what the statement would."""
        partition_key, nature_of = table.segments[0].partition_key, self._context.functions.nature
        effect = effect_of(self._text, command, Reach.DELETES, partition_key, nature_of)
        nodes = [command.where, *(partition.value for partition in command.partitions)]
        has_parameter = any(isinstance(n, Parameter) for each in nodes if each for n in walk(each))
        # It runs as the proxy's account, and on all shards.
        is_narrower = table.name in {*self._context.policies, *self._context.doubts} or (
            command.table is not None
            and len(table.hot_tables) > 1
            and self._names(command, command.table, table.hot_tables[1])
            and not command.on_cluster
        )
        zoned = "session_timezone" in {**self._context.settings, **command.settings}
        varies = effect.depends_on - {"clock"}
        if not effect.deletes or varies or has_parameter or is_narrower or zoned:
            return ""
        return command_line("delete", table.name, "--where", effect.deletes)


def _filled_in(advice: str, table: HybridTable) -> str:
    names = dict.fromkeys([table.name, *table.hot_tables])
    return advice.format(view=table.view, tables=" and ".join(map(str, names)))


def _published(table: HybridTable) -> set[TableName]:
    """The view, and the objects behind it that hybridproxy has created."""
    return {table.view, *table.objects}


def _occurs(table: HybridTable, text: str, context: Context) -> bool:
    """Whether a text that has no syntax tree may name the table, or take it in by its database."""
    text = without_data(text, context.params)
    words = [name.name for name in (table.name, *table.hot_tables, *_published(table))]
    if _ON_DATABASES.search(text):
        words += [name.database for name in (table.name, *table.hot_tables)]
        words += ["ALL", "all"]
    return any(re.search(rf"(?<![\w$]){re.escape(word)}(?![\w$])", text) for word in words)


def _not_understood(text: str, context: Context, why: str, ask_why: bool = False) -> Plan:
    for table in context.tables.values():
        if (table.has_cold_rows or not table.in_place) and _occurs(table, text, context):
            message = (
                f"This statement may concern the tiered table {table.name}, and hybridproxy cannot "
                f"tell what it does, because {why}. Write it more plainly. To read all rows, name "
                f"{table.view}\nNothing was done"
            )
            error = QueryError("NOT_IMPLEMENTED", message)
            return Plan("view", error=error, unparsed=ask_why)
    return Plan("passthrough")
