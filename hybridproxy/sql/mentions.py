"""Find, by tokens alone, where a text may name a table. It errs towards finding one."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence

from hybridproxy.sql.lexer import SqlError, Token, tokens_of, unquote
from hybridproxy.sql.types import split_arguments

# Table functions and engines that take a table by its name, or by a pattern.
_BY_NAME = re.compile(
    r"(?i)remote(Secure)?|cluster(AllReplicas)?|loop|Distributed|Buffer|Alias|CLICKHOUSE|mergeTree\w+"
)
_BEFORE_A_TABLE = ("FROM", "JOIN", "IN", ",")


def mentions(text: str, table: tuple[str, str], database: str) -> list[int]:
    """The offsets at which the text may name the table. A bare name lies in `database`."""
    if (
        table[1] not in text
        and "\\" not in text
        and "``" not in text
        and "merge" not in text.lower()
    ):
        return []
    try:
        tokens = tokens_of(text)
    except SqlError:
        return [0] if table[1] in text else []
    found = indirect_mentions(text, tokens, table)
    in_from = [False]  # for each open bracket, whether its FROM clause is being read
    for at, token in enumerate(tokens):
        if token.key == "(":
            in_from.append(False)
        elif token.key == ")":
            in_from = in_from[:-1] or [False]
        elif token.key in ("FROM", "SELECT", "WHERE", "GROUP", "ORDER", "LIMIT", "SETTINGS"):
            in_from[-1] = token.key == "FROM"
        if token.kind not in ("word", "quoted") or unquote(token.text) != table[1]:
            continue
        before = [each.key for each in tokens[max(at - 2, 0) : at]]
        after = tokens[at + 1].key if at + 1 < len(tokens) else ""
        if before[-1:] == ["."]:
            if unquote(tokens[at - 2].text) == table[0] and after != ".":
                found.append(tokens[at - 2].start)
        elif not table[0]:  # a function
            if after == "(":
                found.append(token.start)
        elif database == table[0] and after != "." and before:
            is_table = before[-1] in _BEFORE_A_TABLE and (before[-1] != "," or in_from[-1])
            if is_table or before == ["IN", "("]:
                found.append(token.start)
    return sorted(found)


def mentions_besides_inserts(select: str, table: tuple[str, str], database: str) -> list[int]:
    """Like `mentions`, but without the table after the first FROM.

    A materialized view is given each insert in its place.
    """
    found = mentions(select, table, database)
    if not found:
        return found
    with contextlib.suppress(SqlError):
        for token, after in itertools.pairwise(tokens_of(select)):
            if token.key == "FROM" and after.key != "(":
                return [offset for offset in found if offset != after.start]
    return found


def indirect_mentions(text: str, tokens: Sequence[Token], table: tuple[str, str]) -> list[int]:
    """The offsets of merge(), remote() and their like that may read the table."""
    found = []
    for at, token in enumerate(tokens[:-1]):
        is_merge = token.key == "MERGE"
        if tokens[at + 1].key != "(" or not (is_merge or _BY_NAME.fullmatch(token.text)):
            continue
        inside = up_to_closing(tokens[at + 2 :])
        if is_merge:
            names_it = _merge_matches(split_arguments(inside), table)
        else:
            names_it = _arguments_name(token.text, split_arguments(inside), table)
        if names_it:
            found.append(token.start)
    return found


def up_to_closing(tokens: Sequence[Token]) -> Sequence[Token]:
    """Of the tokens after an opening parenthesis, those that it encloses."""
    depth = 1
    for at, token in enumerate(tokens):
        if token.key == "(":
            depth += 1
        elif token.key == ")":
            depth -= 1
        if depth == 0:
            return tokens[:at]
    return tokens


def _arguments_name(
    function: str, arguments: Sequence[Sequence[Token]], table: tuple[str, str]
) -> bool:
    """Whether the arguments of remote(), or of its like, may name the table."""
    words = [unquote(token.text) for argument in arguments for token in argument]
    is_dictionary = function.upper() == "CLICKHOUSE"
    if is_dictionary:
        for key, value in itertools.pairwise(words):
            if key.upper() in ("QUERY", "WHERE") and mentions(value, table, table[0]):
                return True
    if ".".join(table) in words:
        return True
    if table[1] not in words:
        return False
    if is_dictionary:
        return "DB" not in map(str.upper, words) or table[0] in words
    # After the hosts or the cluster, where it takes those, come a database and a table.
    if re.match("(?i)remote|cluster|Distributed", function):
        arguments = arguments[1:]
    database = arguments[0] if arguments else ()
    name = arguments[1] if len(arguments) > 1 else ()
    if len(name) == 1 and len(database) == 1 and unquote(name[0].text) == table[1]:
        return unquote(database[0].text) in (table[0], "")
    return len(database) != 3 or database[1].key != "." or unquote(database[0].text) == table[0]


def _merge_matches(arguments: Sequence[Sequence[Token]], table: tuple[str, str]) -> bool:
    """Whether the arguments of merge() may match the table."""
    if not arguments or len(arguments) > 2:
        return False
    *database, pattern = arguments
    if database and len(database[0]) == 1 and unquote(database[0][0].text) != table[0]:
        return False
    if len(pattern) > 1 or pattern[0].kind != "string":
        return True
    expression = unquote(pattern[0].text)
    # Python's engine backtracks, so a pattern that could make it do so for long is not tried.
    if re.search(r"\)[*+{]|\[\[:|\\[pPQ]", expression) or len(re.findall("[*+?{]", expression)) > 4:
        return True
    try:
        return re.search(expression, table[1]) is not None
    except re.error:
        return True
