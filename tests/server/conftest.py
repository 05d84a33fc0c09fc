"""Servers of these tests' own, which they may stop and start."""

import pytest

from hybridproxy.embedded.node import EmbeddedNode, running
from tests.server.tables import fill


@pytest.fixture(scope="session")
def _pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    nodes = [EmbeddedNode(folder=folder / name) for name in ("a", "b")]
    with running(nodes):
        for node in nodes:
            fill(node)
        yield nodes


@pytest.fixture
def pair(_pair):
    """Two servers with the same tables, both running. `SELECT * FROM db.me` tells them apart."""
    for node in _pair:
        if node.process is None:
            node.start()
    return _pair
