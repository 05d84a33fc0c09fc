import itertools

import pytest

from tests.cluster.replicated import Replicated
from tests.cluster.servers import cluster

_numbers = itertools.count()


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Two replicas for each of the module's SHARDS."""
    with cluster(tmp_path_factory.mktemp("cluster"), request.module.SHARDS) as started:
        yield started


@pytest.fixture
def replicated(servers):
    made = []

    def make(**options):
        made.append(Replicated(servers, f"c{next(_numbers)}x", **options).create())
        return made[-1]

    yield make
    for table in made:
        for child in table.children:
            child.kill()
        table.drop()
