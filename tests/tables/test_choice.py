"""What `keep_local` keeps, given sizes and queries."""

import pytest

from hybridproxy.config.tables import TablePolicies
from hybridproxy.tables.derived.choice import Candidate, choose, is_worth_a_change, share_covered

CANDIDATES = [
    Candidate("time", 2, worth=4),
    Candidate("level", 0.25),
    Candidate("duration", 1.5),
    Candidate("user", 3),
    Candidate("body", 30),
    Candidate("words", 2.5, worth=2, is_locator=True),
]
BY_USER = {frozenset({"time", "user"}): 30, frozenset({"level"}): 5, frozenset({"body"}): 65}


@pytest.mark.parametrize(
    ("budget", "named", "demand", "chosen"),
    [
        (0.2, [], {}, ""),
        (2, [], {}, "level duration"),
        (5, [], {}, "level time words"),
        (5, ["user", "body", "typo"], {}, "user level duration"),
        (5, [], BY_USER, "level time words"),  # after `level`, `user` does not fit
        (5.5, [], BY_USER, "level time user"),
    ],
)
def test_named_columns_come_first_then_those_that_are_read_then_the_narrow(
    budget, named, demand, chosen
):
    assert " ".join(each.name for each in choose(CANDIDATES, budget, named, demand)) == chosen


def test_a_choice_changes_only_for_a_clear_gain():
    assert share_covered(["time", "user"], BY_USER) == 0.3
    assert is_worth_a_change(["level"], ["time", "user"], BY_USER)
    assert not is_worth_a_change(["time", "user"], ["time", "user", "level"], BY_USER)
    assert not is_worth_a_change([], ["level"], {frozenset({"level"}): 9})


@pytest.mark.parametrize(
    ("text", "of_1000"), [(None, 100), ("2.5%", 25), ("0", 0), ("0%", 0), ("2KB", 2048)]
)
def test_the_budget_is_a_share_or_a_size(text, of_1000):
    assert TablePolicies(keep_local=text).local_budget.of(1000) == of_1000


@pytest.mark.parametrize("text", ["10", "0.1", "-5%", "much", "5 b b"])
def test_any_other_budget_is_refused(text):
    with pytest.raises(ValueError, match="write it like 10%"):
        TablePolicies(keep_local=text)
