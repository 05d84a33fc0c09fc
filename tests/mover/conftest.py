import pytest

from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import KEEPER, Tiering, making


@pytest.fixture(scope="package")
def nodes(tmp_path_factory):
    """Two servers: the shards of cluster `main`, and the replicas of cluster `twins`."""
    started = shards(tmp_path_factory.mktemp("mover"), timezone="Asia/Kolkata", users=KEEPER)
    for node in started:
        node.clusters = {**node.clusters, "twins": [[each.tcp_port for each in started]]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with running(started):
            for node in started:
                node.sql("CREATE DATABASE db")
            yield started


@pytest.fixture
def tiering(nodes):
    """Makes a hybrid table of its own, all hot and empty, with no Iceberg table yet."""
    with making(Tiering, nodes) as make:
        yield make


@pytest.fixture
def table(tiering):
    """Ten rows for each day from January to April."""
    return tiering().fill()


@pytest.fixture(scope="package")
def settled(nodes):
    """Moved and trimmed, for tests that change nothing."""
    table = Tiering(nodes, "settledx", cluster="").create().fill()
    table.move("2025-03-01")
    table.trim()
    return table
