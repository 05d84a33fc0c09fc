"""The grammar of statements other than queries. A kind that it does not know is an error."""

from __future__ import annotations

from collections.abc import Mapping

from hybridproxy.sql.alter import AlterParser
from hybridproxy.sql.commands import Command
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.statements import data_start
from hybridproxy.sql.tree import Name

# Statements that are known by their first words, since nothing after those changes what they do
# to a table's rows. Queries and INSERT have a grammar of their own.
_BY_FIRST_WORDS = {
    **dict.fromkeys(("SELECT", "WITH", "FROM", "("), "SELECT"),
    **dict.fromkeys(("DESCRIBE", "DESC"), "DESCRIBE"),
    **dict.fromkeys(("BEGIN", "START TRANSACTION", "COMMIT", "ROLLBACK"), "TRANSACTION"),
    **{word: word for word in ("EXPLAIN", "SHOW", "EXISTS", "CHECK", "KILL", "USE")},
    **{word: word for word in ("SET", "GRANT", "REVOKE", "MOVE", "SYSTEM", "COPY")},
}
# What CREATE, ALTER and DROP take besides databases and what lies in them.
_ENTITIES = (
    *("USER", "ROLE", "QUOTA", "ROW POLICY", "POLICY", "MASKING POLICY", "SETTINGS PROFILE"),
    *("PROFILE", "TOKEN", "FUNCTION", "WORKLOAD", "RESOURCE", "NAMED COLLECTION", "HANDLER"),
    "HYPOTHETICAL",
)
_SYNONYMS = {"POLICY": "ROW POLICY", "PROFILE": "SETTINGS PROFILE"}


def parse_commands(text: str, params: Mapping[str, str] | None = None) -> list[Command]:
    """Read a whole statement. Raises SqlError."""
    parser = _StatementParser(text, 0, params)
    commands = parser.statement()
    while not parser.finished and parser.accept("PARALLEL", "WITH"):
        commands += parser.statement()
        for command in commands:
            command.is_parallel = True
    parser.expect_end()
    return commands


def parse_mutation(text: str) -> list[Command]:
    """Read a `command` of system.mutations. Raises SqlError."""
    parser = _StatementParser(text)
    commands = parser.alter_commands()
    parser.expect_end()
    return commands


class _StatementParser(AlterParser):
    finished = False  # the rest of the text holds no further statement, and was not read
    _on_cluster = ""

    def expect_end(self) -> None:
        if self.finished:
            return
        while self.accept(";"):
            pass
        if self.token.kind != "end":
            raise self.unexpected()

    def statement(self) -> list[Command]:
        start, self._on_cluster = self.token.start, ""
        run_as = ""
        if self.accept("EXECUTE", "AS"):
            run_as = unquote(self.take().text)
            if self.token.kind == "end" or self.at(";"):
                return [Command("EXECUTE AS", start, self.end)]
        commands = self._commands()
        settings = {} if self.finished else self._output_clauses()
        for command in commands:
            if not command.end:
                command.start = start
                command.end = len(self.text) if self.finished else self.end
            command.cluster = self._on_cluster
            command.settings = settings
            command.run_as = run_as
        return commands

    def _commands(self) -> list[Command]:
        if self.at("INSERT"):
            return [self._insert()]
        for words, kind in _BY_FIRST_WORDS.items():
            if self.at(*words.split()):
                self._skip_statement()
                return [Command(kind)]
        rules = {
            "ALTER": self._alter,
            "DELETE": self._delete,
            "UPDATE": self._update,
            "OPTIMIZE": self._optimize,
            **dict.fromkeys(("CREATE", "REPLACE", "ATTACH"), self._create),
            **dict.fromkeys(("DROP", "DETACH", "TRUNCATE", "UNDROP"), self._drop),
            **dict.fromkeys(("RENAME", "EXCHANGE"), self._rename),
            **dict.fromkeys(("BACKUP", "RESTORE", "SNAPSHOT"), self._backup),
        }
        if self.token.key not in rules:
            raise self.unexpected()
        verb = self.take().key
        return rules[verb](verb)

    def _insert(self) -> Command:
        start = self.token.start
        length = data_start(self.text[start:], self.params)
        self.expect("INSERT", "INTO")
        self.accept("TABLE")
        command = Command("INSERT", table=None if self.at("FUNCTION") else self.name())
        self._skip_statement(None if length is None else start + length)
        return command

    def _skip_statement(self, data_at: int | None = None) -> None:
        """Pass over the rest of a statement, but not over another that runs beside it."""
        start = self.token.start
        rest = self.text[start:data_at]
        if "PARALLEL" not in rest.upper():
            self.finished = True
            return
        while self.token.kind != "end" and not self.at("PARALLEL", "WITH"):
            if data_at is not None and self.token.end >= data_at:
                self.finished = True
                return
            self.take()

    def _output_clauses(self) -> dict[str, str]:
        settings: dict[str, str] = {}
        while True:
            if self.accept("FORMAT"):
                self.identifier()
            elif self.accept("SETTINGS"):
                settings |= self.settings()
            elif not self.accept_any("SYNC", "ASYNC") and not self.accept("NO", "DELAY"):
                return settings

    def _cluster(self) -> None:
        if self.accept("ON", "CLUSTER"):
            name = self._operand()
            written = self.text[name.start : name.end]
            self._on_cluster = name.parts[0] if isinstance(name, Name) else unquote(written)

    def _entity(self, verb: str) -> list[Command]:
        for words in _ENTITIES:
            if self.at(*words.split()):
                body_at = self.token.start
                self._skip_statement()
                return [Command(f"{verb} {_SYNONYMS.get(words, words)}", body_at=body_at)]
        raise self.unexpected()

    def _alter(self, verb: str) -> list[Command]:
        if self.accept("DATABASE"):
            command = Command("ALTER DATABASE", databases=[self.identifier()])
            self._skip_statement()
            return [command]
        if self.at("TEMPORARY", "TABLE"):
            self._skip_statement()
            return [Command("ALTER TEMPORARY TABLE")]
        if not self.accept("TABLE"):
            return self._entity(verb)
        table = self.name()
        self._cluster()
        commands = self.alter_commands()
        for command in commands:
            command.table = table
        return commands

    def _delete(self, verb: str) -> list[Command]:
        self.expect("FROM")
        command = Command(verb, table=self.name())
        self._cluster()
        self.rows_of_mutation(command)
        return [command]

    def _update(self, verb: str) -> list[Command]:
        command = Command(verb, table=self.name())
        self._cluster()
        self.expect("SET")
        command.assignments = self.separated(self.assignment)
        self.rows_of_mutation(command)
        return [command]

    def _optimize(self, verb: str) -> list[Command]:
        self.expect("TABLE")
        command = Command(verb, table=self.name())
        self._cluster()
        if self.accept("PARTITION"):
            command.partitions = [self.partition()]
        if self.accept("DRY", "RUN"):
            self._skip_statement()
            return [command]
        self.accept_any("FINAL", "FORCE")
        if self.accept("DEDUPLICATE"):
            command.kind = "OPTIMIZE DEDUPLICATE"
        elif self.accept("CLEANUP"):
            command.kind = "OPTIMIZE CLEANUP"
        self.accept("CLEANUP")
        if self.accept("BY"):
            self.separated(self.expression)
            self.accept("CLEANUP")
        return [command]

    def _create(self, verb: str) -> list[Command]:
        replaces = self.accept("OR", "REPLACE") or verb == "REPLACE"
        verb = "CREATE" if verb == "REPLACE" else verb
        if self.accept("DATABASE"):
            self.accept("IF", "NOT", "EXISTS")
            command = Command(f"{verb} DATABASE", databases=[self.identifier()])
            self._skip_statement()
            return [command]
        if self.at("INDEX") or self.at("UNIQUE", "INDEX"):
            return self._index("ALTER ADD INDEX")
        temporary = self.accept("TEMPORARY")
        if self.at("DEFINER") or self.at("SQL", "SECURITY"):
            self.skip_until("MATERIALIZED", "VIEW")
        materialized = self.accept_any("MATERIALIZED", "LIVE", "WINDOW")
        what = self.accept_any("TABLE", "VIEW", "DICTIONARY")
        if not what:
            return self._entity(verb)
        self.accept("IF", "NOT", "EXISTS")
        name = self.name()
        what = "MATERIALIZED VIEW" if materialized else what
        command = Command(f"{verb} {what}", table=None if temporary else name, body_at=self.end)
        self._definition(command)
        if replaces and not temporary:
            return [Command("REPLACE TABLE", table=name), command]
        return [command]

    def _index(self, kind: str) -> list[Command]:
        self.skip_until("ON")
        self.expect("ON")
        command = Command(kind, table=self.name())
        self._cluster()
        self._skip_statement()
        return [command]

    def _definition(self, command: Command) -> None:
        """Find the clauses that say where a new object's rows come from, and where they go."""
        words: set[str] = set()
        while self.token.kind != "end" and not self.at(";") and not self.at("PARALLEL", "WITH"):
            if self.at("ON", "CLUSTER"):
                self._cluster()
            elif self.at("("):
                self.skip_parentheses()
            elif self.accept("ENGINE"):
                self.accept("=")
                command.engine = self.identifier()
            elif "VIEW" in command.kind and not command.engine and self.accept("TO"):
                command.other = self.name()
            elif self.accept("AS"):
                if self._after_as(command, words):
                    break
            else:
                words.add(self.take().key)
        if command.kind.endswith("MATERIALIZED VIEW"):
            if "REFRESH" in words:
                command.kind += " REFRESH APPEND" if "APPEND" in words else " REFRESH"
            elif "POPULATE" in words:
                command.kind += " POPULATE"

    def _after_as(self, command: Command, words: set[str]) -> bool:
        """Tell whether a query follows, which ends the definition."""
        if self.at_query() or self.at("("):
            command.query_at = self.token.start
            if command.kind == "CREATE TABLE":
                command.kind += " EMPTY AS SELECT" if "EMPTY" in words else " AS SELECT"
            self._skip_statement()
            return True
        if command.kind == "CREATE TABLE":
            source = self.name()
            if not self.at("("):  # else it is a table function
                command.other = source
                command.kind += " CLONE AS" if "CLONE" in words else " AS"
        return False

    def _drop(self, verb: str) -> list[Command]:
        if self.at("ALL", "TABLES") or self.at("TABLES"):
            return self._drop_tables_of_database(verb)
        if self.accept("DATABASE"):
            self.accept("IF", "EXISTS")
            self.accept("IF", "EMPTY")
            commands = [Command(f"{verb} DATABASE", databases=[self.identifier()])]
        elif verb == "DROP" and self.at("INDEX"):
            return self._index("ALTER DROP INDEX")
        elif self.at("TEMPORARY"):
            self._skip_statement()
            return [Command("DROP TEMPORARY TABLE")]
        elif self.accept_any("TABLE", "VIEW", "DICTIONARY") or verb == "TRUNCATE":
            self.accept("IF", "EXISTS")
            self.accept("IF", "EMPTY")
            commands = [Command(f"{verb} TABLE", table=name) for name in self.separated(self.name)]
        else:
            return self._entity(verb)
        if self.accept("UUID"):
            self._operand()
        self._cluster()
        self.accept("PERMANENTLY")
        return commands

    def _drop_tables_of_database(self, verb: str) -> list[Command]:
        self.accept("ALL")
        self.expect("TABLES", "FROM")
        self.accept("IF", "EXISTS")
        command = Command(f"{verb} ALL TABLES", databases=[self.identifier()])
        negation = "NOT " if self.accept("NOT") else ""
        if operator := self.accept_any("LIKE", "ILIKE"):
            command.like = (negation + operator, unquote(self.take().text))
        self._cluster()
        return [command]

    def _rename(self, verb: str) -> list[Command]:
        commands = []
        if self.accept("DATABASE"):
            self.accept("IF", "EXISTS")
            old = self.identifier()
            self.expect("TO")
            commands.append(Command("RENAME DATABASE", databases=[old, self.identifier()]))
        else:
            self.accept_any("TABLE", "TABLES", "DICTIONARY", "DICTIONARIES")
            while not commands or self.accept(","):
                self.accept("IF", "EXISTS")
                table = self.name()
                self.expect("TO" if verb == "RENAME" else "AND")
                kind = "RENAME TABLE" if verb == "RENAME" else "EXCHANGE TABLES"
                commands.append(Command(kind, table=table, other=self.name()))
        self._cluster()
        return commands

    def _backup(self, verb: str) -> list[Command]:
        commands = self.separated(lambda: self._backup_element(verb))
        self._cluster()
        self.expect("FROM" if verb == "RESTORE" else "TO")
        self.identifier()
        if self.at("("):
            self.skip_parentheses()
        return commands

    def _backup_element(self, verb: str) -> Command:
        """Of a RESTORE, `table` and `databases` are what it writes to."""
        if self.accept("ALL"):
            command = Command(f"{verb} ALL")
        elif self.accept("DATABASE"):
            command = Command(f"{verb} DATABASE", databases=[self.identifier()])
            if self.accept("AS"):
                renamed = self.identifier()
                if verb == "RESTORE":
                    command.databases = [renamed]
        else:
            temporary = self.accept("TEMPORARY")
            if not self.accept_any("TABLE", "VIEW", "DICTIONARY"):
                raise self.unexpected()
            command = Command(f"{verb} TABLE", table=self.name())
            if self.accept("AS"):
                renamed_table = self.name()
                if verb == "RESTORE":
                    command.table = renamed_table
            if temporary:
                command.table = None
            if self.accept_any("PARTITION", "PARTITIONS"):
                command.partitions = [self.partition()]
                while self._accept_comma_in_element():
                    command.partitions.append(self.partition())
        self._exceptions(command)
        return command

    def _exceptions(self, command: Command) -> None:
        while self.accept("EXCEPT"):
            self.accept("DATA", "FROM")
            what = self.accept_any("TABLE", "TABLES", "DATABASE", "DATABASES")
            if not what:
                raise self.unexpected()
            names: list[Name] = [self.name()]
            while self._accept_comma_in_element():
                names.append(self.name())
            if what.startswith("TABLE"):
                command.except_tables += names
            else:
                command.except_databases += [name.parts[0] for name in names]

    def _accept_comma_in_element(self) -> bool:
        elements = ("TABLE", "VIEW", "DICTIONARY", "TEMPORARY", "DATABASE", "ALL")
        return self.at(",") and self.peek().key not in elements and self.accept(",")
