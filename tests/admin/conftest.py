import pytest

from hybridproxy.embedded.node import wait_until
from tests.support.proxy import proxy


@pytest.fixture
def watched(tiered, request):
    """A proxy with a table of its own, whose counters start at zero, once sizes are known."""
    name = f"db.{request.node.originalname}"
    with proxy(tiered.config(name=name, managed=True), tiered.folder) as hybrid:
        hybrid.table = name
        wait_until(
            lambda: hybrid.metric("hybridproxy_segment_served_rows", segment="cold"), "sizes"
        )
        yield hybrid
