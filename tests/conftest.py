"""Servers that the tests share. A test that changes the events builds a stack of its own."""

import pytest

from tests.support import stack
from tests.support.proxy import proxy


@pytest.fixture(scope="session")
def tiered(tmp_path_factory):
    """Leave db.events* and lake.events alone. Other tables, under names of your own, are fine."""
    with stack.tiered(tmp_path_factory.mktemp("tiered")) as started:
        yield started


@pytest.fixture(scope="session")
def hybrid(tiered):
    """A proxy for db.events, whose cold segment is the plain source db.events_cold."""
    with proxy(tiered.config(), tiered.folder) as started:
        yield started
