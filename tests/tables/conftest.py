import contextlib
import itertools

import pytest

from tests.support import stack
from tests.tables.lab import Lab

_numbers = itertools.count()
_ACCOUNTS = (
    stack.account("reader", "SELECT ON *.*", extra="<profile>readonly</profile>")
    + stack.account("guest", "SELECT ON shown.t")
    + stack.account("remote", "SELECT ON *.*").replace(">remote<", ">far-secret<")
)


@pytest.fixture(scope="session")
def berlin(tmp_path_factory):
    """Servers that are not in UTC."""
    folder = tmp_path_factory.mktemp("berlin")
    with stack.servers(folder, timezone="Europe/Berlin", users=_ACCOUNTS) as started:
        yield started


@pytest.fixture
def lab(berlin, tmp_path, request):
    database = getattr(request, "param", f"lab{next(_numbers)}")
    for node in berlin.shards:
        node.sql(f"CREATE DATABASE {database}")
    with contextlib.ExitStack() as cleanup:
        yield Lab(berlin, database, tmp_path, cleanup)
