"""A few of the generated histories. tests/histories/run.py plays any number."""

import collections

import pytest

from hybridproxy.sql.ddl import parse_commands
from hybridproxy.statements.verdicts import RULES, Reach
from tests.histories.ahead import HistoryAhead, draw_ahead
from tests.histories.run import outcome
from tests.histories.statements import COLUMN_CHANGES, COMPARABLE, MIGRATIONS, ONLY_THROUGH, REFUSED


def test_histories_draw_every_kind_of_statement_that_can_reach_a_row():
    names = {"t": "t", "other": "o", "where": "1", "partition": "1", "cold": "1", "x": "x"}
    texts = [*(COMPARABLE | ONLY_THROUGH | REFUSED).values()]
    texts += [text for sequence in MIGRATIONS.values() for text in sequence]
    texts += [f"ALTER TABLE t {', '.join(each)}" for each in COLUMN_CHANGES.values()]
    commands = (
        each for text in texts for each in parse_commands(text.format(type="Int8", **names))
    )
    reaching = {kind for kind, rule in RULES.items() if {rule.reach, rule.other} != {Reach.NOTHING}}
    assert sorted(reaching - {command.kind for command in commands}) == []


@pytest.mark.slow
def test_no_history_ends_in_a_silent_difference(nodes):
    played = [outcome(nodes, seed) for seed in (0, 3, 12, 21, 53)]
    assert [story for _, story in played if story] == []
    total = sum((tally for tally, _ in played), collections.Counter())
    assert total["equal"] > 3 * total["conflict"] > 0  # so refusing everything would not pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", [9, 30])
def test_the_lake_is_whole_after_each_export_ahead(nodes, seed):
    tally, story = outcome(nodes, seed, shrink=False, draw=draw_ahead, kind=HistoryAhead)
    assert story == ""
    assert tally["lake equal"] >= 2
