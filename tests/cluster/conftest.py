import pytest

from tests.cluster.replicated import Replicated
from tests.cluster.servers import cluster
from tests.mover.tiering import making


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Two replicas for each of the module's SHARDS."""
    with cluster(tmp_path_factory.mktemp("cluster"), request.module.SHARDS) as started:
        yield started


@pytest.fixture
def replicated(servers):
    with making(Replicated, servers) as make:
        yield make
