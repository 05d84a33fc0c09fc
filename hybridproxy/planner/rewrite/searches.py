"""The conditions that a locator can answer: those under which a row must have certain terms."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybridproxy.model import DerivedTable, HybridTable
from hybridproxy.planner.analyze.predicates import read_predicate
from hybridproxy.planner.analyze.resolved import ResolvedExpr
from hybridproxy.planner.functions import Functions
from hybridproxy.sql.lexer import unquote
from hybridproxy.sql.tree import Literal
from hybridproxy.sql.types import parse_type

# A token is certain only between two separators. Other scripts are left to the filter itself.
_WORD = re.compile(r"(?<![^\x00-/:-@\[-`{-\x7f])[A-Za-z0-9]+(?![^\x00-/:-@\[-`{-\x7f])")
_UNKNOWN = "\x80"  # stands for a wildcard, and is no separator
_WILDCARD = re.compile(r"[%_]")


class Search(NamedTuple):
    """A row that passes has all of the terms, or one of them."""

    tokens: Sequence[str] = ()
    values: Sequence[ResolvedExpr] = ()  # constants
    needs_all: bool = True


def searches(
    conditions: Sequence[ResolvedExpr],
    locator: DerivedTable,
    table: HybridTable,
    functions: Functions,
) -> Iterator[Search]:
    if not (indexed := read_predicate(locator.expression, table, functions)):
        return
    for condition in conditions:
        if condition.kind != "call" or len(condition.args) != 2:
            continue
        subject, constant = condition.args
        if condition.name == "equals" and not subject.traits:
            subject, constant = constant, subject
        if constant.traits:
            continue
        if locator.terms == "elements":
            found = _of_elements(condition.name, subject, constant, indexed.expr, table)
        elif subject.shape() != indexed.expr.shape():
            continue
        elif locator.terms == "tokens":
            found = _of_tokens(condition.name, constant)
        else:
            found = _of_value(condition.name, constant)
        if found and (found.tokens or found.values):
            yield found


def _of_value(function: str, constant: ResolvedExpr) -> Search | None:
    if function == "equals":
        return Search(values=[constant])
    is_list = constant.kind == "call" and constant.name in ("tuple", "array")
    if function == "in":
        return Search(values=constant.args if is_list else [constant], needs_all=False)
    return None


def _of_tokens(function: str, constant: ResolvedExpr) -> Search | None:
    if (text := _text_of(constant)) is None:
        return None
    if function == "like" and "\\" not in text:
        return Search(_WORD.findall(_WILDCARD.sub(_UNKNOWN, text)))
    if function in ("equals", "hasToken", "hasAllTokens"):
        return Search(_WORD.findall(text))
    if function == "hasAnyTokens" and text.isascii():
        return Search(_WORD.findall(text), needs_all=False)
    return None


def _of_elements(
    function: str,
    subject: ResolvedExpr,
    constant: ResolvedExpr,
    indexed: ResolvedExpr,
    table: HybridTable,
) -> Search | None:
    if function == "has" and subject.shape() == indexed.shape():
        return Search(values=[constant])
    if indexed.name not in ("mapKeys", "mapValues") or indexed.kind != "call":
        return None
    the_map = indexed.args[0].shape()
    if function in ("mapContains", "mapContainsKey") and subject.shape() == the_map:
        return Search(values=[constant]) if indexed.name == "mapKeys" else None
    if function != "equals" or subject.name != "arrayElement" or subject.kind != "call":
        return None
    container, key = subject.args
    if container.shape() != the_map:
        return None
    # A key that is absent gives the default value, so a search for that tells nothing.
    [kind] = (parse_type(each.type) for each in table.columns if each.name == container.name)
    if kind.core.args[1].core.name != "String" or not _text_of(constant):
        return None
    if indexed.name == "mapValues":
        return Search(values=[constant])
    return None if key.traits else Search(values=[key])


def _text_of(constant: ResolvedExpr) -> str | None:
    node = constant.node
    if isinstance(node, Literal) and node.kind == "string" and node.text.startswith("'"):
        return unquote(node.text)
    return None
