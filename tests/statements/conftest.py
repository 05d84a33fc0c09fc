import pytest

from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import KEEPER, Tiering, making
from tests.statements.served import COLUMNS
from tests.support.stack import account

FILTER = "<databases><db><ev_local><filter>id >= 1000</filter></ev_local></db></databases>"
USERS = KEEPER + account("tenant", "SELECT, ALTER ON db.*", extra=FILTER)
USERS += account("reader", "SELECT, INSERT ON db.*")


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    [started] = shards(tmp_path_factory.mktemp("statements"), 1, users=USERS)
    with running([started]):
        started.sql("CREATE DATABASE db")
        yield started


@pytest.fixture
def make(node):
    with making(Tiering, [node]) as maker:
        yield lambda **options: maker(
            **{"columns": COLUMNS, "cluster": "", "in_place": True} | options
        )
