"""A few histories with replicas. tests/histories/replicas.py plays any number."""

import pytest

from tests.histories.replicas import outcome

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
SHARDS = 1


@pytest.mark.parametrize("seed", range(4))
def test_no_history_ends_in_a_silent_difference(servers, seed):
    tally, story = outcome(servers, seed)
    assert not story
    assert tally["equal"] >= 6
