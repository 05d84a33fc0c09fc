"""Tell what kind of statement a text is, reading no more of it than that takes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hybridproxy.sql.lexer import SqlError, Token, tokenize, unquote
from hybridproxy.sql.parser import QueryParser
from hybridproxy.sql.quote import identifier

# After an "alter", what is remembered of accounts or of schemas may be out of date.
StatementKind = Literal["read", "insert", "kill", "alter", "other"]

_KINDS: dict[str, StatementKind] = {
    **dict.fromkeys(("SELECT", "WITH", "FROM", "SHOW", "EXISTS"), "read"),
    **dict.fromkeys(("DESC", "DESCRIBE", "EXPLAIN"), "read"),
    **dict.fromkeys(("ALTER", "GRANT", "REVOKE", "SET DEFAULT", "SYSTEM RELOAD"), "alter"),
    **dict.fromkeys(("CREATE", "REPLACE", "DROP", "RENAME", "EXCHANGE"), "alter"),
    **dict.fromkeys(("ATTACH", "DETACH", "UNDROP", "RESTORE"), "alter"),
    "INSERT": "insert",
    "KILL QUERY": "kill",
}
# After these, `format` is a name and not the clause.
_BEFORE_A_NAME = re.compile(
    r"[^\w)\]}]+|AND|AS|BETWEEN|BY|CASE|ELSE|FROM|HAVING|I?LIKE|IN|JOIN|NOT|ON|OR|(PRE)?WHERE"
    r"|QUALIFY|SELECT|THEN|USING|WHEN"
)
_NAME_PARAMETER = re.compile(r"\{\s*(\w+)\s*:\s*Identifier\s*\}")
_ROUGH_TOKEN = re.compile(r"([\w$]+)|/\*[^*]*\*/|[^\s`\"“”]")


def classify(text: str) -> StatementKind:
    """Tell the kind by the first word or two. It is cheap, since every request passes here."""
    words = ""
    for token in _tokens(text):
        if token.key in ("KILL", "SET", "SYSTEM") and not words:
            words = f"{token.key} "
        elif token.key != "(":
            return _KINDS.get(words + token.key, "other")
    return "other"


def only_reads(text: str) -> bool:
    """Whether the statement changes nothing.

    A write may follow a harmless start: WITH ... INSERT, or SELECT ... PARALLEL WITH DROP.
    """
    if classify(text) != "read":
        return False
    if not re.search("(?i)INSERT|PARALLEL", text):
        return True
    return all(token.key not in ("INSERT", "PARALLEL") for token in _tokens(text))


def awaits_data(text: str) -> bool:
    """Whether it is an INSERT that ends just where its data begins."""
    text = _with_names(text, {}).rstrip()
    return classify(text) == "insert" and data_start(text, {}) == len(text)


def without_data(text: str, params: Mapping[str, str]) -> str:
    """The text up to an INSERT's data, with the names that parameters stand for."""
    text = _with_names(text, params)
    return text[: data_start(text, {})]


def find_tables(
    text: str, names: Collection[str], params: Mapping[str, str]
) -> dict[str, set[str]]:
    """For a text that cannot be parsed: the names that occur in it, other than in an INSERT's
    data, and for each which of FINAL and SAMPLE follow it."""
    text = without_data(text, params)
    anywhere = "\n".join([text, *params.values()])  # a table function takes a name in a string
    found: dict[str, set[str]] = {
        n: set() for n in names if re.search(rf"(?<![\w$]){re.escape(n)}(?![\w$])", anywhere)
    }
    if not re.search("(?i)FINAL|SAMPLE", text):
        return found
    before: list[str] = []  # the last two names, which may be a table's and its alias
    for token in _tokens(text):
        if token.key in ("FINAL", "SAMPLE"):
            for name in found.keys() & before:
                found[name].add(token.key)
        elif token.key != "AS":
            is_name = token.kind in ("word", "quoted")
            before = [*before[-1:], unquote(token.text)] if is_name else []
    return found


def _tokens(text: str) -> Iterator[Token]:
    """The tokens of any text. Past what the lexer cannot read, any word may be a keyword."""
    end = 0
    try:
        for token in tokenize(text):
            yield token
            end = token.end
    except SqlError:
        for found in _ROUGH_TOKEN.finditer(text, end):
            if not found[0].startswith("/*"):
                yield Token(
                    "word" if found[1] else "symbol", found[0], found[0].upper(), *found.span()
                )


def _with_names(text: str, params: Mapping[str, str]) -> str:
    return _NAME_PARAMETER.sub(lambda found: identifier(params.get(found[1], "")), text)


def data_start(text: str, params: Mapping[str, str]) -> int | None:
    """Where data begins: after the head of an INSERT, or the FORMAT of a query of `input()`."""
    with contextlib.suppress(SqlError):
        if (parser := QueryParser(text, 0, params)).accept("INSERT"):
            _insert(parser, Statement("INSERT"))
            if parser.token.key in ("VALUES", "FORMAT"):
                return (parser.peek() if parser.at("FORMAT") else parser.token).end
    if not re.search(r"(?i)\binput\b", text):
        return None
    before_last, last = "", ""  # the keys of the two tokens before this one
    reads_input = False
    for token in _tokens(text):
        if last == "INPUT" and token.key == "(":
            reads_input = True
        is_format_name = last == "FORMAT" and not _BEFORE_A_NAME.fullmatch(before_last)
        if reads_input and is_format_name and token.kind == "word":
            return token.end
        before_last, last = last, token.key
    return None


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
    settings: dict[str, str] = field(default_factory=dict)
    keeps_engine: bool = False  # it creates a table that has the engine of `table`

    @property
    def returns_rows(self) -> bool:
        return self.verb == "SELECT"

    @property
    def reads(self) -> bool:
        return self.verb in ("SELECT", "EXPLAIN", "DESCRIBE")


def read_statement(text: str, params: Mapping[str, str]) -> Statement:
    """Read the statement's head. It never raises: what it cannot read is left unset."""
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
    """Read the head of a CREATE, and tell whether a query follows that may be rewritten.

    Only a table's query runs once, here. A view would keep the rewrite for ever.
    """
    parser.accept("OR", "REPLACE")
    parser.accept("TEMPORARY")
    if not parser.accept("TABLE"):
        return False
    parser.accept("IF", "NOT", "EXISTS")
    parser.dotted()
    head = parser.skip_until("AS", "ON").upper()
    if "VIEW" in head.replace("(", " ").replace("=", " ").split() or not parser.accept("AS"):
        return False
    if not _at_query(parser):
        copied = _target(parser)
        statement.table = None if parser.at("(") else copied
        statement.keeps_engine = "ENGINE" not in head and not parser.at("ENGINE")
        return False
    return True
