"""How answers are compared, and how a logged query is reworded. No server is needed."""

import pytest

from hybridproxy.model import TableName
from hybridproxy.router.original import with_original
from hybridproxy.router.route import Attempt
from hybridproxy.sql.lexer import tokens_of
from hybridproxy.trial import answers, wording
from hybridproxy.trial.answers import Answer, difference

TABLE = TableName("db", "t")


def answer(types, *rows, piece=3):
    text = "".join(f"{line}\n" for line in ["names", types, *rows]).encode()
    found = Answer()
    for start in range(0, len(text), piece):
        found.add(text[start : start + piece])
    return found


@pytest.mark.parametrize(
    ("types", "real", "other", "said"),
    [
        ("UInt8", ["1", "2"], ["2", "1"], ""),
        ("UInt8", ["1", "1", "2"], ["1", "2", "2"], "in 1 of 3 rows"),
        ("UInt8", ["1"], ["1", "1"], "it has 2 rows for the real table's 1"),
        ("UInt64", ["18446744073709551615"], ["18446744073709551614"], "1 of"),
        ("Decimal(38, 12)", ["1.000000000001"], ["1.000000000002"], "1 of"),
        ("Float64", ["0.30000000000000004", "nan"], ["nan", "0.3"], ""),
        ("Float64", ["3"], ["2.9999999999999996"], ""),
        ("Float64", ["0.3"], ["0.3001"], "1 of"),
        ("Float64", ["nan"], ["0"], "1 of"),
        (
            "Float64\tString",
            ["0.1\ta", "0.10000000000000002\tb"],
            ["0.10000000000000002\ta", "0.1\tb"],
            "",
        ),
        ("Float64\tString", ["1\ta", "2\tb"], ["2\ta", "1\tb"], "2 of"),
        ("Tuple(UInt64, Float64)", ["(10000000000001,1.5)"], ["(10000000000002,1.5)"], "1 of"),
        ("String", ["id 10000000000001"], ["id 10000000000002"], "1 of"),
    ],
)
def test_only_the_last_digits_of_floats_may_differ(types, real, other, said):
    found = difference(answer(types, *real), answer(types, *other, piece=100), is_ordered=False)
    assert said in found and bool(found) == bool(said)


def test_order_and_types_count():
    assert "order" in difference(answer("UInt8", 1, 2), answer("UInt8", 2, 1), is_ordered=True)
    assert "types" in difference(answer("UInt8", 1), answer("UInt16", 1), is_ordered=False)


def test_a_long_answer_is_compared_without_being_kept(monkeypatch):
    monkeypatch.setattr(answers, "_KEPT_BYTES", 100)
    real = answer("UInt32", *range(1000))
    assert real.lines is None
    assert not difference(real, answer("UInt32", *reversed(range(1000))), is_ordered=False)
    assert difference(real, answer("UInt32", *range(1, 1001)), is_ordered=False)


@pytest.mark.parametrize(
    ("logged", "replayed"),
    [
        ("SELECT a FROM t FORMAT JSON;", "SELECT a FROM t FORMAT TSVWithNamesAndTypes;"),
        ("SELECT a FROM t ORDER BY format DESC", "SELECT a FROM t ORDER BY format DESC"),
        ("SELECT a FROM t INTO OUTFILE 'x' TRUNCATE", "SELECT a FROM t"),
        (
            "SELECT max_threads = 9 FROM t SETTINGS final = 1, max_threads = 64",
            "SELECT max_threads = 9 FROM t SETTINGS final = 1, max_threads = '2'",
        ),
    ],
)
def test_a_replay_keeps_to_the_trials_format_and_limits(logged, replayed):
    assert wording.for_replay(logged, {"max_threads": "2"}).strip() == replayed


def test_a_cte_of_the_tables_name_is_not_the_table():
    text = "WITH t AS (SELECT db.t.a FROM t) SELECT * FROM t"
    assert wording.retargeted(text, "db", {TABLE: "db.u"}) == (
        "WITH t AS (SELECT `t`.`a` FROM db.u AS `t`) SELECT * FROM t"
    )


def test_the_callers_text_cannot_leave_its_comment():
    [attempt] = with_original((Attempt("single", "SELECT 1"),), "a */\n; DROP t\r\n'", {})
    assert [token.text for token in tokens_of(attempt.statement)] == ["SELECT", "1"]
    [attempt] = with_original((Attempt("single", "SELECT 1"),), "a", {"max_query_size": "20"})
    assert attempt.statement == "SELECT 1"
