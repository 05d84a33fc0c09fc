"""Give each command of a statement its verdict, from the table in statements/verdicts.py."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybridproxy.errors import command_line
from hybridproxy.model import HybridTable, TableName
from hybridproxy.planner.changes.cold_rows import ColdRows
from hybridproxy.planner.changes.columns import ColumnChange
from hybridproxy.planner.changes.draft import Draft, zone_of
from hybridproxy.planner.changes.refusals import (
    RefusedError,
    cold_rows,
    filled_in,
    move_back,
    refusal,
    stop_tiering,
)
from hybridproxy.planner.changes.subqueries import restatement
from hybridproxy.planner.context import Context
from hybridproxy.planner.in_place import refuse_inner_queries
from hybridproxy.planner.plan import Check, Plan, QueryError
from hybridproxy.planner.probes import Probes
from hybridproxy.sql.commands import Command
from hybridproxy.sql.ddl import parse_commands
from hybridproxy.sql.lexer import SqlError, unquote
from hybridproxy.sql.splice import Edit, Edits
from hybridproxy.sql.statements import without_data
from hybridproxy.sql.tree import Name
from hybridproxy.statements.effects import effect_of, is_subject, resolved
from hybridproxy.statements.marks import ACCOUNTED
from hybridproxy.statements.portable import name_edits, parameter_edits
from hybridproxy.statements.verdicts import RULES, Reach, Rule, Verdict
from hybridproxy.statements.ways import OF_OTHER, OF_SUBJECT, Handling, Way

_ON_DATABASES = re.compile(r"(?i)\b(DATABASE|TABLES|BACKUP|RESTORE)\b")
# These look for a temporary table of the name first.
_SEE_TEMPORARY_TABLES = ("ALTER", "DELETE", "UPDATE", "DROP", "TRUNCATE", "OPTIMIZE", "INSERT")
# ClickHouse refuses these where the name is taken.
_NEED_A_FREE_NAME = ("CREATE", "ATTACH", "UNDROP")
# Sent to a hybrid name of its own, these go on to its hot table.
_SENT_ON = ("ALTER", "DELETE", "UPDATE", "TRUNCATE TABLE", "OPTIMIZE")
_ASYNC_BY_DEFAULT = ("ALTER DELETE", "ALTER UPDATE", "ALTER MATERIALIZE")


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
    judge = _Judge(text, commands, context, probes)
    try:
        judge.consider_all()
        changes = tuple(filter(None, (draft.change() for draft in judge.drafts.values())))
        pieces = restatement(text, commands, context, probes)
    except RefusedError as refused:
        return Plan("view", error=refused.error, bare_names=bare, guarded=tuple(judge.guarded))
    if not pieces and (refused_read := refuse_inner_queries(text[:query_at], commands, context)):
        return refused_read
    return Plan(
        "passthrough",
        str(judge.edits.splice()) if judge.edits else None,
        checks=tuple(judge.checks),
        changes=changes,
        is_async=all(_is_async(command, context) for command in commands),
        restatement=pieces,
        new_columns=tuple(judge.new_columns),
        converts=any(each.column and each.kind != "ALTER ADD COLUMN" for each in commands),
        only_rows=all(
            RULES[each.kind].reach in (Reach.DELETES, Reach.REWRITES) for each in commands
        ),
        guarded=tuple(judge.guarded),
        bare_names=bare if judge.guarded or judge.edits else frozenset(),
    )


class _Role(NamedTuple):
    """In which a command names a tiered table."""

    reach: Reach
    handling: Handling
    name: TableName  # of the table that ClickHouse will get it for
    is_own_name: bool  # the command has the hybrid table's name, and not that of a table behind it


class _Judge:
    def __init__(
        self, text: str, commands: Sequence[Command], context: Context, probes: Probes
    ) -> None:
        self._text, self._commands, self._context, self._probes = text, commands, context, probes
        self.checks: list[Check] = []
        self.edits = Edits(text)
        self.drafts: dict[TableName, Draft] = {}
        self.guarded: dict[TableName, None] = {}
        self.new_columns: dict[TableName, None] = {}
        self._portable = text

    def consider_all(self) -> None:
        """Raises RefusedError."""
        for command, portable in zip(self._commands, self._make_portable(), strict=True):
            rule = RULES[command.kind]
            is_of_schemas = command.settings.get("structure_only", "0").lower() in ("1", "true")
            if command.kind.startswith("BACKUP") and is_of_schemas:
                continue
            for table in self._context.tables.values():
                self._consider(command, portable, rule, table)

    def _consider(
        self, command: Command, portable: Command, rule: Rule, table: HybridTable
    ) -> None:
        self._spare_published(command, table)
        for role in self._roles(command, rule, table):
            self.guarded[table.name] = None
            if table.has_cold_rows:
                self._see_to_cold_rows(portable, role, table)
                self._mark(command, table)
        if rule.verdict is Verdict.REFUSED and _occurs(table, self._text, self._context):
            why = f"it would not work on the {cold_rows(table)}"
            raise RefusedError(refusal(command, why, rule.instead))

    def _make_portable(self) -> Sequence[Command]:
        """The same commands, over a text that means the same to a mover."""
        edits: list[Edit] = []
        for command in self._commands:
            edits += parameter_edits(self._text, command, self._context.params)
            for table in self._context.tables.values():
                edits += self._name_edits(command, table)
        if not edits:
            return self._commands
        self._portable = str(Edits(self._text).splice(also=edits))
        try:
            return parse_commands(self._portable, self._context.params)
        except SqlError as error:
            why = f"with its parameters written in, it has {error}"
            raise RefusedError(refusal(self._commands[0], why, "Write it more plainly")) from None

    def _name_edits(self, command: Command, table: HybridTable) -> list[Edit]:
        """As in ClickHouse, a bare name in a mutation is of the table's own database."""
        for name in self._storing(table):
            if self._names(command, command.table, name):
                database = self._database(command, name) if command.cluster else name.database
                columns = {part for c in table.columns for part in (c.name, c.name.split(".")[0])}
                return name_edits(command, name, columns, database)
        return []

    def _mark(self, command: Command, table: HybridTable) -> None:
        """So that the witnesses know the mutation, and it reads the tables that the lake's does."""
        for start, end, name in self._name_edits(command, table):
            self.edits.replace(start, end, name)
        if where := command.where:
            written = self.edits.splice(where.start, where.end)
            if not str(written).endswith(ACCOUNTED):
                self.edits.replace(where.start, where.end, f"({written}) AND {ACCOUNTED}")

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

    def _is_certain(self, command: Command) -> bool:
        """Whether it is known which tables it names, as whom it runs, and that it runs alone."""
        names = [name for name in (command.table, command.other) if name]
        is_database_known = self._context.database and "database" not in command.settings
        is_resolved = is_database_known or all(len(name.parts) > 1 for name in names)
        return bool(is_resolved and not command.run_as and not command.is_parallel)

    def _spare_published(self, command: Command, table: HybridTable) -> None:
        """Our own objects hold no rows of their own, and only hybridproxy may change them."""
        for name in _published(table):
            as_subject = self._names(command, command.table, name)
            if as_subject and command.kind == "INSERT" and name == table.name:
                continue  # it is sent on to the first segment
            changes = as_subject and not command.kind.startswith(_NEED_A_FREE_NAME)
            uses = self._names(command, command.other, name) and command.kind != "CREATE TABLE AS"
            if not changes and not uses:
                continue
            if name != table.name or not table.takes_statements or not self._is_certain(command):
                raise RefusedError(_refusal_of_published(command, name, table))
            if command.kind.startswith(_SENT_ON):
                self._send_on(command, table)
            elif changes or command.kind != "CREATE TABLE CLONE AS":  # which the planner sends on
                raise RefusedError(_refusal_of_published(command, name, table))

    def _send_on(self, command: Command, table: HybridTable) -> None:
        for name in (command.table, command.other):
            if name and self._names(command, name, table.name):
                self.edits.replace(name.start, name.end, table.hot_tables[0].sql)
        for start, end, written in self._name_edits(command, table):
            self.edits.replace(start, end, written)

    def _roles(self, command: Command, rule: Rule, table: HybridTable) -> Iterator[_Role]:
        for name in self._storing(table):
            if command.table:
                is_meant = self._names(command, command.table, name)
            else:
                is_meant = is_subject(command, name, self._database(command, name))
            is_own_name = name == table.name
            receiver = table.hot_tables[0] if is_own_name and table.hot_tables else name
            for is_named, reach, handlings in (
                (is_meant, rule.reach, OF_SUBJECT),
                (self._names(command, command.other, name), rule.other, OF_OTHER),
            ):
                # A hot table that has a name of its own promises no more than its own rows.
                is_apart = bool(command.table) and not table.in_place and not is_own_name
                if reach is Reach.NOTHING or (is_apart and reach in (Reach.COPIES, Reach.ATTACHES)):
                    continue
                if is_named:
                    handling = handlings.get(command.kind, Handling())
                    yield _Role(reach, handling, receiver, is_own_name)

    def _storing(self, table: HybridTable) -> list[TableName]:
        """The names under which a command reaches its hot rows."""
        names = {*table.hot_tables, table.name}
        for name, dependent in self._context.dependents.items():
            if dependent.table == table.name and dependent.kind.endswith("Alias table"):
                names.add(name)
        return sorted(names)

    def _see_to_cold_rows(self, command: Command, role: _Role, table: HybridTable) -> None:
        cold = ColdRows(table, self._context, self._probes, command.settings)
        obstacle = self._obstacle(command, role, table)
        if role.reach is Reach.COLUMN:
            work = ColumnChange(self._portable, command, cold, self._context.functions).work()
            if work.needs_record and obstacle:
                raise RefusedError(refusal(command, f"it concerns {cold_rows(table)}", obstacle))
            self.checks += work.checks
            self._draft(command, cold).add_column(command, role.handling, role.name, work)
            if table.takes_statements:
                self.new_columns[table.name] = None
        elif role.reach is Reach.EXPIRY:
            if any(each.changes_rows for each in command.ttl):
                why = f"a TTL does not reach the {cold_rows(table)}"
                error = refusal(command, why, RULES[command.kind].instead)
                self.checks += cold.unless_there_are_none(error)
        elif role.reach is Reach.TABLE:
            if obstacle:
                why = f"it would leave behind the {cold_rows(table)}"
                raise RefusedError(refusal(command, why, obstacle))
            self._draft(command, cold).add_parting(command, role.handling, self._new_names(table))
        elif not obstacle:
            self._draft(command, cold).add_rows(command, role.handling, role.name)
        elif role.reach is not Reach.ATTACHES:
            self._require_hot_only(command, role.reach, cold, obstacle)

    def _draft(self, command: Command, cold: ColdRows) -> Draft:
        context, name = self._context, cold.table.name
        if name not in self.drafts:
            zone = zone_of(command, context.settings, context.server_timezone)
            self.drafts[name] = Draft(self._portable, cold, context.functions, zone)
        return self.drafts[name]

    def _obstacle(self, command: Command, role: _Role, table: HybridTable) -> str:
        """Empty if the command can be carried out on cold rows. Otherwise, what to do instead."""
        way, instead = role.handling.way, filled_in(RULES[command.kind].instead, table)
        narrow = f"Narrow it to rows with {table.segments[0].where}, or {move_back(table)}"
        otherwise = instead or (stop_tiering(table) if role.reach is Reach.TABLE else narrow)
        if way is Way.REFUSED or not table.takes_statements:
            return otherwise
        if not self._is_certain(command):
            return "Send it by itself, as your own account, and with the table's database"
        settings = {**self._context.settings, **command.settings}
        if command.cluster and "never_throw" in settings.get("distributed_ddl_output_mode", ""):
            return "Send it with a distributed_ddl_output_mode that reports errors"
        storing = table.hot_tables[-1]
        if way is Way.PART:
            return "" if role.name == storing == table.name else otherwise
        if role.reach is Reach.COLUMN:
            return ""
        if role.name != storing:
            return f"Send it to {storing}, ON CLUSTER if it has shards"
        is_the_only_way = len(table.hot_tables) > 1
        if Way.DROP in way and not (role.is_own_name or is_the_only_way):  # or only to free disk?
            return f"If it is meant for the cold rows too, send it to {table.name}"
        return ""

    def _new_names(self, table: HybridTable) -> list[TableName]:
        """Those that a RENAME or an EXCHANGE may give it."""
        name = table.name
        for command in self._commands:
            if command.table and command.other and command.kind.startswith(("RENAME", "EXCHANGE")):
                one, other = (
                    resolved(n, self._context.database) for n in (command.table, command.other)
                )
                if name == one:
                    name = other
                elif name == other and command.kind == "EXCHANGE TABLES":
                    name = one
        return [] if name == table.name else [name]

    def _require_hot_only(
        self, command: Command, reach: Reach, cold: ColdRows, instead: str
    ) -> None:
        table, nature_of = cold.table, self._context.functions.nature
        partition_key = table.segments[0].partition_key
        predicate = effect_of(self._portable, command, reach, partition_key, nature_of).steady
        if not cold.may_meet(predicate):
            return
        doubt = cold.hidden_by
        if command.run_as:
            doubt = "it runs as another account"
        elif table.is_changing:
            doubt = "an earlier statement is still changing them"
        if doubt:
            why = f"it may reach {cold_rows(table)}, and {doubt}"
            raise RefusedError(refusal(command, why, instead))
        error = refusal(command, f"it concerns {cold_rows(table)}", instead)
        self.checks += cold.checks(predicate, error)


def _is_async(command: Command, context: Context) -> bool:
    """Whether ClickHouse answers the command without waiting for its mutation."""
    settings = {**context.settings, **{n: unquote(v) for n, v in command.settings.items()}}
    if command.kind == "DELETE":
        return settings.get("lightweight_deletes_sync") == "0"
    if command.kind.startswith(_ASYNC_BY_DEFAULT):
        return settings.get("mutations_sync", "0") == "0"
    return command.column is not None and settings.get("alter_sync") == "0"


def _refusal_of_published(command: Command, name: TableName, table: HybridTable) -> QueryError:
    rule, first = RULES[command.kind], table.segments[0]
    hot = table.hot_tables[-1] if table.hot_tables else first.source or first.relation
    what = "is a hybrid table" if name == table.name else f"belongs to {table.name}"
    why = f"{name} {what}, which hybridproxy publishes"
    if Reach.COPIES in (rule.reach, rule.other):
        instead = filled_in(rule.instead, table)
    elif rule.reach is Reach.TABLE:
        instead = stop_tiering(table)
    elif rule.reach is Reach.DELETES and not table.takes_statements:
        instead = f"To delete rows, see: {command_line('delete', table.name, '--help')}"
    else:
        instead = f"Send it to {hot}, whose columns and rows {table.view} follows"
    return refusal(command, why, instead)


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
