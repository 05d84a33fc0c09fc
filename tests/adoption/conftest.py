import itertools

import pytest

from hybridproxy.embedded.node import running, shards
from tests.mover.tiering import KEEPER, Tiering
from tests.support.stack import account

_numbers = itertools.count()
QUOTAS = (
    "<few><interval><duration>31536000</duration><queries>12</queries></interval></few>"
    "<logins><interval><duration>31536000</duration>"
    "<failed_sequential_authentications>4</failed_sequential_authentications></interval></logins>"
)
USERS = (
    KEEPER
    + account("fenced", "SELECT ON db.*")
    + account("narrow", *(f"SELECT ON db.served_local{end}" for end in ("", "__all", "__cold*")))
    + account("metered", "SELECT ON db.*", extra="<quota>few</quota>")
    + account("typist", "SELECT ON db.*", extra="<quota>logins</quota>")
)


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    [started] = shards(tmp_path_factory.mktemp("adoption"), 1, "Asia/Kolkata", USERS)
    started.quotas = QUOTAS
    with running([started]):
        for database in ("db", "plain"):
            started.sql(f"CREATE DATABASE {database}")
        yield started


@pytest.fixture(scope="package")
def tiering(node):
    def make(stem="", **options):
        return Tiering([node], stem or f"t{next(_numbers)}x", cluster="", **options).create()

    return make
