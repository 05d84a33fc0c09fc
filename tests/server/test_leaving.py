"""A client that leaves stops its query, and nobody else's."""

import os
import signal

import pytest

from hybridproxy.embedded.node import wait_until
from tests.server import wire
from tests.support.proxy import proxy
from tests.support.tcp import relay

# A read-only account may use neither numbers() nor SETTINGS.
ENDLESS = "SELECT sum(sipHash64(a.url, b.url)) FROM db.events_hot_local a, db.events_hot_local b"
BI = {"user": "bi", "password": "bi"}


def leave(node, hybrid, query_id, request):
    with wire.connected(hybrid, request):
        wait_until(lambda: wire.runs(node, query_id), "the query to start")
    assert wire.logged(node, "exception_code", query_id) == "394\n"


@pytest.mark.parametrize(
    ("query_id", "params", "headers"),
    [
        ("left", {}, {}),
        ("left-read-only", BI, {}),
        ("left-by-header", {}, {"X-ClickHouse-User": "bi", "X-ClickHouse-Key": "bi"}),
        ("left-a-session", {"session_id": "left", **BI}, {}),
    ],
)
def test_its_query_is_killed(tiered, hybrid, query_id, params, headers):
    request = wire.head("GET", headers, query=ENDLESS, query_id=query_id, **params)
    leave(tiered.initiator, hybrid, query_id, request)


def test_a_planned_query_is_killed(tiered, hybrid):
    request = wire.head(query=wire.slow(60, "db.events"), query_id="left-planned")
    leave(tiered.initiator, hybrid, "left-planned", request)


def test_a_query_without_an_id_is_killed(tiered, hybrid):
    running = "SELECT count() FROM system.processes WHERE Settings['log_comment'] = 'nameless'"
    with wire.connected(hybrid, wire.head(query=wire.slow(60), log_comment="nameless")):
        wait_until(lambda: tiered.initiator.sql(running) == "1\n", "the query to start")
    wait_until(lambda: tiered.initiator.sql(running) == "0\n", "the query to be killed", 20)


def test_an_id_is_only_ever_text(tiered, hybrid):
    odd = "x' OR query_id = 'bystander"
    node = tiered.initiator
    with wire.connected(hybrid, wire.head(query=wire.slow(60), query_id="bystander")):
        wait_until(lambda: wire.runs(node, "bystander"), "the query to start")
        leave(node, hybrid, odd.replace("'", "''"), wire.head(query=wire.slow(60), query_id=odd))
        assert wire.runs(node, "bystander")


@pytest.mark.parametrize("caller", [{}, BI, {"user": "default", "password": "wrong"}])
def test_a_borrowed_id_does_not_kill_its_owner(tiered, hybrid, caller):
    def serving(count):
        """A request counts until the proxy has done all that it will do to stop its query."""
        wait_until(lambda: hybrid.metric("hybridproxy_running_queries") == count, "the proxy", 20)

    node, query_id = tiered.initiator, f"owned-{caller.get('password')}"
    with wire.connected(hybrid, wire.head(query=wire.slow(60), query_id=query_id)):
        wait_until(lambda: wire.runs(node, query_id), "the query to start")
        serving(1)
        node.process.send_signal(signal.SIGSTOP)  # so that the borrower leaves before its refusal
        try:
            os.waitpid(node.process.pid, os.WUNTRACED)  # its threads run on for a moment
            with wire.connected(hybrid, wire.head(query="SELECT 1", query_id=query_id, **caller)):
                serving(2)
        finally:
            node.process.send_signal(signal.SIGCONT)
        wait_until(lambda: hybrid.metric("hybridproxy_running_queries") < 2, "the proxy", 20)
        assert wire.runs(node, query_id)


@pytest.mark.slow
@pytest.mark.parametrize("caller", [{}, BI])
def test_a_borrowed_id_that_is_refused_late_does_not_kill_its_owner(tiered, tmp_path, caller):
    node, query_id = tiered.initiator, f"late-{caller.get('user')}"
    request = wire.head(query=ENDLESS, query_id=query_id, **caller)
    with (
        relay(node.port) as network,
        proxy({"upstream": {"url": f"http://127.0.0.1:{network.port}"}}, tmp_path) as hybrid,
    ):

        def serving(count):
            wait_until(lambda: hybrid.metric("hybridproxy_running_queries") == count, "the proxy")

        with wire.connected(hybrid, request):
            wait_until(lambda: wire.runs(node, query_id), "the query to start")
            network.delay = 1  # longer than the proxy waits before its first KILL
            with wire.connected(hybrid, request):
                serving(2)
            serving(1)
            assert wire.runs(node, query_id)
            network.delay = 0
        wait_until(lambda: not wire.runs(node, query_id), "the owner's query to be killed")
