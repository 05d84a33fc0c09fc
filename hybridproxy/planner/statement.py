"""Tell what kind of statement a text is, from its first words alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hybridproxy.sql.lexer import SqlError
from hybridproxy.sql.parser import QueryParser

_CHANGES = (
    "ALTER",
    "DELETE",
    "UPDATE",
    "DROP",
    "TRUNCATE",
    "OPTIMIZE",
    "DETACH",
    "RENAME",
    "EXCHANGE",
)


@dataclass(frozen=True)
class Target:
    parts: tuple[str, ...]
    start: int
    end: int


@dataclass
class Statement:
    verb: str
    query_at: int | None = None  # where a query starts that runs to the end
    table: Target | None = None  # inserted into, or copied from: a real table must stand there
    changed: list[Target] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def returns_rows(self) -> bool:
        return self.verb == "SELECT"

    @property
    def reads(self) -> bool:
        return self.verb in ("SELECT", "EXPLAIN", "DESCRIBE")


def read_statement(text: str, params: Mapping[str, str]) -> Statement:
    """Never raises: what it cannot read is left unset."""
    statement = Statement("")
    try:
        _read(QueryParser(text, 0, params), statement)
    except SqlError:
        statement.query_at = 0 if statement.verb == "SELECT" else None
    return statement


def _read(parser: QueryParser, statement: Statement) -> None:
    if _at_query(parser) or parser.at("FROM"):
        statement.verb, statement.query_at = "SELECT", 0
        return
    verb = statement.verb = parser.take().key
    if verb in ("EXPLAIN", "DESCRIBE", "DESC"):
        statement.verb = "EXPLAIN" if verb == "EXPLAIN" else "DESCRIBE"
        parser.skip_until("SELECT", "WITH", "(", "INSERT", "CREATE")
        if verb != "EXPLAIN" and not parser.at("(", "SELECT") and not parser.at("(", "WITH"):
            return
    elif verb == "INSERT":
        _insert(parser, statement)
    elif verb in ("CREATE", "REPLACE"):
        if not _create(parser, statement):
            return
    else:
        if verb in _CHANGES:
            _change(parser, statement)
        return
    if _at_query(parser):
        statement.query_at = parser.token.start


def _at_query(parser: QueryParser) -> bool:
    return parser.token.key in ("SELECT", "WITH") or (
        parser.token.key == "(" and parser.peek().key in ("SELECT", "WITH", "(")
    )


def _target(parser: QueryParser) -> Target:
    start = parser.token.start
    return Target(parser.dotted(), start, parser.end)


def _insert(parser: QueryParser, statement: Statement) -> None:
    parser.expect("INTO")
    parser.accept("TABLE")
    if parser.accept("FUNCTION"):
        parser.identifier()
        parser.skip_parentheses()
    else:
        statement.table = _target(parser)
    if parser.at("(") and not _at_query(parser):
        parser.skip_parentheses()
    if parser.accept("SETTINGS"):
        statement.settings = parser.settings()


def _create(parser: QueryParser, statement: Statement) -> bool:
    """Only a table's query runs once, here. A view would keep the rewrite for ever."""
    replaces = parser.accept("OR", "REPLACE") or statement.verb == "REPLACE"
    temporary = parser.accept("TEMPORARY")
    if not parser.accept("TABLE"):
        return False
    parser.accept("IF", "NOT", "EXISTS")
    created = _target(parser)
    if replaces and not temporary and not parser.at("ON", "CLUSTER"):
        statement.changed.append(created)
    head = parser.skip_until("AS", "ON").upper()
    if "VIEW" in head.replace("(", " ").replace("=", " ").split() or not parser.accept("AS"):
        return False
    if not _at_query(parser):
        copied = _target(parser)
        statement.table = None if parser.at("(") else copied
        return False
    return True


def _change(parser: QueryParser, statement: Statement) -> None:
    is_table = parser.accept_any("TABLE", "TABLES", "VIEW", "FROM")
    if not is_table and statement.verb not in ("UPDATE", "TRUNCATE", "RENAME"):
        return
    parser.accept("IF", "EXISTS")
    parser.accept("IF", "EMPTY")
    statement.changed.append(_target(parser))
    several = statement.verb in ("DROP", "DETACH", "RENAME", "EXCHANGE")
    while several and parser.accept_any(",", "TO", "AND"):
        statement.changed.append(_target(parser))
    if parser.at("ON", "CLUSTER"):  # it concerns other servers too, so it is ClickHouse's to judge
        statement.changed.clear()
