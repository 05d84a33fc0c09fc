"""TLS on both sides, under a private authority. One proxy is the HTTPS server behind another."""

import contextlib
import http.client
import ssl

import pytest
import trustme

from hybridproxy.embedded.node import Endpoint, wait_until
from tests.server import wire
from tests.server.tables import RIGHT_SUM, SUM, config
from tests.support.proxy import proxy

FILES = {"cert_file": "cert.pem", "key_file": "key.pem"}


def issue(folder, name="127.0.0.1"):
    """Write a certificate and its key, and return the new authority that signed it."""
    authority = trustme.CA()
    certificate = authority.issue_cert(name)
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return authority


def connect(hybrid, authority, identity=None):
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    if identity:
        identity.configure_cert(context)
    link = http.client.HTTPSConnection("127.0.0.1", hybrid.port, timeout=60, context=context)
    return contextlib.closing(link)


def ask(link, query=SUM):
    link.request("POST", "/", query)
    return link.getresponse().read().decode()


def test_the_listeners_certificate_is_renewed(pair, tmp_path):
    old = issue(tmp_path)
    with proxy(config(pair[0], tls=FILES), tmp_path) as hybrid, connect(hybrid, old) as kept:
        assert ask(kept) == RIGHT_SUM
        assert len(ask(kept, "SELECT repeat('x', 1023) FROM numbers(50000)")) == 50_000 * 1024
        assert not hybrid.answers()  # in plain text

        (tmp_path / "cert.pem").write_text("half written")
        with connect(hybrid, old) as link:
            assert ask(link) == RIGHT_SUM

        new = issue(tmp_path)
        with connect(hybrid, new) as link:
            assert ask(link) == RIGHT_SUM
        with connect(hybrid, old) as link, pytest.raises(ssl.SSLCertVerificationError):
            ask(link)
        assert ask(kept) == RIGHT_SUM


def test_an_idle_client_does_not_hold_up_the_drain(pair, tmp_path):
    authority, keys = issue(tmp_path), config(pair[0], tls=FILES, drain_timeout="1h")
    with proxy(keys, tmp_path) as hybrid, connect(hybrid, authority) as idle:
        assert ask(idle) == RIGHT_SUM
        hybrid.process.terminate()
        assert hybrid.process.wait(20) == 0


def test_client_certificates(pair, tmp_path):
    server, clients = issue(tmp_path), trustme.CA()
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    with proxy(config(pair[0], tls=FILES | {"client_ca_file": "clients.pem"}), tmp_path) as hybrid:
        with connect(hybrid, server, clients.issue_cert("me")) as link:
            assert ask(link) == RIGHT_SUM
        for identity in (None, trustme.CA().issue_cert("me")):
            with connect(hybrid, server, identity) as link, pytest.raises(OSError):
                ask(link)


def test_the_upstream_is_verified_and_its_authority_renewed(pair, tmp_path):
    authority = issue(tmp_path)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with proxy({"upstream": {"url": pair[0].url}, "tls": FILES}, tmp_path) as secure:
        upstream = {"url": f"https://127.0.0.1:{secure.port}", "ca_file": "ca.pem"}
        with proxy(config(Endpoint(), upstream=upstream), tmp_path, ready=False) as hybrid:
            refused = hybrid.request("SELECT 1")
            assert wire.code(refused) == 210 and "certificate verify failed" in refused.text

            authority.cert_pem.write_to_path(tmp_path / "ca.pem")
            wait_until(lambda: hybrid.admin.answers("/readyz"), "the views to be published")
            answer = hybrid.request(SUM)
            assert (answer.text, answer.headers["x-hybrid-plan"]) == (RIGHT_SUM, "pushdown")
            hybrid.sql("INSERT INTO FUNCTION null('x String') FORMAT TSV\n" + "line\n" * 4_000_000)


def test_a_certificate_for_another_host_is_refused(pair, tmp_path):
    issue(tmp_path, "elsewhere.example").cert_pem.write_to_path(tmp_path / "ca.pem")
    with proxy({"upstream": {"url": pair[0].url}, "tls": FILES}, tmp_path) as secure:
        upstream = {"url": f"https://127.0.0.1:{secure.port}", "ca_file": "ca.pem"}
        with proxy({"upstream": upstream}, tmp_path, ready=False) as hybrid:
            assert "mismatch" in hybrid.request("SELECT 1").text
