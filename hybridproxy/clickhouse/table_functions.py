"""A table function as a source. It is kept as a table, which accounts with only SELECT can read,
and whose secrets ClickHouse masks."""

from __future__ import annotations

import functools
import hashlib
import re
from dataclasses import dataclass, field

from hybridproxy.config.fragments import parse_table_name
from hybridproxy.model import TableName
from hybridproxy.sql.lexer import tokens_of, unquote
from hybridproxy.sql.types import split_arguments

_REMOTE = ("cluster", "clusterAllReplicas", "remote", "remoteSecure")
_STRUCTURE = re.compile(r"'\s*(?:\w+|`[^`]+`)\s+[A-Z]\w+.*'|structure\s*=.*", re.DOTALL)


@dataclass(frozen=True)
class TableFunction:
    """A table function or a table engine, with its arguments as written."""

    name: str
    arguments: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> TableFunction:
        tokens = tokens_of(text)
        if tokens[1:] and tokens[1].kind == "list":
            return cls(tokens[0].text, (tokens[1].text[1:-1],))
        depth, end = 0, 1
        for end, token in enumerate(tokens[1:], 1):  # noqa: B007
            depth += (token.key == "(") - (token.key == ")")
            if not depth:
                break
        items = split_arguments(tokens[2:end])
        return cls(tokens[0].text, tuple(text[item[0].start : item[-1].end] for item in items))

    @property
    def sql(self) -> str:
        return f"{self.name}({', '.join(self.arguments)})"

    @property
    def cluster(self) -> str:
        """Of a function such as s3Cluster: the cluster that shares the reading."""
        return unquote(self.arguments[0]) if self.name.endswith("Cluster") else ""

    @property
    def local(self) -> TableFunction:
        """Without its cluster. ClickHouse cannot keep a -Cluster function as a table."""
        return (
            TableFunction(self.name.removesuffix("Cluster"), self.arguments[1:])
            if self.cluster
            else self
        )

    def definition(self, columns: str, clustered: bool) -> str:
        """What follows the name in CREATE TABLE."""
        call = self.local
        # An engine sees each new commit and can be read by a cluster. `AS function()` does neither.
        if call.name.startswith("iceberg"):
            pin = next((i for i, a in enumerate(call.arguments) if _is_settings(a)), None)
            engine = TableFunction(f"I{call.name[1:]}", call.arguments[:pin])
            return f"ENGINE = {engine.sql} {', '.join(call.arguments[pin:]) if pin else ''}"
        if call.name == "s3" and clustered:
            arguments = tuple(a for a in call.arguments if not _STRUCTURE.fullmatch(a))
            return f"({columns}) ENGINE = {TableFunction('S3', arguments).sql}"
        return f"({columns}) AS {call.sql}"

    def remote_table(self) -> tuple[TableName, TableFunction] | None:
        """The table that Distributed, cluster() or remote() reads, and its servers' catalogue."""
        if self.name not in (*_REMOTE, "Distributed") or len(self.arguments) < 2:
            return None
        first, *names = self.arguments
        table, used = parse_table_name(unquote(names[0]) if names[0][0] == "'" else names[0]), 1
        if table is None and len(names) > 1:
            table, used = TableName(unquote(names[0]), unquote(names[1])), 2
        if table is None:
            return None
        if not self.name.startswith("remote"):
            return table, TableFunction("cluster", (first, "system.tables"))
        account = [name for name in names[used:] if name.startswith("'")]
        return table, TableFunction(self.name, (first, "system.tables", *account))

    def scrub(self, message: str) -> str:
        """Any argument after the first may be a secret."""
        for argument in self.local.arguments[1:]:
            for token in tokens_of(argument):
                if token.kind == "string" and len(token.text) > 6:
                    message = message.replace(unquote(token.text), "[HIDDEN]")
        return message


def _is_settings(argument: str) -> bool:
    return argument.upper().startswith("SETTINGS ")


@functools.lru_cache(256)
def fingerprint(call: TableFunction, table: TableName) -> str:
    """Slow on purpose: it is published, and the text may hold a password."""
    salt = f"hybridproxy {table}".encode()
    return hashlib.pbkdf2_hmac("sha256", call.sql.encode(), salt, 50_000).hex()[:16]
