"""The keys that say how the proxy listens and how it reaches ClickHouse."""

from __future__ import annotations

import re
import ssl
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, WithJsonSchema, model_validator

from hybridproxy.config.base import Bytes, KeyProblem, LocalPath, Seconds, Section
from hybridproxy.tls import listener_context, upstream_context


def host_and_port(address: str) -> tuple[str, int]:
    """Split an address. A port alone means loopback."""
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]:|([\w.-]*):)?(\d{1,5})", address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError("write it like 127.0.0.1:8124, or 0.0.0.0:8124 for every interface")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def _address(address: str) -> str:
    host, port = host_and_port(address)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _url(url: str) -> str:
    if "@" in url:
        raise ValueError("give the account as `user` and `password`, not inside the URL")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[^\x00-\x20?#\x7f-\U0010ffff]+", url):
        raise ValueError("write ClickHouse's HTTP address, like http://127.0.0.1:8123")
    return url.rstrip("/")


def _native_url(url: str) -> str:
    found = re.fullmatch(r"(tcp|tls)://((?:\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5}))", url)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError("write it like tcp://127.0.0.1:9000, or tls://clickhouse:9440")
    return url


Address = Annotated[str, AfterValidator(_address), WithJsonSchema({"type": ["string", "integer"]})]
Url = Annotated[str, AfterValidator(_url)]
NativeUrl = Annotated[str, AfterValidator(_native_url)]


def _has_tls(url: str) -> bool:
    return url.lower().startswith(("https:", "tls:"))


class Upstream(Section):
    url: Url = "http://127.0.0.1:8123"
    """ClickHouse's HTTP interface."""
    replicas: tuple[Url, ...] = ()
    """Further servers with the same tables and accounts. Queries are spread over all of them."""
    native_urls: dict[Url, NativeUrl] = Field(default_factory=dict)
    """For a server's URL, its native address. Without one, the server is asked for its port."""
    user: str = "default"
    """The account for the proxy's own work. Callers' queries run under their own accounts."""
    password: SecretStr = SecretStr("")
    """That account's password. Write `${NAME}` to read it from the environment."""
    ca_file: LocalPath | None = None
    """The authorities that servers with TLS are checked against, in place of the system's."""

    @model_validator(mode="after")
    def _ca_needs_https(self) -> Self:
        if self.ca_file and not any(map(_has_tls, [*self.urls, *self.native_urls.values()])):
            raise KeyProblem("it has no effect unless `url` starts with https://", "ca_file")
        return self

    @model_validator(mode="after")
    def _native_urls_are_of_servers(self) -> Self:
        if unknown := [url for url in self.native_urls if url not in self.urls]:
            raise KeyProblem(f"{unknown[0]} is neither `url` nor one of `replicas`", "native_urls")
        return self

    @property
    def urls(self) -> list[str]:
        return list(dict.fromkeys([self.url, *self.replicas]))

    def tls(self, url: str) -> ssl.SSLContext | None:
        return upstream_context(self.ca_file) if _has_tls(url) else None


class Tls(Section):
    cert_file: LocalPath
    """The certificate chain, in PEM. It is read again when it changes."""
    key_file: LocalPath
    """Its private key, in PEM, without a passphrase."""
    client_ca_file: LocalPath | None = None
    """If given, clients must show a certificate from one of these authorities."""

    def context(self) -> ssl.SSLContext:
        return listener_context(self.cert_file, self.key_file, self.client_ca_file)


class Limits(Section):
    max_concurrent_queries: int = Field(default=1024, ge=1)
    """Queries running at once, over all users and workers. Further ones wait in the queue."""
    max_concurrent_queries_per_user: int = Field(default=512, ge=1)
    """The same for each user."""
    max_queued_queries: int = Field(default=4096, ge=0)
    """Queries waiting for their turn. Further ones are refused at once."""
    queue_timeout: Seconds = 60
    """How long a query may wait for its turn."""
    max_header_size: Bytes = Field(default=2 * 2**20, ge=1024)
    """The URL and the headers of a request together, or the settings of a native query."""
    max_statement_size: Bytes = Field(default=8 * 2**20, ge=1024)
    """How much of a body is held for planning, and how long a native query's text may be."""
    max_external_size: Bytes = Field(default=4 * 2**30, ge=1024)
    """The external tables of a native query, which wait in a temporary file."""
    idle_timeout: Seconds = Field(default=300, gt=0)
    """How long a connection stays open between requests. ClickHouse decides for a native one."""
    slow_client_timeout: Seconds = Field(default=120, gt=0)
    """How long a client may take over its headers, or stall in sending or in reading."""


class ServerKeys(Section):
    listen: Address = "127.0.0.1:8124"
    """Where HTTP clients connect."""
    native_listen: Address | None = None
    """Where clients of the native protocol connect. It is off without this key."""
    admin_listen: Address = "127.0.0.1:8125"
    """Where the status page, the metrics and the health routes are served."""
    admin_token: SecretStr | None = None
    """What the status page and the metrics ask for. They need one off loopback."""
    metrics_token: SecretStr | None = None
    """Opens /metrics and nothing else. Give this one to Prometheus."""
    tls: Tls | None = None
    """Makes `listen` and `native_listen` speak TLS."""
    upstream: Upstream = Upstream()
    """The ClickHouse servers that run the queries."""
    workers: int = Field(default=1, ge=1, le=64)
    """How many processes serve clients."""
    limits: Limits = Limits()
    """What clients may ask of the proxy."""
    drain_timeout: Seconds = 25
    """How long running queries get to finish after SIGTERM."""

    def restart_keys(self, other: ServerKeys) -> list[str]:
        """Those that differ, of the keys that are read only at start."""
        listeners = ("listen", "native_listen", "admin_listen")
        keys = (*listeners, "admin_token", "metrics_token", "tls", "workers")
        return [key for key in keys if getattr(self, key) != getattr(other, key)]

    @model_validator(mode="after")
    def _listeners_differ(self) -> Self:
        if self.listen == self.admin_listen:
            raise KeyProblem("it needs another port than `listen`", "admin_listen")
        if self.native_listen in (self.listen, self.admin_listen):
            raise KeyProblem("it needs a port of its own", "native_listen")
        return self
