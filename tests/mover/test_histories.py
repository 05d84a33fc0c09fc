"""A few of the generated histories. tests/histories/run.py plays any number."""

import collections

from tests.histories.run import outcome


def test_no_history_ends_in_a_silent_difference(nodes):
    played = [outcome(nodes, seed) for seed in (0, 1, 2, 3, 4, 24)]
    assert [story for _, story in played if story] == []
    total = sum((tally for tally, _ in played), collections.Counter())
    assert total["equal"] > 3 * total["conflict"] > 0  # so refusing everything would not pass
