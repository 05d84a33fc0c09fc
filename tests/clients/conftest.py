import pytest


@pytest.fixture
def pushed_down(hybrid):
    """Call it for the number of queries that were pushed down since the test began."""

    def count():
        return hybrid.metric("hybridproxy_queries_total", plan="pushdown") or 0

    before = count()
    return lambda: count() - before
