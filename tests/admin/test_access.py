"""Who may see the page and the metrics."""

import base64
from unittest.mock import Mock

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from hybridproxy.embedded.node import Endpoint
from hybridproxy.observability.admin.access import require_access
from tests.support.proxy import proxy

TOKEN = "sésame: open"


def basic(password):
    return {"Authorization": f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def status(peer, token=None, method="GET", **headers):
    transport = Mock(get_extra_info={"peername": (peer, 50000)}.get)
    request = make_mocked_request(
        method, "/", {"Host": "localhost:8125", **headers}, transport=transport
    )
    try:
        require_access(request, token)
    except web.HTTPException as refusal:
        return refusal.status
    return 200


@pytest.mark.parametrize("peer", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1:8125", "[::1]:8125"])
def test_loopback_needs_no_token(peer, host):
    assert status(peer, Host=host) == 200


@pytest.mark.parametrize("peer", ["192.0.2.7", "2001:db8::1", "::ffff:192.0.2.7"])
def test_others_need_one(peer):
    assert status(peer, **{"X-Forwarded-For": "127.0.0.1"}) == 403
    assert status(peer, TOKEN) == 401
    assert status(peer, TOKEN, Authorization=f"Bearer {TOKEN}") == 200


@pytest.mark.parametrize("offered", ["", "Bearer", "Bearer sésame", "Basic é", "Basic =", TOKEN])
def test_near_misses_are_refused(offered):
    assert status("127.0.0.1", TOKEN, Authorization=offered) == 401


def test_other_web_sites_get_nothing_through_the_operators_browser():
    assert status("127.0.0.1", Host="127.0.0.1.example.com:8125") == 403
    assert status("127.0.0.1", method="POST", **{"Sec-Fetch-Site": "cross-site"}) == 403


def test_the_health_routes_alone_are_open_even_without_clickhouse(tmp_path):
    config = {
        "admin_token": "${TOKEN}",
        "upstream": {"url": Endpoint().url},
        "tables": {"db.t": {"segments": [{"name": "all", "source": "db.s", "where": "1"}]}},
    }
    with proxy(config, tmp_path, ready=False, env={"TOKEN": TOKEN}) as hybrid:
        admin = hybrid.admin
        assert [admin.request(path=path).status for path in ("/healthz", "/readyz")] == [200, 503]
        assert admin.request("sql=SELECT+1").status == 401
        for path in ("/", "/metrics"):
            assert admin.request(path=path, headers=basic("guess")).status == 401
            reply = admin.request(path=path, headers=basic(TOKEN))
            assert reply.status == 200
            assert TOKEN not in reply.text
        assert "Nothing is stuck" not in admin.request(headers=basic(TOKEN)).text
