"""Which replica is chosen beside a standby, and which addresses may be standbys at all."""

import asyncio

import pytest

from hybridproxy.clickhouse.standbys import is_as_safe
from hybridproxy.config.server import Upstream
from hybridproxy.proxy.upstream.balancer import Balancer

A, B, C = (f"http://127.0.0.{number}:8123" for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("keys", "found", "is_safe"),
    [
        ({"url": "https://one.test"}, "https://two.test:8443", True),
        ({"url": "https://one.test"}, "http://two.test:8123", False),
        ({"url": "http://one.test"}, "http://two.test:8123", True),
        ({"url": "http://one.test", "replicas": ["https://two.test"]}, "http://three.test", False),
        ({"url": A, "native_urls": {A: "tls://127.0.0.1:9440"}}, B, False),
        ({"url": "http://localhost:8123"}, "http://two.test:8123", False),
        ({"url": "http://[::1]:8123"}, B, True),
    ],
)
def test_a_password_goes_nowhere_less_safe_than_the_file_says(keys, found, is_safe):
    assert is_as_safe(found, Upstream(**keys)) == is_safe


def test_one_standby_is_chosen_and_only_when_no_listed_server_is_left():
    async def choices():
        balancer = Balancer(Upstream(url=A), lambda _: True, lambda *_: None)
        balancer.apply(balancer.upstream, [B, C])
        listed, first, _ = balancer.replicas

        def chosen(failed=()):
            return {balancer.choose(failed).url for _ in range(4)}

        assert chosen() == {A} and not balancer.is_in_doubt(listed)
        assert {balancer.choose((), "me", b"%d" % n).url for n in range(20)} == {A}
        assert chosen([listed]) == {B} and not balancer.is_usable(first)
        listed.healthy, listed.is_behind = False, True
        assert chosen() == {B} and balancer.is_usable(first) and chosen([first]) == {C}
        listed.healthy = True
        assert chosen() == {A} and balancer.is_in_doubt(listed)

    asyncio.run(choices())


def test_a_listed_replica_that_is_behind_gets_no_query_while_another_is_not():
    async def choices():
        balancer = Balancer(Upstream(url=A), lambda _: True, lambda *_: None)
        balancer.apply(Upstream(url=A, replicas=(B,)))
        assert {balancer.choose(()).url for _ in range(4)} == {A}
        balancer.replicas[1].is_behind = False
        assert {balancer.choose(()).url for _ in range(4)} == {A, B}

    asyncio.run(choices())
