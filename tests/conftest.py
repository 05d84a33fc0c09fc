"""Servers that the tests share. A test that changes the events builds a stack of its own."""

import gc
import os

import pytest

from tests.support import stack
from tests.support.proxy import NATIVE, proxy

# Or an S3 client, here or in any server that a test starts, asks a cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_collection_finish():
    gc.freeze()  # the collector need not go through every library again and again


@pytest.fixture(scope="session")
def tiered(tmp_path_factory):
    """Leave db.events* and lake.events alone. Other tables, under names of your own, are fine."""
    with stack.tiered(tmp_path_factory.mktemp("tiered")) as started:
        yield started


@pytest.fixture(scope="session")
def hybrid(tiered):
    """A proxy for db.events, whose cold segment is the plain source db.events_cold."""
    with proxy(tiered.config(**NATIVE), tiered.folder) as started:
        yield started
