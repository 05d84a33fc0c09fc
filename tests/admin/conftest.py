import contextlib

import pytest

from hybridproxy.embedded.node import wait_until
from tests.support import stack
from tests.support.proxy import proxy


@contextlib.contextmanager
def watching(tiered, name):
    with proxy(tiered.config(name=name, managed=True), tiered.folder) as hybrid:
        hybrid.table = name
        wait_until(
            lambda: hybrid.metric("hybridproxy_segment_served_rows", segment="cold"), "sizes"
        )
        yield hybrid


@pytest.fixture
def watched(tiered, request):
    """A proxy with a table of its own, whose counters start at zero, once sizes are known."""
    with watching(tiered, f"db.{request.node.originalname}") as hybrid:
        yield hybrid


@pytest.fixture
def watched_alone(tmp_path):
    """The same on servers of its own, since the page warns of tables that other tests tiered."""
    with stack.tiered(tmp_path) as tiered, watching(tiered, "db.watched") as hybrid:
        yield hybrid
