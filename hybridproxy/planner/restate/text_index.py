"""Spell out what a text index adds to a token function, since rows in the lake have no index.

INDEX i s TYPE text(tokenizer = ngrams(3), preprocessor = lower(s))
hasAllTokens(s, 'Pump')   ->   hasAllTokens(lower(s), lower('Pump'), 'ngrams(3)')
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from hybridproxy.model import HybridTable
from hybridproxy.planner.analyze.bind import Bound
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.analyze.scope import Scope, TableExpression
from hybridproxy.planner.context import Context
from hybridproxy.planner.probes import Probes
from hybridproxy.sql.lexer import SqlError, Token, tokens_of, unquote
from hybridproxy.sql.mentions import up_to_closing
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.splice import Edits
from hybridproxy.sql.tree import Alias, Call, Literal, Parameter
from hybridproxy.sql.types import parse_type, split_arguments

_TAKE_A_TOKENIZER = ("hasAllTokens", "hasAnyTokens", "hasPhrase")
_TOKEN_FUNCTION = re.compile(r"has(A(ll|ny)Tokens?|Phrase|Token)")
_DEFAULT_TOKENIZER = "splitByNonAlpha"


def text_index(bound: Bound, context: Context, probes: Probes) -> Edits:
    edits = Edits(bound.text)
    tables = (mentions[0].table for mentions in bound.mentions.values())
    if not any(index.type.startswith("text") for t in tables if t for index in t.skip_indexes):
        return edits
    for scope, *_ in bound.scopes.values():
        calls = [node for node in scope.own_nodes if isinstance(node, Call) and len(node.args) == 2]
        for call in reversed(calls):
            if scope.functions.canonical(call.name) in (*_TAKE_A_TOKENIZER, "hasToken"):
                _spell_out(call, scope, edits)
        if edits and bound.is_top(scope):
            _pin_names(scope, edits, probes)
    return edits


def leaves_out_a_tokenizer(text: str, table: HybridTable) -> bool:
    """For a text that is not restated: whether a token function in it counts on a text index."""
    indexed: set[str] = set()
    for index in table.skip_indexes:
        options = _options(index.type) if index.type.startswith("text") else {}
        tokenizer = options.get("tokenizer", _DEFAULT_TOKENIZER).strip("'")
        if tokenizer != _DEFAULT_TOKENIZER or "preprocessor" in options:
            indexed |= _names(tokens_of(index.expression)) & {c.name for c in table.columns}
    try:
        tokens = tokens_of(text) if indexed else []
    except SqlError:
        return _TOKEN_FUNCTION.search(text) is not None
    has_preprocessor = any("preprocessor" in index.type for index in table.skip_indexes)
    for at, token in enumerate(tokens):
        if token.key == "HASTOKEN" and not has_preprocessor:
            continue  # it splits words the same way under any index
        if token.kind == "word" and _TOKEN_FUNCTION.fullmatch(token.text):
            arguments = split_arguments(up_to_closing(tokens[at + 2 :]))
            if (
                len(arguments) == 2
                and _is_bare(arguments[0], table)
                and _names(arguments[0]) & indexed
            ):
                return True
    return False


def _names(tokens: Sequence[Token]) -> set[str]:
    return {unquote(token.text) for token in tokens if token.kind in ("word", "quoted")}


def _is_bare(argument: Sequence[Token], table: HybridTable) -> bool:
    """Whether it is a column or an index's own expression, and so not preprocessed already."""
    words = [token.text for token in argument]
    expressions = ([t.text for t in tokens_of(index.expression)] for index in table.skip_indexes)
    return "(" not in words or words in expressions


def _spell_out(call: Call, scope: Scope, edits: Edits) -> None:
    """Write the tokenizer and the preprocessor of the matching index into the call."""
    haystack = scope.resolve(call.args[0])
    owner = next((part.owner for part in haystack.walk() if part.kind == "column"), None)
    if not isinstance(owner, TableExpression) or not (table := owner.table):
        return
    for index in (index for index in table.skip_indexes if index.type.startswith("text")):
        indexed = read_predicate(index.expression, table, scope.functions)
        if not indexed or indexed.expr.shape() != haystack.shape():
            continue
        options = _options(index.type)
        tokenizer = options.get("tokenizer", _DEFAULT_TOKENIZER)
        tokenizer = unquote(tokenizer) if tokenizer.startswith("'") else tokenizer
        texts = [str(edits.splice(each.start, each.end)) for each in call.args]
        if written := options.get("preprocessor"):
            is_array = _is_array(haystack, table)
            prepared = _applied(
                written, indexed.expr, "__text" if is_array else texts[0], table, scope
            )
            texts[0] = f"arrayMap(__text -> {prepared}, {texts[0]})" if is_array else prepared
            if not _is_list(scope.resolve(call.args[1])):  # those are tokens already
                texts[1] = _applied(written, indexed.expr, texts[1], table, scope)
        elif tokenizer == _DEFAULT_TOKENIZER:
            return
        if scope.functions.canonical(call.name) in _TAKE_A_TOKENIZER:
            texts.append(literal(tokenizer))
        elif not written:
            return
        edits.replace(call.start, call.end, f"{call.name}({', '.join(texts)})")
        return


def _options(index_type: str) -> dict[str, str]:
    items = split_arguments(tokens_of(index_type)[2:-1])
    return {item[0].text: index_type[item[2].start : item[-1].end] for item in items if item[2:]}


def _applied(text: str, indexed: ResolvedExpr, to: str, table: HybridTable, scope: Scope) -> str:
    """The preprocessor `text`, with `to` in place of the indexed expression."""
    found = read_predicate(text, table, scope.functions)
    assert found  # ClickHouse allows only deterministic functions of the indexed expression
    return found.render(found.expr, lambda e: f"({to})" if e.shape() == indexed.shape() else None)


def _is_array(expr: ResolvedExpr, table: HybridTable) -> bool:
    if expr.kind != "column":
        return expr.name in ("mapKeys", "mapValues")
    return any(c.name == expr.name and parse_type(c.type).core.is_container for c in table.columns)


def _is_list(expr: ResolvedExpr) -> bool:
    node = expr.node
    if isinstance(node, Parameter):
        return node.type.startswith("Array")
    is_literal = isinstance(node, Literal) and node.kind == "list"
    return is_literal or expr.name.startswith(("array", "splitBy", "tokens"))


def _pin_names(scope: Scope, edits: Edits, probes: Probes) -> None:
    """Give each changed item its old name, since a column is named after its text."""
    mention = next((each for each in scope.inputs if each.table), None)
    for item in (item for item in scope.select.items if not isinstance(item, Alias)):
        old, new = edits.source[item.start : item.end], edits.splice(item.start, item.end)
        if new != old and mention and mention.table:
            table = f"{mention.table.segments[0].relation.sql} AS {identifier(mention.qualifier)}"
            if named := probes.ask(f"DESCRIBE (SELECT {old} FROM {table} GROUP BY ALL)"):
                edits.replace(item.start, item.end, f"{new} AS {identifier(named[0][0])}")
