"""Restrictions by host.

To ClickHouse every loopback address is the local host. So a caller elsewhere is played by a
connection from 127.0.0.2, which the relay under test is told is 192.0.2.7.
"""

import asyncio
import base64
import contextlib
import http.client
import socket
import struct
from types import SimpleNamespace

import pytest

from hybridproxy.config.schema import Config
from hybridproxy.embedded.node import EmbeddedNode, running
from hybridproxy.proxy.admission import Admission, Counters
from hybridproxy.proxy.client import Client
from hybridproxy.proxy.core import Core
from hybridproxy.proxy.hosts.allowed import AllowedHosts, parse_address
from hybridproxy.proxy.http.exchange import HttpFrontEnd
from hybridproxy.proxy.listener import Listener
from hybridproxy.proxy.native.connection import NativeFrontEnd
from hybridproxy.proxy.upstream.balancer import Balancer
from tests.support import native
from tests.support.stack import account

FAR = "192.0.2.7"
ACCOUNTS = (
    account("office", "SELECT ON db.*").replace("</networks>", "<ip>192.0.2.0/24</ip></networks>")
    + account("away", "SELECT ON db.*").replace("127.0.0.1", FAR)
    + account("local", "SELECT ON db.*")
)


@pytest.mark.parametrize(
    ("hosts", "admitted", "refused"),
    [
        (AllowedHosts(["10.1.0.0/16"]), "::ffff:10.1.2.3", "10.2.0.1"),
        (AllowedHosts(["::ffff:10.1.0.0/112"]), "10.1.2.3", "10.2.0.1"),
        (AllowedHosts(["10.0.0.5/255.0.255.255"]), "10.9.0.5", "10.9.0.6"),
        (AllowedHosts(["10.0.0.5"], ["localhost"]), "10.0.0.5", "10.0.0.50"),
        (AllowedHosts(["2001:db8::/32"]), "2001:db8::1", "32.1.13.184"),
        (AllowedHosts(like_patterns=["10.%.0.%"]), "10.7.0.9", "10.7.1.9"),
        (AllowedHosts(like_patterns=["2001:db8::_", "10.x"]), "2001:db8::f", "2001:db8::10"),
    ],
)
def test_addresses(hosts, admitted, refused):
    assert asyncio.run(hosts.admit(parse_address(admitted)))
    assert not asyncio.run(hosts.admit(parse_address(refused)))


def test_a_name_counts_only_if_it_leads_back_to_the_address(monkeypatch):
    def addresses(name, *_, **__):
        return [(0, 0, 0, "", ({"app.example": FAR}.get(name, "192.0.2.200"), 0))]

    monkeypatch.setattr(socket, "getaddrinfo", addresses)
    monkeypatch.setattr(socket, "getnameinfo", lambda *_: ("app.example", "0"))
    for hosts in (
        AllowedHosts(names=["app.example"]),
        AllowedHosts(regexps=[r".*\.example"]),
        AllowedHosts(like_patterns=["%.example"]),
    ):
        assert asyncio.run(hosts.admit(parse_address(FAR)))
        assert not asyncio.run(hosts.admit(parse_address("192.0.2.8")))
    assert not asyncio.run(AllowedHosts(regexps=["app"]).admit(parse_address(FAR)))


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The second takes the forwarded address for the caller's."""
    folder = tmp_path_factory.mktemp("hosts")
    pair = [EmbeddedNode(folder=folder / name, users=ACCOUNTS) for name in ("plain", "forwarded")]
    pair[1].extra_config = "<auth_use_forwarded_address>1</auth_use_forwarded_address>"
    with running(pair):
        yield pair


@pytest.fixture
def ask(monkeypatch):
    """Sends requests through a relay, and gives the account of each, or its error's code."""
    connection_made = Client.connection_made

    def from_afar(connection, transport):
        told = transport.get_extra_info

        def telling(name, default=None):
            is_far = name == "peername" and told(name)[0] == "127.0.0.2"
            return (FAR, 4000) if is_far else told(name, default)

        transport.get_extra_info = telling
        connection_made(connection, transport)

    monkeypatch.setattr(Client, "connection_made", from_afar)

    def send(port, source, query, headers):
        client = http.client.HTTPConnection("127.0.0.1", port, 60, (source, 0))
        with contextlib.closing(client):
            client.request("POST", f"/?{query}", "SELECT currentUser()", headers)
            reply = client.getresponse()
            return reply.getheader("X-ClickHouse-Exception-Code") or reply.read().decode().strip()

    def log_in(port, source, user, password):
        with socket.create_connection(("127.0.0.1", port), 60, (source, 0)) as client:
            client.sendall(native.hello(user, password))
            kind, code = struct.unpack("<Bi", client.recv(5, socket.MSG_WAITALL))
            return str(code) if kind else user

    async def serve(upstream, requests, source, is_native):
        config = Config.model_validate({"version": 1, "upstream": upstream})
        balancer = Balancer(config.upstream, lambda _: True, lambda *_: None)
        router = SimpleNamespace(concerns=lambda *_: False, still_valid=lambda *_: [])
        core = Core(router, balancer, Admission(config.limits, Counters()), lambda _: None)
        listener, listening = Listener(config), socket.create_server(("127.0.0.1", 0))
        port = listening.getsockname()[1]
        front_end, client = (NativeFrontEnd, log_in) if is_native else (HttpFrontEnd, send)
        await listener.open(listening, front_end(core).connect)
        try:
            return [await asyncio.to_thread(client, port, source, *each) for each in requests]
        finally:
            await listener.drain(0, asyncio.Event())
            balancer.close()

    def run(node, *requests, source="127.0.0.2", is_native=False, **login):
        return asyncio.run(serve({"url": node.url, **login}, requests, source, is_native))

    return run


def basic(pair):
    return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


@pytest.mark.parametrize("server", [0, 1], ids=["plain", "forwarded"])
def test_an_account_of_the_servers_host_is_closed_to_other_hosts(nodes, ask, server):
    closed = [
        ("", {}),
        ("", {"X-Forwarded-For": "127.0.0.1"}),
        ("", {"Authorization": "never"}),
        ("user=", {}),
        ("us%65r=local&password=local", {}),
        ("user=local&user=office&password=local", {}),
        ("", {"X-ClickHouse-User": "local", "X-ClickHouse-Key": "local"}),
        ("", basic("local:local")),
        ("", basic("default")),
        ("password=", basic("office:office")),
    ]
    assert set(ask(nodes[server], *closed)) <= {"516", "194"}  # the second asks for a password
    office = [("user=office&password=office", {}), ("", basic("office:office"))]
    assert ask(nodes[server], *office) == ["office", "office"]
    assert ask(nodes[server], ("", {}), source="127.0.0.3") == ["default"]


@pytest.mark.parametrize("server", [0, 1], ids=["plain", "forwarded"])
def test_the_native_port_has_the_same_restrictions(nodes, ask, server):
    logins = [("default", ""), ("local", "local"), ("office", "office")]
    assert ask(nodes[server], *logins, is_native=True) == ["516", "516", "office"]
    assert ask(nodes[server], logins[1], source="127.0.0.3", is_native=True) == ["local"]


def test_a_server_that_takes_the_forwarded_address_decides_alone(nodes, ask):
    """A bearer token, whose account the proxy cannot tell, is then ClickHouse's to refuse."""
    away, token = ("user=away&password=away", {}), {"Authorization": "Bearer x"}
    office = ("user=office&password=office", token)
    assert ask(nodes[1], away, office) == ["away", "office"]
    assert ask(nodes[0], away, office) == ["516", "516"]
    forged = (away[0], {"X-Forwarded-For": FAR})
    assert ask(nodes[1], forged, source="127.0.0.1") == ["516"]


def test_other_hosts_are_refused_while_the_restrictions_cannot_be_read(nodes, ask, caplog):
    office = ("user=office&password=office", {})
    assert ask(nodes[0], office, user="local", password="local") == ["195"]
    assert "GRANT SELECT ON system.users TO local" in caplog.text
    assert ask(nodes[0], office, user="local", password="local", source="127.0.0.1") == ["office"]
