"""The parser must read a text as ClickHouse does, or not at all."""

import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridproxy.sql.lexer import SqlError, tokenize, unquote
from hybridproxy.sql.mask import mask_literals
from hybridproxy.sql.parser import parse_expression, parse_query
from hybridproxy.sql.quote import identifier, literal
from hybridproxy.sql.tree import Call, walk

_BINARY = ["+", "-", "*", "/", "%", "DIV", "||", "=", "<", ">=", "!=", "LIKE", "NOT LIKE"]
_BINARY += ["AND", "OR", "IN", "NOT IN", "<=>"]


def _expression(pick, depth):
    if not depth:
        return pick.choice(["a", "b", "t.c", "f(a)", "a[1]", "a::UInt8", "a.1", "(a OR b)"])
    left, right, third = (_expression(pick, pick.randrange(depth)) for _ in range(3))
    return pick.choice(
        [
            *[f"{left} {pick.choice(_BINARY)} {right}"] * 8,
            f"NOT {left}",
            f"- {left}",
            f"{left} IS NOT NULL",
            f"{left} BETWEEN {right} AND {third}",
            f"{left} ? {right} : {third}",
        ]
    )


def _with_our_parentheses(text, tree):
    operations = [node for node in walk(tree) if isinstance(node, Call) and node.operator]
    marks = [(n.start, "(") for n in operations] + [(n.end, ")") for n in operations]
    for position, mark in sorted(marks, reverse=True):
        text = text[:position] + mark + text[position:]
    return text


def test_operators_bind_as_in_clickhouse(tiered):
    def shape(text):
        reply = tiered.oracle.request(f"EXPLAIN AST SELECT {text}")
        return reply.text if reply.status == 200 else None

    pick, compared = random.Random(1), 0
    for _ in range(400):
        text = _expression(pick, 3)
        with contextlib.suppress(SqlError):
            ours = _with_our_parentheses(text, parse_expression(text))
            if theirs := shape(text):
                assert shape(ours) == theirs, f"{text} was read as {ours}"
                compared += 1
    assert compared > 300


@settings(max_examples=60, derandomize=True, deadline=None)
@given(text=st.text("a'\"`\\\n\t\0 $;-/*é😀", min_size=1))
def test_quoted_text_means_itself(tiered, text):
    assert tiered.oracle.sql(f"SELECT hex({literal(text)})").strip() == text.encode().hex().upper()
    for quoted in (literal(text), identifier(text)):
        token, _end = tokenize(quoted)
        assert unquote(token.text) == text


@pytest.mark.parametrize("text", [r"'\x41\N\%\_\e\/'", "'it''s \"\"'", r"'\xC3\xA9\q'"])
def test_escapes_read_as_in_clickhouse(tiered, text):
    assert unquote(text).encode().hex().upper() == tiered.oracle.sql(f"SELECT hex({text})").strip()


_PIECES = "SELECT FROM WITH AS ( ) [ ] , . * a 1 'x' { } : IN NOT JOIN ON BY GROUP CASE END -> /* `"


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(_PIECES.split()), max_size=14).map(" ".join))
def test_any_text_is_read_or_refused(text):
    text = f"SELECT {text}"
    with contextlib.suppress(SqlError):
        for node in walk(parse_query(text)):
            assert all(node.start <= c.start <= c.end <= node.end for c in node.children())


@pytest.mark.parametrize("text", ["(" * 5000 + "1" + ")" * 5000, "1" + " + 1" * 5000])
def test_depth_is_refused_before_the_stack_ends(text):
    with pytest.raises(SqlError, match="levels of nesting"):
        parse_query(f"SELECT {text}")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (
            "SELECT a -- 'x'\nFROM t WHERE b = 'pw' AND c > 5",
            "SELECT a FROM t WHERE b = ? AND c > ?",
        ),
        ("SELECT $t$pw$t$, x'7077'", "SELECT ?, ?"),
        ("SELECT 'cut short", "SELECT ..."),
        ("INSERT INTO t FORMAT CSV\npw,1", "INSERT INTO t FORMAT ..."),
        (f"SELECT a IN ({', '.join(['7'] * 300)})", "SELECT a IN (?, ...)"),
    ],
)
def test_masking_leaves_no_value(text, masked):
    assert mask_literals(text) == masked
