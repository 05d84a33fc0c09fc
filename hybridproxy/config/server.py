"""The keys that say how the proxy listens and how it reaches ClickHouse."""

from __future__ import annotations

from pydantic import SecretStr

from hybridproxy.clickhouse import ClickHouse
from hybridproxy.config.base import Section


class Upstream(Section):
    url: str = "http://127.0.0.1:8123"
    user: str = "default"
    password: SecretStr = SecretStr("")

    @property
    def urls(self) -> list[str]:
        return [self.url]

    def connect(self, url: str | None = None) -> ClickHouse:
        """The proxy's own account on one replica, by default the first."""
        return ClickHouse(url or self.urls[0], self.user, self.password.get_secret_value())


class ServerKeys(Section):
    listen: str = "127.0.0.1:8124"
    admin_listen: str = "127.0.0.1:8125"
    upstream: Upstream = Upstream()
