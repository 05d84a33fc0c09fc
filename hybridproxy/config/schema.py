"""The whole file."""

from __future__ import annotations

from typing import Literal

from hybridproxy.config.base import Bytes, Section
from hybridproxy.config.server import ServerKeys
from hybridproxy.config.tables import TableKeys


class CacheConfig(Section):
    max_size: Bytes = 256 * 2**20
    """Memory for remembered cold results, shared out among the workers. 0 turns the cache off."""


class Config(ServerKeys, TableKeys):
    version: Literal[1]
    cache: CacheConfig = CacheConfig()
