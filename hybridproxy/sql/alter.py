"""The grammar of ALTER TABLE's commands, which is also how system.mutations writes them."""

from __future__ import annotations

from hybridproxy.sql.commands import ColumnDeclaration, Command, Partition, TtlRule
from hybridproxy.sql.parser import QueryParser
from hybridproxy.sql.tree import Name, Node

_OF_A_PARTITION = (
    *("DROP PARTITION", "DROP PART", "DROP DETACHED PARTITION", "DROP DETACHED PART"),
    *("DETACH PARTITION", "DETACH PART", "ATTACH PARTITION", "ATTACH PART", "REPLACE PARTITION"),
    *("MOVE PARTITION", "MOVE PART", "FETCH PARTITION", "FETCH PART", "FORGET PARTITION"),
)
_OF_A_NAME = (
    *("DROP COLUMN", "CLEAR COLUMN", "MATERIALIZE COLUMN", "RENAME COLUMN", "COMMENT COLUMN"),
    *("DROP INDEX", "CLEAR INDEX", "MATERIALIZE INDEX", "DROP CONSTRAINT"),
    *("DROP PROJECTION", "CLEAR PROJECTION", "MATERIALIZE PROJECTION"),
)
_OF_ALL_PARTS = ("MATERIALIZE TTL", "REWRITE PARTS", "APPLY DELETED MASK", "APPLY PATCHES")
_OF_STATISTICS = tuple(
    f"{verb} STATISTICS" for verb in ("ADD", "MODIFY", "DROP", "CLEAR", "MATERIALIZE")
)
# What follows these says nothing about rows, so it is passed over as balanced text.
_DECLARATIONS = (
    *("ADD INDEX", "ADD PROJECTION", "MODIFY PROJECTION", "ADD CONSTRAINT", "MODIFY CONSTRAINT"),
    *("MODIFY ORDER BY", "MODIFY SAMPLE BY", "REMOVE SAMPLE BY", "REMOVE TTL", "MODIFY COMMENT"),
    *("MODIFY SQL SECURITY", "MODIFY DEFINER", "MODIFY REFRESH", "UNLOCK SNAPSHOT", "EXECUTE"),
    "UNFREEZE",
)
ALTER_COMMANDS = (
    *_OF_A_PARTITION,
    *_OF_A_NAME,
    *_OF_ALL_PARTS,
    *_OF_STATISTICS,
    *_DECLARATIONS,
    *("ADD COLUMN", "MODIFY COLUMN", "ALTER COLUMN", "DELETE", "UPDATE", "MODIFY TTL", "FREEZE"),
    *("MODIFY SETTING", "RESET SETTING", "MODIFY QUERY"),
)
_DEFAULT_KINDS = ("DEFAULT", "MATERIALIZED", "ALIAS", "EPHEMERAL")
_AFTER_A_COMMAND = (",", ";", "SETTINGS", "FORMAT", "PARALLEL", "INTO")
_AFTER_A_TYPE = (
    *_DEFAULT_KINDS,
    *_AFTER_A_COMMAND,
    *("NULL", "NOT", "COLLATE", "AUTO_INCREMENT", "COMMENT", "CODEC", "STATISTICS", "TTL"),
    *("PRIMARY", "FIRST", "AFTER", "REMOVE", "MODIFY", "RESET", "ADD"),
)


class AlterParser(QueryParser):
    def name(self) -> Name:
        start = self.token.start
        parts = self.dotted()
        return Name(start, self.end, parts)

    def alter_commands(self) -> list[Command]:
        return self.separated(self._enclosed_command)

    def partition(self) -> Partition:
        if self.accept("ALL"):
            return Partition("all")
        if self.accept("ID"):
            return Partition("id", self._operand())
        return Partition("value", self.expression())

    def assignment(self) -> tuple[str, Node]:
        name = ".".join(self.dotted())
        self.expect("=")
        return name, self.expression()

    def rows_of_mutation(self, command: Command) -> None:
        if self.accept("IN", "PARTITION"):
            command.partitions = self.separated(self.partition)
        self.expect("WHERE")
        command.where = self.expression()

    def _enclosed_command(self) -> Command:
        enclosed = self.accept("(")
        start = self.token.start
        words = self._command_words()
        command = Command(f"ALTER {words}", start)
        self._command(words, command)
        command.end = self.end
        if enclosed:
            self.expect(")")
        return command

    def _command_words(self) -> str:
        for words in ALTER_COMMANDS:
            if self.accept(*words.split()):
                return "MODIFY COLUMN" if words == "ALTER COLUMN" else words
        raise self.unexpected()

    def _command(self, words: str, command: Command) -> None:
        if words in _OF_A_PARTITION:
            self._partition_command(words, command)
        elif words in _OF_A_NAME:
            self._named_command(words, command)
        elif words in _OF_ALL_PARTS:
            self._in_partition(command)
        elif words in _DECLARATIONS:
            self._skip_declaration()
        elif words in _OF_STATISTICS:
            self._skip_declaration()
            while self._accept_comma_in_list():
                self._skip_declaration()
        elif words in ("ADD COLUMN", "MODIFY COLUMN"):
            command.column = self._column()
        elif words == "DELETE":
            self.rows_of_mutation(command)
        elif words == "UPDATE":
            command.assignments = self.separated(self.assignment)
            self.rows_of_mutation(command)
        elif words == "MODIFY TTL":
            command.ttl = [self._ttl_rule()]
            while self._accept_comma_in_list():
                command.ttl.append(self._ttl_rule())
        elif words == "FREEZE":
            if self.accept("PARTITION"):
                command.partitions = [self.partition()]
            if self.accept("WITH", "NAME"):
                self._operand()
        elif words == "MODIFY QUERY":
            command.query_at = self.token.start
            self.query()
        else:
            self._skip_settings()

    def _accept_comma_in_list(self) -> bool:
        """Take a comma, unless the next command follows it."""
        if not self.at(","):
            return False
        distance = 2 if self.peek().key == "(" else 1
        following = " ".join(self.peek(distance + step).key for step in range(3)) + " "
        if any(following.startswith(f"{words} ") for words in ALTER_COMMANDS):
            return False
        return self.accept(",")

    def _skip_declaration(self) -> None:
        self.skip_until(",", ";", "SETTINGS", "PARALLEL")

    def _in_partition(self, command: Command) -> None:
        if self.accept("IN", "PARTITION"):
            command.partitions = [self.partition()]

    def _partition_command(self, words: str, command: Command) -> None:
        if words.endswith("PART"):
            command.partitions = [Partition("part", self._operand())]
        else:
            command.partitions = [self.partition()]
        if words == "REPLACE PARTITION":
            self.expect("FROM")
            command.other = self.name()
        elif words == "ATTACH PARTITION" and self.accept("FROM"):
            command.kind += " FROM"
            command.other = self.name()
        elif words.startswith(("FETCH", "ATTACH")) and self.accept("FROM"):
            self._operand()
        elif words.startswith("MOVE"):
            self.expect("TO")
            if self.accept("TABLE"):
                command.kind += " TO TABLE"
                command.other = self.name()
            elif self.accept("SHARD"):
                command.kind += " TO SHARD"
                self._operand()
            elif self.accept_any("DISK", "VOLUME"):
                self._operand()
            else:
                raise self.unexpected()

    def _named_command(self, words: str, command: Command) -> None:
        self.accept("IF", "EXISTS")
        name = ".".join(self.dotted())
        if words.endswith("COLUMN"):
            command.column = ColumnDeclaration(name)
        if words == "RENAME COLUMN":
            self.expect("TO")
            command.column = ColumnDeclaration(name, new_name=".".join(self.dotted()))
        elif words == "COMMENT COLUMN":
            self._operand()
        else:
            self._in_partition(command)
        if words.endswith("COLUMN") and command.partitions:
            command.kind += " IN PARTITION"

    def _column(self) -> ColumnDeclaration:
        self.accept("IF", "EXISTS")
        self.accept("IF", "NOT", "EXISTS")
        column = ColumnDeclaration(".".join(self.dotted()))
        self.accept("TYPE")
        column.type = self.skip_until(*_AFTER_A_TYPE)
        while self._column_property(column):
            pass
        return column

    def _column_property(self, column: ColumnDeclaration) -> bool:
        if self.accept("NULL"):
            column.type = f"Nullable({column.type})"
        elif kind := self.accept_any(*_DEFAULT_KINDS):
            column.default_kind = kind
            is_bare = self.token.kind == "end" or self.token.key in (*_AFTER_A_TYPE, ")")
            if kind != "EPHEMERAL" or not is_bare:
                column.default = self.expression()
        elif self.accept("TTL"):
            column.ttl = self.expression()
        elif self.accept("REMOVE"):
            column.removes = self.take().key
        elif self.accept_any("COMMENT", "COLLATE"):
            self.take()
        elif self.accept("AFTER"):
            self.dotted()
        elif self.accept_any("CODEC", "STATISTICS") or self.accept("ADD", "ENUM", "VALUES"):
            self.skip_parentheses()
        elif self.at("SETTINGS", "("):
            self.take()
            self.skip_parentheses()
        elif self.accept("MODIFY", "SETTING") or self.accept("RESET", "SETTING"):
            self._skip_settings()
        else:
            return self.accept("NOT", "NULL") or self.accept("FIRST")
        return True

    def _skip_settings(self) -> None:
        while True:
            self.identifier()
            if self.accept("="):
                self.skip_until(*_AFTER_A_COMMAND)
            if not self._accept_comma_in_list():
                return

    def _ttl_rule(self) -> TtlRule:
        rule = TtlRule(self.expression())
        if self.accept("TO", "DISK") or self.accept("TO", "VOLUME"):
            rule.action = "MOVE"
            self.accept("IF", "EXISTS")
            self._operand()
        elif self.accept("RECOMPRESS", "CODEC"):
            rule.action = "RECOMPRESS"
            self.skip_parentheses()
        elif self.accept("GROUP", "BY"):
            rule.action = "GROUP BY"
            self._skip_declaration()
            while self._accept_comma_in_list():  # further rules cannot make it change more
                self._skip_declaration()
        else:
            self.accept("DELETE")
            if self.accept("WHERE"):
                rule.where = self.expression()
        return rule
