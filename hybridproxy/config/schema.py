"""The whole file."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator

from hybridproxy.config.base import Bytes, Section
from hybridproxy.config.server import ServerKeys
from hybridproxy.config.tables import TableKeys


class CacheConfig(Section):
    max_size: Bytes = 256 * 2**20
    """Memory for remembered cold results, shared out among the workers. 0 turns the cache off."""
    shared_size: Bytes = 2**30
    """Disk on each ClickHouse server for those that proxies share. 0 turns the sharing off."""


class Config(ServerKeys, TableKeys):
    version: Annotated[Literal[1], BeforeValidator(lambda typed: 1 if typed == "1" else typed)]
    """The format of this file."""
    cache: CacheConfig = CacheConfig()
    """The memory of cold results."""
